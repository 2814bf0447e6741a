"""Masked attention that does not copy the cache.

Given a mask and several query tokens, as in every verification, transformers repeats the keys and values for each
query head that shares them. Folding those heads into the query length gives the same result without the copy.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "folded_sdpa"
MOST_FOLDED = 64  # query tokens; for a longer pass the repeated mask would outweigh the copy
SPECIAL = ("softcap", "position_bias", "dropout")  # these are left to transformers


def folded_sdpa(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    """q [B, heads, Q, d]; k, v [B, kv heads, N, d]; mask [B, 1, Q, N]."""
    (batch, heads, count, d), group, mask = q.shape, q.shape[1] // k.shape[1], attention_mask
    special = any(isinstance(value, Tensor) or value for value in map(options.get, SPECIAL))
    if mask is None or mask.shape[1:3] != (1, count) or group == 1 or count > MOST_FOLDED or special:
        return sdpa_attention_forward(module, q, k, v, mask, **options)
    if group not in (repeated := vars(mask).setdefault("repeated", {})):  # once for all the layers
        repeated[group] = mask.repeat(1, 1, group, 1)
    folded = q.reshape(batch, -1, group * count, d)
    out = scaled_dot_product_attention(folded, k, v, repeated[group], scale=options.get("scaling"))
    return out.reshape(batch, heads, count, -1).transpose(1, 2).contiguous(), None


def fold_heads(config: Any) -> None:
    if config._attn_implementation == "sdpa":
        config._attn_implementation = NAME


AttentionInterface.register(NAME, folded_sdpa)
AttentionMaskInterface.register(NAME, sdpa_mask)
