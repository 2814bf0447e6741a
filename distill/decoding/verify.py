"""Verification rules. Under each, the output is distributed exactly as the target's own.

A rule takes the target's logits [B, K + 1, V] after the anchor and after each drafted token. It returns the last
token that each row keeps [B], counted from the anchor at 0, and the token that follows it [B].
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from distill.drafters.session import Draft
from distill.sampling import Chance, Sampler
from distill.target.static import peek


def verify(
    logits: Tensor, draft: Draft, sampler: Sampler, chance: Chance, rule: str, depth: int = 0
) -> tuple[Tensor, Tensor]:
    real = torch.arange(draft.tokens.shape[1], device=logits.device) < draft.counts[:, None]  # [B, K]
    if draft.q is None:
        return _walk(logits, draft, real, sampler, chance, depth or real.shape[1])
    p = sampler.probs(logits)
    x = draft.tokens[..., None]
    ratio = torch.where(real, (p[:, :-1].gather(2, x) / draft.q.gather(2, x)).squeeze(2), 0)
    q = pad(draft.q * real[..., None], (0, 0, 0, 1))  # where nothing was drafted q is 0, so the residual is p
    kept, residual = {"token": _token_wise, "block": _block}[rule](p, q, ratio, chance)
    # Only rounding can reject a token and leave no residual.
    return kept, chance.draw(torch.where(residual.sum(-1, keepdim=True) > 0, residual, _at(p, kept)))


def _walk(
    logits: Tensor, draft: Draft, real: Tensor, sampler: Sampler, chance: Chance, depth: int
) -> tuple[Tensor, Tensor]:
    """For tokens that were not drawn, in a chain or a tree: sample the target; while that is a child, step into it."""
    if not depth:
        return torch.zeros_like(draft.counts), sampler.sample(logits[:, 0], chance)
    number = torch.arange(1, real.shape[1] + 1, device=real.device)
    parents = number - 1 if draft.parents is None else draft.parents
    node, walking = torch.zeros_like(draft.counts), torch.ones_like(draft.counts, dtype=torch.bool)
    token = node
    for _ in range(depth + 1):
        token = torch.where(walking, sampler.sample(_at(logits, node), chance), token)
        child = ((real & (parents == node[:, None]) & (draft.tokens == token[:, None])) * number).sum(1)
        walking = child > 0
        if not peek(walking, True):
            break
        node = torch.where(walking, child, node)
    return node, token


def _token_wise(p: Tensor, q: Tensor, ratio: Tensor, chance: Chance) -> tuple[Tensor, Tensor]:
    """Leviathan et al., arXiv 2211.17192."""
    kept = _leading(chance.coin(ratio.clamp(max=1)))
    return kept, (_at(p, kept) - _at(q, kept)).relu()


def _block(p: Tensor, q: Tensor, ratio: Tensor, chance: Chance) -> tuple[Tensor, Tensor]:
    """Sun et al., arXiv 2403.10444."""
    w = ratio.new_ones(p.shape[:2])  # [B, K + 1]
    for i in range(ratio.shape[1]):
        w[:, i + 1] = (w[:, i] * ratio[:, i]).clamp(max=1)
    residual = (w[..., None] * p - q).relu()
    z = residual.sum(-1)
    h = z / (z + (1 - w)).clamp(min=1e-30)
    kept = (chance.coin(h[:, 1:]) * torch.arange(1, h.shape[1], device=h.device)).amax(1)
    return kept, _at(residual, kept)


def _leading(passed: Tensor) -> Tensor:
    return passed.cumprod(1).sum(1)


def _at(values: Tensor, index: Tensor) -> Tensor:
    return values[torch.arange(len(index), device=index.device), index]
