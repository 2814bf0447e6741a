"""Which prompt comes next: a source's, or one that the target writes from the opening words of a seed."""

import hashlib
import json
import random
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from distill.console import say
from distill.corpus.order import Mixed, Shuffled
from distill.corpus.reader import Prompt, stream, summary
from distill.corpus.sources import source_rows
from distill.decoding.loop import Reply
from distill.errors import DistillError
from distill.files import bundled, digest
from distill.sampling import Sampler
from distill.settings import DataSettings
from distill.target.loading import Target

Writer = Callable[[list[list[int]], list[int], Sampler], Iterator[Reply]]  # prompts and limits → finished replies
WRITER = Sampler(temperature=0.9, min_p=0.03)  # warmer than serving, for variety, but without the tail's nonsense
WRITTEN_TOKENS = 48


class PromptSource:
    """An endless, shuffled sequence. A source repeats; the seeds come once as they are, then only as openings."""

    def __init__(
        self, data: DataSettings, evaluation: Sequence[Prompt] = (), measured: Sequence[Prompt] | None = None
    ) -> None:
        """Reads all rows once, so that a broken one is met before any work.

        All of `evaluation` is left out. A corpus of format 1 left out only the part of it that the run `measured`.
        """
        self.measured = evaluation if measured is None else measured
        self.data, self.evaluation, self.self_written = data, evaluation, not data.source
        self.longest, self.turns = "", 1  # the most text before a reply, and the most replies, in one conversation
        self._hash, self._groups, self._notes = _ListHash(), set[int](), Counter[str]()
        source = data.source or str(bundled("data") / "seed-prompts.jsonl")
        weights = list(source.values()) if isinstance(source, dict) else [1.0]
        parts = [[name] for name in source] if isinstance(source, dict) else [source]
        self.prompts = Mixed([Shuffled(self._read([p] if isinstance(p, str) else p)) for p in parts], weights)
        if self._notes:
            say(f"Read {len(self.prompts):,} prompts.{summary(self._notes)}")
        if len(self._groups) < 2 or not all(self.prompts.parts):
            raise DistillError(
                "`data.source` needs two different prompts at least, and one in each part, besides those of "
                "`eval.prompts`: one is held out for validation."
            )
        if len(parts) > 1:
            self._hash.add([self.prompts.shares, [len(part) for part in self.prompts.parts]])
        self.identity = str(self._hash) if data.source or data.rows or self._notes else "seeds"

    def take(self, target: Target, start: int, count: int, write: Writer) -> list[tuple[Prompt, int]]:
        """Prompts number `start` to `start + count`, each with its group."""
        prompts = [self.prompts.endless(number) for number in range(start, start + count)]
        groups = [_group(prompt) for prompt in prompts]
        whole = max(0, len(self.prompts) - start) if self.self_written else count
        prompts[whole:] = _rewrite(target, prompts[whole:], random.Random(start), write)
        return list(zip(prompts, groups, strict=True))

    def first_format_identity(self) -> str | None:
        """What a corpus of format 1 calls this source: a hash of each row up to its last reply, as it was written."""

        def plain(value: Any) -> dict[str, Any]:
            return {key.strip().lower(): item for key, item in value.items()}

        def text(content: Any) -> str:
            return "".join(text(part["text"]) for part in content) if isinstance(content, list) else content or ""

        hashed, banned = _ListHash(), {digest(prompt.messages) for prompt in self.measured}
        if not isinstance(self.data.source, str) or self.data.columns or self.data.rows:
            return None
        try:
            for row in (plain(row) for _, row in source_rows(self.data.source, ())):
                given = row.get("messages") or row.get("prompt") or row["turns"][0]
                listed = map(plain, given if isinstance(given, list) else [{"role": "user", "content": given}])
                messages = [m | {"role": m["role"].strip().lower(), "content": text(m.get("content"))} for m in listed]
                while messages[-1]["role"] == "assistant":
                    messages.pop()
                if digest(messages) not in banned:
                    hashed.add(messages)
        except (DistillError, LookupError, TypeError, AttributeError):  # a shape which that format never took
            return None
        return str(hashed)

    def _read(self, names: list[str]) -> Iterator[Prompt]:
        """Prompts that are also for evaluation are left out, or the report would flatter the drafter."""
        data, banned = self.data, {_asked(prompt) for prompt in self.evaluation}
        lengths = {len(asked) for asked in banned}
        for prompt in (prompt for name in names for prompt in stream(name, data.columns, self._notes, data.rows)):
            asked = _asked(prompt) + tuple(turn.strip() for turn in prompt.later_turns)
            if any(asked[:length] in banned for length in lengths):
                self._notes["rows dropped: they are also evaluation prompts"] += 1
                continue
            rest = [*prompt.later_turns, *prompt.tools, *(prompt.ending if data.replies == "given" else [])]
            self._hash.add([prompt.messages, rest] if rest else prompt.messages)
            if len(self._groups) < 2:
                self._groups.add(_group(prompt))
            given = (str(m.get("ids", m["content"])).strip() for m in prompt.messages if m["role"] != "assistant")
            text = "".join([*given, *prompt.later_turns, *map(str, prompt.tools)])
            self.longest = max(self.longest, text[: 1 << 20], key=len)
            self.turns = max(self.turns, sum(message["role"] == "assistant" for message in prompt.conversation))
            yield prompt


class _ListHash:
    """`digest` of a list that is never held whole."""

    def __init__(self) -> None:
        self.state, self.separator = hashlib.sha256(b"[["), ""

    def add(self, value: Any) -> None:
        self.state.update((self.separator + json.dumps(value, sort_keys=True)).encode())
        self.separator = ", "

    def __str__(self) -> str:
        closed = self.state.copy()
        closed.update(b"]]")
        return f"{int.from_bytes(closed.digest()[:8]) >> 1:x}"


def _asked(prompt: Prompt) -> tuple[str, ...]:
    """A question is the same under another system prompt."""
    asking = (m for m in prompt.messages if m["role"] not in ("assistant", "system", "developer"))
    return tuple(str(m.get("ids", m["content"])).strip() for m in asking)


def _group(prompt: Prompt) -> int:
    """The same for a prompt, its copies and all that grew from it: the unit that is held out."""
    return digest([message for message in prompt.messages if message["role"] != "assistant"])


def _rewrite(target: Target, seeds: list[Prompt], rng: random.Random, write: Writer) -> list[Prompt]:
    """Cuts each seed after a few words and lets the target finish the user's message."""
    openings = []
    for seed in seeds:
        words = re.findall(r"\s*\S+", seed.messages[0]["content"])
        openings.append("".join(words[: rng.randint(3, max(3, min(24, len(words) // 2)))]))
    starts = [target.chat.open_turn(opening)[: target.position_limit - 1] for opening in openings]
    limits = [min(WRITTEN_TOKENS, target.position_limit - len(start)) for start in starts]
    replies = sorted(write(starts, limits, WRITER), key=lambda reply: reply.index)
    written = []
    for seed, opening, reply in zip(seeds, openings, replies, strict=True):
        # Decoded together with the opening, because some tokenizers drop a leading space.
        known = len(target.tokenizer.decode(reply.prompt, skip_special_tokens=True))
        rest = target.tokenizer.decode(reply.prompt + reply.tokens, skip_special_tokens=True)[known:]
        if reply.finish_reason == "length" and (sentences := re.match(r".*[.?!](?=\s)", rest, re.DOTALL)):
            rest = sentences[0]
        written.append(replace(seed, messages=[{"role": "user", "content": (opening + rest).strip()}]))
    return written
