"""What a drafter adds to the target's parameters, memory and KV cache, read off the loaded objects."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from distill.drafters.base import Drafter
from distill.target.cache import SlotCache
from distill.target.linear import FrozenLinear
from distill.target.loading import Target
from distill.target.quantization import weight_bytes


@torch.no_grad()
def sizes(drafter: object, target: Target) -> dict[str, dict[str, int]]:
    """Of each: parameters, their bytes, and the cache's bytes per token. What both use counts for the target."""
    theirs = _weights(target.model)
    own, session = {}, None
    if isinstance(drafter, Drafter):
        shared = _weights(target.model, target.head.weight, target.embedding)
        used = _weights(drafter, drafter.head.weight, getattr(drafter, "embedding", target.embedding))
        own = {place: x for place, x in used.items() if place not in shared}
        session = drafter.session(1, 8)

    # Caches make their buffers when the first tokens arrive.
    row, tokens = slice(0, 1), torch.zeros(1, 3, dtype=torch.long, device=target.device)
    cache = target.new_cache(1, 8, 0)
    states = target.extend(cache, row, tokens[:, :2], getattr(drafter, "taps", ()))
    if session:
        session.observe(row, tokens, states.taps, tokens[:, 0] + 2)
    return {
        "parameters": {"drafter": sum(x.numel() for x in own.values()), "target": target.size},
        "weight_bytes": {
            "drafter": sum(map(weight_bytes, own.values())),
            "target": sum(map(weight_bytes, theirs.values())),
        },
        "kv_bytes_per_token": {"drafter": _per_token(getattr(session, "cache", None)), "target": _per_token(cache)},
    }


def _weights(model: nn.Module, *others: Tensor) -> dict[int, Tensor]:
    """By address, so that tied ones count once. Packed and quantised ones, which have none, are never tied."""
    packed = [x for m in model.modules() if isinstance(m, FrozenLinear) for x in (m.matrix, m.bias) if x is not None]
    return {id(x) if x.is_mkldnn else x.data_ptr() or id(x): x for x in (*model.parameters(), *packed, *others)}


def _per_token(cache: Any) -> int:
    """Recurrent states do not grow, and are left out."""
    return sum(x[0, :, 0].nbytes for x in _keys_and_values(cache))


def _keys_and_values(cache: Any) -> Iterator[Tensor]:
    """[rows, heads, slots, d] each."""
    if isinstance(cache, SlotCache):
        yield from (x for pair in cache.buffers.values() for x in pair)
    elif cache is not None:
        held = (getattr(layer, part, None) for layer in cache.stock.layers for part in ("keys", "values"))
        yield from (x for x in held if x is not None and x.ndim == 4)
