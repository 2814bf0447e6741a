"""The objectives. Each takes a chunk and returns a loss per row [a, D], or per anchor [a].

They use tensor methods only, so that a recipe can be checked against their names without importing torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from distill.objectives.chunk import Chunk

OBJECTIVES: dict[str, Callable[[Chunk], Tensor]] = {}
NEED_TARGET_TEXT = {"ce", "bv"}  # these take the text to be the target's own
AS_SERVED = {"ce", "tv", "lk", "bv"}  # these mean what they say only at the serving temperature
TINY = 1e-30
NEVER = -1e4  # the logarithm of an impossible event: finite, so that nothing becomes NaN


def objective(formula: Callable[[Chunk], Tensor]) -> Callable[[Chunk], Tensor]:
    OBJECTIVES[formula.__name__] = formula
    return formula


@objective
def ce(c: Chunk) -> Tensor:
    return -c.at_label(c.log_q) * c.has_label


@objective
def kl(c: Chunk) -> Tensor:
    """The only objective that renormalises p over a reduced vocabulary."""
    mass = c.mass.clamp(min=TINY)
    return (c.p_log_p + c.cross_entropy - c.mass * mass.log()) / mass


@objective
def reverse_kl(c: Chunk) -> Tensor:
    return (c.q * (c.log_q - c.untruncated_log_p)).sum(-1)


@objective
def jsd(c: Chunk) -> Tensor:
    m = (c.p + c.q) / 2
    inside = (c.p_log_p + (c.q * c.log_q).sum(-1)) / 2 - (m * m.clamp(min=TINY).log()).sum(-1)
    return inside + (1 - c.mass) * math.log(2) / 2


@objective
def tv(c: Chunk) -> Tensor:
    return 1 - c.alpha


@objective
def lk(c: Chunk) -> Tensor:
    """KL while the drafter is poor at a depth, TV as it gets good (arXiv 2602.23881)."""
    blend = (-3 * c.mean_alpha).exp()
    return blend * kl(c) + (1 - blend) * tv(c)


@objective
def bv(c: Chunk) -> Tensor:
    """A power mean of the terms of the accepted length under block verification: geometric at first, then plain."""
    log_a, live = block_terms(c)
    beta = (2 * c.progress).clamp(0.05, 1.0)
    count = live.sum(1)
    log_mean = (beta * log_a).where(live, NEVER).logsumexp(1) - count.clamp(min=1).log()
    return (-log_mean / beta).where(count > 0, 0)


def block_terms(c: Chunk) -> tuple[Tensor, Tensor]:
    """`log a` [a, D], where `1 + Σ a` estimates a round's length without bias, and which `a` are not exactly zero."""
    log_p = c.p.clamp(min=TINY).log().where(c.p > 0, NEVER)
    possible = c.has_label & (c.at_label(c.p) > 0)
    step = (c.at_label(c.log_q) - c.at_label(log_p)).where(possible, 0)
    log_r = step.cumsum(1) - step  # of the tokens before each row
    log_m = log_r.cummin(1).values
    log_a = (log_m[..., None] + log_p).minimum(log_r[..., None] + c.log_q).logsumexp(-1)
    reached = (~possible).cumsum(1) == (~possible).long()
    return log_a, c.valid & reached & (c.mass > 0)


def default_temperature(terms: dict[str, float], serving: float) -> float:
    """A divergence has the same optimum at any temperature, and a warm teacher says more about each position."""
    return serving if serving and AS_SERVED & set(terms) else max(serving, 1.0)


def parse(name: str | dict[str, float]) -> dict[str, float]:
    """`0.9*kl + 0.1*ce` → weights by objective."""
    if isinstance(name, dict):
        return {key.lower(): weight for key, weight in name.items()}
    weights: dict[str, float] = {}
    for term in name.lower().split("+"):
        weight, _, key = term.rpartition("*")
        if not 0 < float(weight or 1) < math.inf:
            raise ValueError("weights must be positive")
        weights[key.strip()] = weights.get(key.strip(), 0) + float(weight or 1)
    return weights
