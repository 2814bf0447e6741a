"""Which prompt comes next: a file's, or one that the target writes from the opening words of a seed."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from distill.console import say
from distill.corpus.reader import Prompt, read_prompts
from distill.decoding.loop import Decoder
from distill.errors import DistillError
from distill.files import bundled, digest
from distill.sampling import Chance, Sampler
from distill.settings import DataSettings
from distill.target.loading import Target

WRITER = Sampler(temperature=0.9, min_p=0.03)  # warmer than serving, for variety, but without the tail's nonsense
WRITTEN_TOKENS = 48


@dataclass(frozen=True)
class Request:
    tokens: list[int]
    group: int  # the same for a prompt, its copies and all that grew from it: the unit that is held out


class PromptSource:
    """An endless, shuffled sequence. A file repeats; the seeds come once as they are, then only as openings."""

    def __init__(self, data: DataSettings, evaluation: Sequence[Prompt] = ()) -> None:
        """Prompts that are also in `evaluation` are left out, or the report would flatter the drafter."""
        source = data.source
        self.self_written = not source
        given = read_prompts(Path(source).expanduser() if source else bundled("data") / "seed-prompts.jsonl")
        banned = {digest(prompt.messages) for prompt in evaluation}
        self.prompts = [prompt for prompt in given if digest(prompt.messages) not in banned]
        if overlap := len(given) - len(self.prompts):
            say(f"Left out {overlap:,} training prompts that are also evaluation prompts.")
        if len({digest(prompt.messages) for prompt in self.prompts}) < 2:
            raise DistillError("`data.source` needs two different prompts at least: one is held out for validation.")
        self.identity = f"{digest([p.messages for p in self.prompts]):x}" if source or overlap else "seeds"
        random.Random(0).shuffle(self.prompts)  # the same for every seed, so that any run can continue a corpus

    def take(self, target: Target, start: int, count: int, batch_size: int, chance: Chance) -> list[Request]:
        """Requests number `start` to `start + count`."""
        prompts = [self.prompts[number % len(self.prompts)] for number in range(start, start + count)]
        groups = [digest(prompt.messages) for prompt in prompts]
        whole = max(0, len(self.prompts) - start) if self.self_written else count
        prompts[whole:] = _rewrite(target, prompts[whole:], random.Random(start), batch_size, chance)
        return [Request(encode(target, prompt), group) for prompt, group in zip(prompts, groups, strict=True)]


def encode(target: Target, prompt: Prompt) -> list[int]:
    try:
        return target.chat.prompt(prompt.messages)
    except DistillError as error:
        raise DistillError(f"{prompt.place}: {error}") from None


def _rewrite(target: Target, seeds: list[Prompt], rng: random.Random, batch_size: int, chance: Chance) -> list[Prompt]:
    """Cuts each seed after a few words and lets the target finish the user's message."""
    openings = []
    for seed in seeds:
        words = re.findall(r"\s*\S+", seed.messages[0]["content"])
        openings.append("".join(words[: rng.randint(3, max(3, min(24, len(words) // 2)))]))
    starts = [target.chat.open_turn(opening)[: target.position_limit - 1] for opening in openings]
    replies = Decoder(target, WRITER, target.stop_tokens, batch_size=batch_size).generate(
        starts, WRITTEN_TOKENS, chance
    )
    written = []
    for seed, opening, reply in zip(seeds, openings, replies, strict=True):
        # Decoded together with the opening, because some tokenizers drop a leading space.
        known = len(target.tokenizer.decode(reply.prompt, skip_special_tokens=True))
        rest = target.tokenizer.decode(reply.prompt + reply.tokens, skip_special_tokens=True)[known:]
        if reply.finish_reason == "length" and (sentences := re.match(r".*[.?!](?=\s)", rest, re.DOTALL)):
            rest = sentences[0]
        written.append(replace(seed, messages=[{"role": "user", "content": (opening + rest).strip()}]))
    return written
