"""Accepted length as engines count it: pooled over all rounds, without the prefill."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

RESAMPLES = 2000


@dataclass(frozen=True)
class Counters:
    """Of one prompt. Replay gives expected values, so the counts need not be whole."""

    rounds: float
    by_depth: Sequence[float]  # rounds that accepted at least 1, 2, ... drafted tokens
    tokens: int

    @classmethod
    def of(cls, accepted: Sequence[int], depth: int, tokens: int) -> "Counters":
        return cls(len(accepted), [sum(count > d for count in accepted) for d in range(depth)], tokens)


def summarise(prompts: Sequence[Counters]) -> dict[str, Any]:
    """The pooled figures, with a 95% bootstrap interval over the prompts."""
    by_prompt = [[sum(c.by_depth), c.rounds] for c in prompts]
    accepted, rounds = (sum(column) for column in zip(*by_prompt, strict=True))
    return {
        "accepted_length": 1 + accepted / (rounds or 1),
        "accepted_length_ci": interval(resampled(by_prompt)),
        "acceptance_by_depth": (np.sum([c.by_depth for c in prompts], 0) / (rounds or 1)).tolist(),
        "accepted": accepted,
        "rounds": rounds,
        "tokens": sum(c.tokens for c in prompts),
        "prompts": len(prompts),
        "by_prompt": by_prompt,
    }


def gain(figures: dict[str, Any], over: dict[str, Any]) -> list[float]:
    """The difference in accepted length on the same prompts, then its 95% interval.

    Both sides are resampled together, so that what makes a prompt easy or hard for both cancels.
    """
    differences = resampled(figures["by_prompt"]) - resampled(over["by_prompt"])
    return [figures["accepted_length"] - over["accepted_length"], *interval(differences)]


def resampled(by_prompt: list[list[float]]) -> np.ndarray:
    """[RESAMPLES] accepted lengths."""
    accepted, rounds = resampled_sums(by_prompt).T
    return 1 + accepted / np.where(rounds, rounds, 1)


def resampled_sums(rows: Sequence[Sequence[float]], seed: int = 0) -> np.ndarray:
    """[RESAMPLES, columns]: the sums of as many rows, drawn with replacement."""
    table, rng = np.array(rows), np.random.default_rng(seed)
    return np.concatenate(
        [table[rng.integers(len(table), size=(50, len(table)))].sum(1) for _ in range(RESAMPLES // 50)]
    )


def interval(values: np.ndarray) -> list[float]:
    return np.quantile(values, [0.025, 0.975]).tolist()
