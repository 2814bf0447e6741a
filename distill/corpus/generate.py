"""Writing the corpus, a shard at a time. A shard depends only on the seed and the shards before it.

Processes write the next shards side by side, each as large as it is likely to be. One that turns out otherwise is
discarded, which happens only at the end of the budget. So the corpus is the same for any number of processes.
"""

import math
import random
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from distill import hardware, ranks
from distill.console import progress, say
from distill.corpus.dialogue import NO_REPLY, Dialogue
from distill.corpus.prompts import PromptSource
from distill.corpus.reader import summary
from distill.corpus.server import Server
from distill.corpus.states import StoredStates, stored_bytes
from distill.corpus.store import Corpus, Example, Examples, manifest
from distill.decoding.loop import Decoder, Reply
from distill.errors import DistillError
from distill.files import digest
from distill.sampling import Chance, Sampler
from distill.settings import DataSettings
from distill.target.loading import Target
from distill.target.model import States
from distill.target.quantization import weight_bytes

SELF_WRITTEN_TOKENS = 1_000_000
MOST_PASSES = 8  # replies to each prompt of a source
REQUESTS = 64  # to a server at once
HOPELESS = 2000  # prompts after which a corpus without a single reply is given up


class Generation:
    def __init__(
        self, folder: Path, target: Target, source: PromptSource, sampler: Sampler, data: DataSettings, seed: int
    ) -> None:
        self.target, self.source, self.sampler, self.data, self.seed = target, source, sampler, data, seed
        self.given = data.replies == "given"
        self.max_length = min(data.max_length, target.position_limit)
        chat, tokenizer = target.chat, target.tokenizer
        template = f"{digest(tokenizer.chat_template, sorted(tokenizer.get_vocab().items())):x}"
        template += f" with the system prompt {digest(chat.system):x}" if chat.system else ""
        template += f" with the arguments {digest(chat.arguments):x}" if chat.arguments else ""
        prompts = source.identity + " with the given replies" * self.given
        stored = manifest(folder)  # lists shards itself if it began in format 1
        known = stored["identity"]["prompts"] if stored.get("shards") and not self.given else prompts
        if known != prompts and known == source.first_format_identity():
            prompts = known
        identity = {
            "target weights": target.fingerprint,
            "target config": f"{digest(target.behaviour):x}",
            "chat template": template,
            "stop tokens": sorted(target.stop_tokens),
            "sampler": asdict(sampler),
            "prompts": prompts,
            "data.max_new_tokens": data.max_new_tokens,
            "data.max_length": self.max_length,
        }
        self.corpus = Corpus(folder, identity)
        passes = MOST_PASSES if data.tokens and sampler.temperature and not self.given else 1
        self.most_prompts = math.inf if source.self_written else passes * len(source.prompts)
        self.most_tokens = data.tokens or (SELF_WRITTEN_TOKENS if source.self_written else math.inf)
        self.most_seconds = data.minutes * 60 if data.minutes else math.inf

    def run(self, taps: tuple[int, ...] | None) -> Examples:
        """Generates what the budget still lacks, keeping `taps` unless they are None. Returns the budget's examples."""
        corpus = self.corpus = Corpus(self.corpus.folder, self.corpus.identity)  # as it is now that the folder is ours
        if self._wanted(corpus.totals):
            self._generate(taps)
        # A shared corpus may hold more than this run asked for.
        shards, totals, notes = 0, Counter[str](), Counter[str]()
        for shard in corpus.shards:
            if totals["tokens"] < self.most_tokens and totals["prompts"] < self.most_prompts:
                shards += 1
                totals.update(tokens=shard["tokens"], prompts=shard["prompts"])
                notes += Counter(shard.get("notes") or {"prompts dropped: too long": shard.get("dropped", 0)})
        examples = corpus.examples(shards)
        say(f"Corpus: {totals['tokens']:,} reply tokens in {len(examples):,} examples.{summary(notes)}")
        return examples

    def _generate(self, taps: tuple[int, ...] | None) -> None:
        corpus, data, target = self.corpus, self.data, self.target
        self.server = Server(data.server, target, data.batch_size or REQUESTS) if data.server else None
        if self.server or self.given:
            self.batch_size = 2 * self.server.concurrency if self.server else data.batch_size or 16
        else:
            self.batch_size = min(
                ranks.gather(data.batch_size or self._batch_size() if target.tier == "batched" else 1)
            )
        if taps is not None:
            turns = self._wanted(corpus.totals) * self.source.turns
            replies = min(self.most_tokens - corpus.total("tokens"), turns * data.max_new_tokens)
            size = stored_bytes(int(replies), int(replies), target.embedding.shape[1], len(taps))
            bound = "about" if self.given else "up to"
            say(f"Stored states will take {bound} {size / 1e6:,.0f} MB for the replies; the prompts add their share.")
        writers, mine = ranks.size(), ranks.rank()
        with progress("Generating", self._done()) as self.update:
            while plan := self._plan(writers):
                first, began = len(corpus.shards), time.monotonic()
                start = corpus.total("prompts") + sum(plan[:mine])
                made = ranks.gather(self._shard(first + mine, start, plan[mine], taps) if mine < len(plan) else {})
                seconds = ranks.gather(time.monotonic() - began)[0] / len(plan)
                for number, shard in enumerate(made[: len(plan)], first):
                    if number == len(corpus.shards) and self._plan(1) == [shard["prompts"]]:
                        self._check_hope(shard)
                        corpus.append(shard | {"seconds": seconds}, writes=mine == 0)
                    elif number == first + mine:
                        corpus.forget(number)
                ranks.gather(None)  # a discarded shard is gone before another process writes it again

    def _plan(self, writers: int) -> list[int]:
        """The prompts in each of the next shards: certain for the first, and for the others if replies stay as long."""
        totals, plan = self.corpus.totals.copy(), list[int]()
        while len(plan) < writers and (wanted := self._wanted(totals)):
            # The first shard is one batch, to learn the pace and the length of a reply.
            plan.append(min(wanted, max(4, self.batch_size) * (2 if totals["prompts"] else 1)))
            share = plan[-1] / max(1, totals["prompts"])
            totals = {key: total * (1 + share) for key, total in totals.items()} | {
                "prompts": totals["prompts"] + plan[-1]
            }
        return plan

    def _shard(self, number: int, start: int, count: int, taps: tuple[int, ...] | None) -> dict[str, Any]:
        """Writes a shard's files and returns its counts. All conversations take their first turn, then the next."""
        target, corpus, began = self.target, self.corpus, time.monotonic()
        chance, rng = Chance(digest(self.seed, start), target.device), random.Random(digest(self.seed, start))
        notes, written = Counter[str](), 0

        def write(prompts: list[list[int]], limits: list[int], sampler: Sampler, keep: Any = None) -> Iterator[Reply]:
            nonlocal written
            if self.server:
                replies = self.server.write(prompts, limits, sampler, rng)
            elif prompts:
                decoder = Decoder(target, sampler, target.stop_tokens, batch_size=self.batch_size, keep_taps=keep)
                replies = decoder.stream(prompts, limits, chance)
            for reply in replies if prompts else ():
                written += (len(reply.tokens) if self.server else 1) * (sampler is self.sampler)
                if self.server or written % 64 == 1:
                    done = self._done(written, time.monotonic() - began)
                    self.update(done, f"{corpus.total('tokens') + written:,} tokens")
                if reply.finish_reason:
                    yield reply

        taken, stops = self.source.take(target, start, count, write), None if self.given else target.stop_tokens
        dialogues = [Dialogue(target.chat, prompt, self.max_length, notes, stops) for prompt, _ in taken]
        states: dict[tuple[int, int], States] = {}  # by dialogue and example; a later turn's cover the earlier ones
        while waiting := [at for at, dialogue in enumerate(dialogues) if dialogue.asking]:
            prompts = [dialogues[at].asking for at in waiting]
            limits = [min(self.data.max_new_tokens, self.max_length - len(prompt)) for prompt in prompts]
            for reply in write(prompts, limits, self.sampler, taps):
                dialogue = dialogues[at := waiting[reply.index]]
                dialogue.answer(reply.tokens)
                if reply.finish_reason == "length":
                    limit = "max_new_tokens" if len(reply.tokens) == self.data.max_new_tokens else "max_length"
                    short = len(reply.tokens) < reply.limit
                    notes["replies cut by the server's context" if short else f"replies cut at `data.{limit}`"] += 1
                if reply.states:  # the last token predicts nothing: its row only keeps the alignment
                    last = len(reply.prompt) + len(reply.tokens) - 2
                    states[at, len(dialogue.examples)] = reply.states[[*range(last + 1), last]]
                    reply.states = None
        examples = [
            Example(torch.tensor(tokens, dtype=torch.int32), torch.tensor(trained), group)
            for dialogue, (_, group) in zip(dialogues, taken, strict=True)
            for tokens, trained in dialogue.examples
        ]
        corpus.forget(number)
        if states:
            stored = StoredStates(corpus.folder, target, taps or ())
            stored.write(number, examples, [states[key] for key in sorted(states)])
        corpus.write(number, examples)
        tokens = sum(int(example.trained.sum()) for example in examples)
        self.update(self._done(tokens, time.monotonic() - began, count), f"{corpus.total('tokens') + tokens:,} tokens")
        return {"tokens": tokens, "prompts": count, "notes": dict(notes)}

    def _check_hope(self, shard: dict[str, Any]) -> None:
        tried = self.corpus.total("prompts") + shard["prompts"]
        if not shard["tokens"] + self.corpus.total("tokens") and tried >= min(len(self.source.prompts), HOPELESS):
            notes = sum((Counter(earlier.get("notes")) for earlier in self.corpus.shards), Counter(shard["notes"]))
            cause = "No conversation can be trained on:"
            if all("too long" in reason for reason in notes):
                cause = f"No prompt is shorter than {self.max_length:,} tokens. Raise `data.max_length`."
            elif NO_REPLY in notes:
                cause = "The source gives no replies to keep. Remove `data.replies`."
            raise DistillError(cause + summary(notes))

    def _wanted(self, totals: dict[str, Any]) -> int:
        """How many more prompts the budgets allow."""
        prompts, tokens, seconds = (totals[key] for key in ("prompts", "tokens", "seconds"))
        if tokens >= self.most_tokens:
            return 0
        reply = tokens / prompts if tokens else self.data.max_new_tokens
        by_tokens = max(8, (self.most_tokens - tokens) / reply)
        by_time = (self.most_seconds - seconds) / (seconds / prompts) if tokens else math.inf
        return max(0, int(min(self.most_prompts - prompts, by_tokens, by_time if by_time >= 8 else 0)))

    def _done(self, tokens: int = 0, seconds: float = 0, prompts: int = 0) -> float:
        return max(
            (self.corpus.total("tokens") + tokens) / self.most_tokens,
            (self.corpus.total("prompts") + prompts) / self.most_prompts,
            (self.corpus.total("seconds") + seconds) / self.most_seconds,
        )

    def _batch_size(self) -> int:
        """As many rows as a share of the memory holds keys and values for, when the prompts are long ones."""
        target, config, source = self.target, self.target.config, self.source
        prompt = len(target.chat.prompt([{"role": "user", "content": source.longest}]))
        slots = min(self.max_length, prompt + source.turns * self.data.max_new_tokens)
        _, kv_heads, d = target.attention
        row = slots * 2 * config.num_hidden_layers * kv_heads * d * target.dtype.itemsize
        if target.device.type == "cpu":
            return fitting_rows(row, target.size * target.dtype.itemsize, target.device)
        held = Counter[torch.device]()  # the weights may be quantised, or spread over GPUs with their layers' caches
        for weight in target.model.parameters():
            held[weight.device] += 0 if weight.is_meta else weight_bytes(weight)
        return fitting_rows(row // len(held), max(held.values()), target.device)


def fitting_rows(row_bytes: int, taken: int, device: torch.device) -> int:
    free, on_cpu = hardware.memory(device) - taken, device.type == "cpu"
    return max(1, min(128 if on_cpu else 512, int(free * (1 / 16 if on_cpu else 1 / 2) // row_bytes)))
