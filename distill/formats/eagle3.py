"""EAGLE-3 as vLLM and SGLang read it."""

from pathlib import Path
from typing import Any

from distill.drafters.eagle3 import Eagle3
from distill.formats.tapped import common_config, read_shape, read_weights, write_weights
from distill.target.loading import Target

TAPS = "eagle_aux_hidden_state_layer_ids"


def write(drafter: Eagle3, target: Target, folder: Path) -> dict[str, Any]:
    write_weights(drafter, folder, always_head=True)
    return common_config(drafter) | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "num_target_layers": drafter.target_layers,
        "draft_vocab_size": len(drafter.head),
        "target_hidden_size": drafter.shape.hidden_size,
        "norm_before_residual": False,
        # vLLM names the layers whose inputs are tapped; SGLang, under the nested key, those whose outputs are.
        TAPS: list(drafter.taps),
        "eagle_config": {TAPS: [tap - 1 for tap in drafter.taps], "use_aux_hidden_state": True},
    }


def read(folder: Path, config: dict[str, Any], target: Target) -> Eagle3:
    taps = tuple(config[TAPS])
    drafter = Eagle3(target, read_shape(config, taps, target), taps)
    read_weights(drafter, folder)
    return drafter
