"""Accepted length and speed, measured by really decoding."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from distill.console import progress
from distill.corpus.prompts import encode
from distill.corpus.reader import Prompt, read_prompts
from distill.decoding.loop import Decoder, Reply
from distill.errors import DistillError
from distill.evaluation.counters import Counters, summarise
from distill.files import bundled
from distill.sampling import Chance
from distill.settings import EvalSettings
from distill.target.loading import Target

TIMED_PROMPTS, TIMED_TOKENS = 3, 80


def load_suite(settings: EvalSettings) -> list[Prompt]:
    name = settings.prompts
    prompts = read_prompts(bundled("data") / "suite.jsonl" if name == "suite" else Path(name).expanduser())
    count = min(len(prompts), settings.limit or len(prompts))
    # Evenly spread over each category, whether the file groups or interleaves them.
    ordered = sorted(prompts, key=lambda prompt: prompt.category) if count < len(prompts) else prompts
    return [ordered[index * len(prompts) // count] for index in range(count)]


def first_turns(target: Target, prompts: Sequence[Prompt]) -> list[list[int]]:
    encoded = [encode(target, prompt) for prompt in prompts]
    for prompt, tokens in zip(prompts, encoded, strict=True):
        if len(tokens) >= target.position_limit:
            raise DistillError(
                f"{prompt.place} has {len(tokens):,} tokens; the target takes {target.position_limit:,}."
            )
    return encoded


def converse(decoder: Decoder, target: Target, prompts: Sequence[Prompt], limit: int, seed: int) -> list[list[Reply]]:
    """Each prompt's replies. Later turns follow the target's own earlier replies, while they fit its context."""
    replies: list[list[Reply]] = [[] for _ in prompts]
    pending, encoded = dict(enumerate(prompts)), first_turns(target, prompts)
    chance, total, finished = Chance(seed, target.device), sum(1 + len(p.later_turns) for p in prompts), 0
    with progress("Evaluating") as update:
        while pending:
            owners, following = list(pending), {}
            for reply in filter(lambda reply: reply.finish_reason, decoder.stream(encoded, limit, chance)):
                owner, finished = owners[reply.index], finished + 1
                replies[owner].append(reply)
                update(finished / total, f"{finished} of {total} replies")
                if (prompt := pending[owner]).later_turns:
                    said = {"role": "assistant", "content": target.text(reply.tokens)}
                    messages = [*prompt.messages, said, {"role": "user", "content": prompt.later_turns[0]}]
                    following[owner] = replace(prompt, messages=messages, later_turns=prompt.later_turns[1:])
            tokens = {owner: encode(target, prompt) for owner, prompt in following.items()}
            pending = {owner: following[owner] for owner in tokens if len(tokens[owner]) < target.position_limit}
            encoded = [tokens[owner] for owner in pending]
    return replies


def measure(decoder: Decoder, target: Target, prompts: Sequence[Prompt], limit: int, seed: int) -> dict[str, Any]:
    counters = [
        Counters.of(
            [count for reply in turns for count in reply.accepted],
            decoder.settings.draft_tokens,
            sum(len(reply.tokens) for reply in turns),
        )
        for turns in converse(decoder, target, prompts, limit, seed)
    ]
    by_category: dict[str, list[Counters]] = {}
    for prompt, counted in zip(prompts, counters, strict=True):
        by_category.setdefault(prompt.category, []).append(counted)
    return summarise(counters) | {"categories": {name: summarise(group) for name, group in by_category.items()}}


def round_seconds(decoders: Sequence[Decoder], prompts: Sequence[list[int]]) -> list[float]:
    """Each decoder's mean time for a round at batch 1. They take turns, so that a busy machine slows all alike."""
    times: list[list[float]] = [[] for _ in decoders]
    for prompt in prompts[:: -(-len(prompts) // TIMED_PROMPTS)]:
        for decoder, taken in zip(decoders, times, strict=True):
            endless = replace(decoder, stop_tokens=set())
            chance = Chance(0, decoder.target.device)
            moments = [
                time.perf_counter()
                for _ in endless.stream([prompt[-decoder.target.position_limit // 2 :]], TIMED_TOKENS, chance)
            ]
            taken += [later - earlier for earlier, later in pairwise(moments)]
    # The slowest tenth is dropped: it holds the first calls, which build kernels.
    return [statistics.mean(sorted(taken)[: len(taken) - len(taken) // 10]) for taken in times]
