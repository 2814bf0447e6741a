"""Writing the corpus, a shard at a time. A shard depends only on the seed and the shards before it."""

import math
import time
from dataclasses import asdict
from pathlib import Path

from distill import hardware
from distill.console import progress, say
from distill.corpus.prompts import PromptSource
from distill.corpus.states import StoredStates, forget_states, stored_bytes
from distill.corpus.store import Corpus, Example
from distill.decoding.loop import Decoder
from distill.errors import DistillError
from distill.files import digest
from distill.sampling import Chance, Sampler
from distill.settings import DataSettings
from distill.target.loading import Target

SELF_WRITTEN_TOKENS = 1_000_000
MOST_PASSES = 8  # replies to each prompt of a file


class Generation:
    def __init__(
        self, folder: Path, target: Target, source: PromptSource, sampler: Sampler, data: DataSettings, seed: int
    ) -> None:
        self.target, self.source, self.sampler, self.data, self.seed = target, source, sampler, data, seed
        self.max_length = min(data.max_length, target.position_limit)
        tokenizer = target.tokenizer
        identity = {
            "target weights": target.fingerprint,
            "chat template": f"{digest(tokenizer.chat_template, sorted(tokenizer.get_vocab().items())):x}",
            "stop tokens": sorted(target.stop_tokens),
            "sampler": asdict(sampler),
            "prompts": source.identity,
            "data.max_new_tokens": data.max_new_tokens,
            "data.max_length": self.max_length,
        }
        self.corpus = Corpus(folder, identity)
        passes = MOST_PASSES if data.tokens and sampler.temperature else 1
        self.most_prompts = math.inf if source.self_written else passes * len(source.prompts)
        self.most_tokens = data.tokens or (SELF_WRITTEN_TOKENS if source.self_written else math.inf)
        self.most_seconds = data.minutes * 60 if data.minutes else math.inf

    def run(self, taps: tuple[int, ...] | None) -> list[Example]:
        """Generates what the budget still lacks, keeping `taps` unless they are None. Returns the budget's examples."""
        corpus = self.corpus = Corpus(self.corpus.folder, self.corpus.identity)  # as it is now that the folder is ours
        batch_size = (self.data.batch_size or self._batch_size()) if self.target.tier == "batched" else 1
        decoder = Decoder(self.target, self.sampler, self.target.stop_tokens, batch_size=batch_size, keep_taps=taps)
        if taps is not None and self._wanted():
            replies = min(self.most_tokens - corpus.total("tokens"), self._wanted() * self.data.max_new_tokens)
            size = stored_bytes(int(replies), self.target.embedding.shape[1], len(taps))
            say(f"Stored states will take up to {size / 1e6:,.0f} MB for the replies; the prompts add their share.")
        with progress("Generating", self._done()) as self.update:
            while wanted := self._wanted():
                # The first shard is one batch, to learn the pace and the length of a reply.
                self._shard(decoder, min(wanted, max(4, batch_size) * (2 if corpus.shards else 1)))
        # A shared corpus may hold more than this run asked for.
        shards = tokens = prompts = 0
        while shards < len(corpus.shards) and tokens < self.most_tokens and prompts < self.most_prompts:
            tokens, prompts = tokens + corpus.shards[shards]["tokens"], prompts + corpus.shards[shards]["prompts"]
            shards += 1
        dropped = sum(shard["dropped"] for shard in corpus.shards[:shards])
        note = f"; {dropped:,} prompts dropped as too long for {self.max_length:,} tokens" if dropped else ""
        say(f"Corpus: {tokens:,} tokens in {prompts - dropped:,} replies{note}.")
        return corpus.examples(shards)

    def _shard(self, decoder: Decoder, count: int) -> None:
        corpus, began = self.corpus, time.monotonic()
        start = corpus.total("prompts")
        chance = Chance(digest(self.seed, start), self.target.device)
        taken = self.source.take(self.target, start, count, decoder.batch_size, chance)
        requests = [request for request in taken if len(request.tokens) < self.max_length]
        if not requests and not corpus.total("tokens") and start + count >= len(self.source.prompts):
            raise DistillError(f"No prompt is shorter than {self.max_length:,} tokens. Raise `data.max_length`.")
        limits = [min(self.data.max_new_tokens, self.max_length - len(request.tokens)) for request in requests]
        examples: list[Example] = []
        states = []
        for tokens, reply in enumerate(decoder.stream([request.tokens for request in requests], limits, chance), 1):
            if tokens % 64 == 0:
                done = self._done(tokens, len(examples), time.monotonic() - began)
                self.update(done, f"{corpus.total('tokens') + tokens:,} tokens")
            if reply.finish_reason:
                examples.append(Example.of(reply.prompt, reply.tokens, requests[reply.index].group))
                if reply.states:  # the last token predicts nothing: its row only keeps the alignment
                    last = len(examples[-1]) - 2
                    states.append(reply.states[[*range(last + 1), last]])
                    reply.states = None
        forget_states(corpus.folder, len(corpus.shards))
        if states:
            StoredStates(corpus.folder, self.target, decoder.keep_taps or ()).write(len(corpus.shards), states)
        corpus.append(examples, prompts=count, dropped=count - len(requests), seconds=time.monotonic() - began)

    def _wanted(self) -> int:
        """How many more prompts the budgets allow."""
        prompts, tokens, seconds = (self.corpus.total(key) for key in ("prompts", "tokens", "seconds"))
        if tokens >= self.most_tokens:
            return 0
        reply = tokens / prompts if tokens else self.data.max_new_tokens
        by_tokens = max(8, (self.most_tokens - tokens) / reply)
        by_time = (self.most_seconds - seconds) / (seconds / prompts) if tokens else math.inf
        return max(0, int(min(self.most_prompts - prompts, by_tokens, by_time if by_time >= 8 else 0)))

    def _done(self, tokens: int = 0, prompts: int = 0, seconds: float = 0) -> float:
        return max(
            (self.corpus.total("tokens") + tokens) / self.most_tokens,
            (self.corpus.total("prompts") + prompts) / self.most_prompts,
            (self.corpus.total("seconds") + seconds) / self.most_seconds,
        )

    def _batch_size(self) -> int:
        """As many rows as a share of the memory holds keys and values for, when the prompts are long ones."""
        target, config = self.target, self.target.config
        longest = max(self.source.prompts, key=lambda prompt: sum(len(m["content"]) for m in prompt.messages))
        text = "".join(message["content"] for message in longest.messages)
        prompt = len(target.chat.prompt([{"role": "user", "content": text}]))
        slots = min(self.max_length, prompt + self.data.max_new_tokens)
        _, kv_heads, d = target.attention
        row = slots * 2 * config.num_hidden_layers * kv_heads * d * target.dtype.itemsize
        free = hardware.memory(target.device) - target.size * target.dtype.itemsize
        on_cpu = target.device.type == "cpu"
        return max(1, min(128 if on_cpu else 512, int(free * (1 / 16 if on_cpu else 1 / 2) // row)))
