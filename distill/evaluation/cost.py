"""What a drafter costs, and what is left of its gain: by batch size and by the length of its chain."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from distill import hardware
from distill.console import progress
from distill.corpus.states import OnlineStates
from distill.corpus.store import Example
from distill.decoding.loop import Decoder, Reply
from distill.drafters.base import Drafter
from distill.evaluation.counters import interval, summarise
from distill.evaluation.replay import replay_chains
from distill.evaluation.sizes import sizes
from distill.evaluation.suites import spread
from distill.evaluation.timing import drafting_share, resampled_speed, speed, time_rounds
from distill.settings import DecodingSettings
from distill.target.loading import Target

Contender = tuple[Decoder, dict[str, Any]]  # with its accepted length and counters
TIMED_PROMPTS, TIMED_TURNS = 3, 12
REPLAYED_REPLIES, REPLAYED_TOKENS = 24, 512
LONGER_CHAINS = 2  # tokens beyond the chain that was asked for


def at_batch_one(contenders: Sequence[Contender], replies: Sequence[Reply]) -> list[dict[str, Any]]:
    """Each one's figures with its speed. The first is the report's own, and the second n-gram lookup."""

    def kind(decoder: Decoder) -> Any:  # what decodes alike is timed once
        return decoder.drafter and (type(decoder.drafter), decoder.settings)

    decoders = {None: replace(contenders[0][0], drafter=None)} | {kind(decoder): decoder for decoder, _ in contenders}
    rows = [[row] for row in _contexts(replies, TIMED_PROMPTS)]
    times = dict(zip(decoders, time_rounds(list(decoders.values()), rows, _turns(replies)), strict=True))
    timed = [figures | speed(figures, times[kind(decoder)], times[None]) for decoder, figures in contenders]
    own, lookup = (resampled_speed(figures, times[kind(decoder)]) for decoder, figures in contenders[:2])
    timed[0] |= {"plain_step_seconds": float(times[None].mean()), "speedup_over_ngram_ci": interval(own / lookup)}
    return timed


def chain_of(settings: DecodingSettings, length: int) -> DecodingSettings:
    """As engines draft: no tree and no cut."""
    return settings.model_copy(update={"draft_tokens": length, "tree_nodes": 0, "confidence": 0.0})


def chains(decoder: Decoder, target: Target, replies: Sequence[Reply]) -> list[Contender]:
    """Chains of 1, 2, … tokens, all replayed on the same replies so that chance favours none of them."""
    drafter = decoder.drafter
    if not isinstance(drafter, Drafter):
        return []
    depth = min(drafter.max_depth, decoder.settings.draft_tokens + LONGER_CHAINS)
    shapes = [chain_of(decoder.settings, length) for length in range(1, depth + 1)]
    examples = [Example.of(reply.prompt, reply.tokens[:REPLAYED_TOKENS]) for reply in spread(replies, REPLAYED_REPLIES)]
    counters = replay_chains(drafter, target, examples, OnlineStates(target, drafter.taps), decoder.sampler, shapes[-1])
    return [
        (replace(decoder, settings=shape), summarise(counted))
        for shape, counted in zip(shapes, zip(*counters, strict=True), strict=True)
    ]


def costs(decoder: Decoder, target: Target, figures: dict[str, Any], replies: Sequence[Reply]) -> dict[str, Any]:
    """`figures` are the decoder's, with its speed at batch 1."""
    held = sizes(decoder.drafter, target)
    keys = "round_seconds", "plain_step_seconds", "break_even_accepted_length", "speedup", "speedup_ci"
    batches = [{"batch": 1} | {key: figures[key] for key in keys}]
    # Rows are never repeated: the same tokens would wake fewer of a mixture's experts.
    largest = min(decoder.batch_size, len(replies)) if target.tier == "batched" else 1
    wanted = sorted({min(2**power, largest) for power in range(largest.bit_length() + 1)} - {1})
    free = hardware.memory(target.device) - sum(held["weight_bytes"].values())
    with progress("Timing") as update:
        for size in wanted:
            update(sum(row["batch"] for row in batches) / (1 + sum(wanted)), f"batch {size}")
            rows = _contexts(replies, size)
            # Two decoders hold their caches at once, and may take half of what the weights leave.
            if 2 * size * max(map(len, rows)) * sum(held["kv_bytes_per_token"].values()) > free / 2:
                break
            try:
                plain, own = time_rounds([replace(decoder, drafter=None), decoder], [rows], _turns(replies))
            except torch.OutOfMemoryError:
                break
            batches.append({"batch": size, "plain_step_seconds": float(plain.mean())} | speed(figures, own, plain))
    return held | {
        "drafting_share": drafting_share(decoder, _contexts(replies, 1), _turns(replies)),
        "batches": batches,
        "break_even_batch": next((row["batch"] for row in batches if row["speedup"] <= 1), None),
    }


def by_length(timed: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Of the `chains`, with their speed."""
    keys = "accepted_length", "round_seconds", "speedup", "speedup_ci"
    rows = [{"draft_tokens": length} | {key: chain[key] for key in keys} for length, chain in enumerate(timed, 1)]
    best = max(rows, key=lambda row: row["speedup"], default={})
    return {"chains": rows, "best_draft_tokens": best.get("draft_tokens")}


def _turns(replies: Sequence[Reply]) -> int:
    """Fewer for short replies, so that a quick look stays quick."""
    return min(TIMED_TURNS, 3 + max(len(reply.tokens) for reply in replies) // 8)


def _contexts(replies: Sequence[Reply], count: int) -> list[list[int]]:
    """Prompts with half of their reply, as the average round finds them, from short to long."""
    halves = sorted((reply.prompt + reply.tokens[: len(reply.tokens) // 2] for reply in replies), key=len)
    return spread(halves[len(halves) // (2 * count) :], count)
