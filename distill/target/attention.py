"""Masked attention that does not copy the cache.

Given a mask and several query tokens, as in every verification, transformers repeats the keys and values for each
query head that shares them. Folding those heads into the query length gives the same result without the copy.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "folded_sdpa"
MOST_FOLDED = 64  # query tokens; for a longer pass the repeated mask would outweigh the copy
LARGE_SCORE = 32  # beyond this bfloat16 rounds too coarsely, so the fused kernel keeps the scores in float32
SPECIAL = ("softcap", "position_bias", "dropout")  # these are left to transformers


def folded_sdpa(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    """q [B, heads, Q, d]; k, v [B, kv heads, N, d]; mask [B, 1, Q, N]."""
    (batch, heads, count, d), group, mask = q.shape, q.shape[1] // k.shape[1], attention_mask
    special = any(isinstance(value, Tensor) or value for value in map(options.get, SPECIAL))
    if mask is None or mask.shape[1:3] != (1, count) or count > MOST_FOLDED or special:
        return sdpa_attention_forward(module, q, k, v, mask, **options)
    if q.is_cpu and batch > 1 and k.is_contiguous() and mask.is_floating_point():
        return by_products(q, k, v, mask, options.get("scaling")).transpose(1, 2).contiguous(), None
    if group not in (repeated := vars(mask).setdefault("repeated", {})):  # once for all the layers
        repeated[group] = mask.repeat(1, 1, group, 1)
    folded = q.reshape(batch, -1, group * count, d)
    out = scaled_dot_product_attention(folded, k, v, repeated[group], scale=options.get("scaling"))
    return out.reshape(batch, heads, count, -1).transpose(1, 2).contiguous(), None


def by_products(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float | None = None) -> Tensor:
    """Attention as two matrix products. For few queries, a CPU takes under half as long as in its fused kernel."""
    (batch, heads, count, d), groups = q.shape, k.shape[1]
    scores = (q * (scale or d**-0.5)).reshape(batch, groups, -1, d) @ k.mT
    biased = scores.view(batch, heads, count, -1) + bias
    if q.dtype != torch.float32 and biased.detach().amax(-1).abs().max() > LARGE_SCORE:
        return scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=True)
    return (biased.softmax(-1).view_as(scores) @ v).view(batch, heads, count, -1)


def fold_heads(config: Any) -> None:
    if config._attn_implementation == "sdpa":
        config._attn_implementation = NAME


AttentionInterface.register(NAME, folded_sdpa)
AttentionMaskInterface.register(NAME, sdpa_mask)
