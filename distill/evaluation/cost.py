"""What a drafter costs, and what is left of its gain: by batch size and by the shape of its draft."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from distill import hardware
from distill.console import progress
from distill.corpus.states import OnlineStates
from distill.corpus.store import Example
from distill.decoding.loop import Decoder, Reply
from distill.decoding.timing import drafting_share, time_rounds
from distill.drafters.base import Drafter
from distill.evaluation.counters import interval, resampled, resampled_sums, summarise
from distill.evaluation.replay import replay_chains
from distill.evaluation.sizes import sizes
from distill.evaluation.suites import spread
from distill.evaluation.tables import Figures
from distill.settings import DecodingSettings
from distill.target.loading import Target

Contender = tuple[Decoder, Figures]  # with its accepted length and counters
TIMED_PROMPTS, TIMED_TURNS = 3, 12
REPLAYED_REPLIES, REPLAYED_TOKENS = 24, 512
LONGER_CHAINS = 2  # tokens beyond the chain that was asked for


def chain_of(settings: DecodingSettings, length: int) -> DecodingSettings:
    """As engines draft: no tree and no cut."""
    return settings.model_copy(update={"draft_tokens": length, "tree_nodes": 0, "confidence": 0.0})


class Bench:
    """Times a decoder and its variants in the middle of the replies that it has written."""

    def __init__(self, decoder: Decoder, target: Target, replies: Sequence[Reply]) -> None:
        self.decoder, self.plain, self.target, self.replies = decoder, replace(decoder, drafter=None), target, replies
        self.turns = min(TIMED_TURNS, 3 + max(len(reply.tokens) for reply in replies) // 8)  # a quick look stays quick
        self.sizes = sizes(decoder.drafter, target)
        # The decoders that take turns hold their caches at once. They get half of what the weights leave, in tokens.
        memory = sum(map(hardware.memory, {x.device for x in target.model.parameters() if not x.is_meta}))
        free = memory - sum(self.sizes["weight_bytes"].values())
        self.room = free // 2 // max(1, sum(self.sizes["kv_bytes_per_token"].values()))

    def chains(self) -> list[Contender]:
        """Chains of 1, 2, … tokens, all replayed on the same replies so that chance favours none of them."""
        decoder, drafter, target = self.decoder, self.decoder.drafter, self.target
        if not isinstance(drafter, Drafter):
            return []
        depth = min(drafter.max_depth, decoder.settings.draft_tokens + LONGER_CHAINS)
        shapes = [chain_of(decoder.settings, length) for length in range(1, depth + 1)]
        examples = [Example.of(r.prompt, r.tokens[:REPLAYED_TOKENS]) for r in spread(self.replies, REPLAYED_REPLIES)]
        states = OnlineStates(target, drafter.taps)
        by_length = zip(*replay_chains(drafter, target, examples, states, decoder.sampler, shapes[-1]), strict=True)
        return [(replace(decoder, settings=s), summarise(c)) for s, c in zip(shapes, by_length, strict=True)]

    def at_batch_one(self, own: Contender, lookup: Contender, *others: Contender) -> list[Figures]:
        """Each one's figures with its speed."""

        def kind(decoder: Decoder) -> Any:  # what decodes alike is timed once
            return decoder.drafter and (type(decoder.drafter), decoder.settings)

        decoders = {None: self.plain} | {kind(decoder): decoder for decoder, _ in (own, lookup, *others)}
        rows = [[row[-max(256, self.room // len(decoders)) :]] for row in self._contexts(TIMED_PROMPTS)]
        times = dict(zip(decoders, time_rounds(list(decoders.values()), rows, self.turns), strict=True))
        timed = [f | speed(f, times[kind(decoder)], times[None]) for decoder, f in (own, lookup, *others)]
        ours, theirs = (resampled_speed(f, times[kind(decoder)]) for decoder, f in (own, lookup))
        timed[0] |= {"plain_step_seconds": float(times[None].mean()), "speedup_over_ngram_ci": interval(ours / theirs)}
        return timed

    def costs(self, own: Figures, chains: Sequence[Figures]) -> Figures:
        """From the figures that `at_batch_one` gave."""
        timed = "round_seconds", "break_even_accepted_length", "speedup", "speedup_ci"
        lengths = [
            {"draft_tokens": length} | {key: chain[key] for key in ("accepted_length", *timed)}
            for length, chain in enumerate(chains, 1)
        ]
        larger, too_large = self._larger_batches(own)
        batches = [{"batch": 1} | {key: own[key] for key in ("plain_step_seconds", *timed)}, *larger]
        return self.sizes | {
            "drafting_share": drafting_share(self.decoder, self._contexts(1), self.turns),
            "batches": batches,
            "break_even_batch": next((row["batch"] for row in batches if row["speedup"] <= 1), None),
            "too_large_batch": too_large,
            "chains": lengths,
            "best_draft_tokens": max(lengths, key=lambda row: row["speedup"])["draft_tokens"] if lengths else None,
        }

    def _larger_batches(self, own: Figures) -> tuple[list[Figures], int | None]:
        """And the first size that did not fit. No row comes twice: that would wake fewer of a mixture's experts."""
        largest = min(self.decoder.batch_size, len(self.replies)) if self.target.tier == "batched" else 1
        wanted = sorted({min(2**power, largest) for power in range(largest.bit_length() + 1)} - {1})
        batches: list[Figures] = []
        with progress("Timing") as update:
            for size in wanted:
                update(sum(row["batch"] for row in batches) / sum(wanted), f"batch {size}")
                rows = self._contexts(size)
                if 2 * size * max(map(len, rows)) > self.room:
                    return batches, size
                try:
                    plain, drafted = time_rounds([self.plain, self.decoder], [rows], self.turns)
                except torch.OutOfMemoryError:
                    return batches, size
                batches.append({"batch": size, "plain_step_seconds": float(plain.mean())} | speed(own, drafted, plain))
        return batches, None

    def _contexts(self, count: int) -> list[list[int]]:
        """Prompts with half of their reply, as the average round finds them, from short to long."""
        halves = sorted((reply.prompt + reply.tokens[: len(reply.tokens) // 2] for reply in self.replies), key=len)
        return spread(halves[len(halves) // (2 * count) :], count)


def speed(figures: Figures, own: np.ndarray, plain: np.ndarray) -> Figures:
    """The speed-up of a decoder with these `figures`. Its interval resamples both the prompts and the timed rounds."""
    return {
        "round_seconds": float(own.mean()),
        "break_even_accepted_length": float(own.mean() / plain.mean()),
        "speedup": figures["accepted_length"] * float(plain.mean() / own.mean()),
        "speedup_ci": interval(resampled_speed(figures, own) / resampled_speed(None, plain)),
    }


def resampled_speed(figures: Figures | None, times: np.ndarray) -> np.ndarray:
    """In proportion to tokens per second. Every decoder gets the same draws, so what they share cancels in a ratio."""
    return (resampled(figures["by_prompt"]) if figures else 1) / resampled_sums(times[:, None].tolist(), seed=1)[:, 0]
