"""transformers' DFlash, with each slot of a block blind to the later ones. An export carries a copy of this file."""

from typing import Any

import torch
from torch import Tensor
from transformers import MuseGlimmerAssistantConfig, MuseGlimmerAssistantModel


class CausalDFlashConfig(MuseGlimmerAssistantConfig):
    model_type = "causal_dflash"  # a name of its own, so that transformers cannot run it with the wrong mask


class CausalDFlashModel(MuseGlimmerAssistantModel):
    config_class = CausalDFlashConfig
    _supports_flash_attn = _supports_flex_attn = False  # they take no mask

    def forward(
        self, noise_embeds: Tensor, context_hidden_states: Tensor, attention_mask: Tensor | None = None, **inputs: Any
    ) -> Any:
        slots, cache = noise_embeds.shape[1], inputs.get("cache")
        context = context_hidden_states.shape[1] + (0 if cache is None else cache.layers[0].get_seq_length())
        visible = noise_embeds.new_ones(1, 1, slots, context + slots, dtype=torch.bool).tril(context)
        if attention_mask is not None:
            visible = visible & attention_mask[:, None, None].bool()
        mask = torch.where(visible, 0, torch.finfo(self.dtype).min).to(self.dtype)
        return super().forward(noise_embeds, context_hidden_states, attention_mask={"full_attention": mask}, **inputs)
