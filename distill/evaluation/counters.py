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
        "accepted_length": _length(np.array(by_prompt)),
        "accepted_length_ci": _interval(_resampled(by_prompt)),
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
    differences = _resampled(figures["by_prompt"]) - _resampled(over["by_prompt"])
    return [figures["accepted_length"] - over["accepted_length"], *_interval(differences)]


def _resampled(by_prompt: list[list[float]]) -> np.ndarray:
    counts, rng = np.array(by_prompt), np.random.default_rng(0)
    return np.array([_length(counts[rng.integers(len(counts), size=len(counts))]) for _ in range(RESAMPLES)])


def _length(counts: np.ndarray) -> float:
    accepted, rounds = counts.sum(0).tolist()
    return 1 + accepted / (rounds or 1)


def _interval(values: np.ndarray) -> list[float]:
    return np.quantile(values, [0.025, 0.975]).tolist()
