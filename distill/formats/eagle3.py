"""EAGLE-3 as vLLM and SGLang read it."""

from dataclasses import asdict
from pathlib import Path

import torch

from distill.drafters.eagle3 import Eagle3, Norms
from distill.errors import DistillError
from distill.formats.published import TAPS, Config
from distill.formats.tapped import common_config, from_config, load_weights, open_weights, read_shape, write_weights
from distill.target.loading import Target


def write(drafter: Eagle3, target: Target, folder: Path) -> Config:
    write_weights(drafter, folder, always_head=True)
    norms = asdict(drafter.norms)
    qwen = norms.pop("qk_norm")
    return common_config(drafter) | {
        "architectures": ["Eagle3Qwen3ForCausalLM" if qwen else "LlamaForCausalLMEagle3"],
        "model_type": "qwen3" if qwen else "llama",
        "num_hidden_layers": 1,
        "draft_vocab_size": len(drafter.head),
        "target_hidden_size": drafter.fc.in_features // len(drafter.taps),
        "norm_before_residual": False,
        **{key: True for key, value in norms.items() if value},
        # vLLM names the layers whose inputs are tapped; SGLang, under the nested key, those whose outputs are.
        TAPS: list(drafter.taps),
        "eagle_config": {TAPS: [tap - 1 for tap in drafter.taps], "use_aux_hidden_state": True},
    }


def read(name: str, config: Config, target: Target) -> Eagle3:
    if config["num_hidden_layers"] != 1:
        raise DistillError(f"'{name}' has {config['num_hidden_layers']} layers; draft-distill runs EAGLE-3 with one.")
    layers = target.config.num_hidden_layers
    taps = from_config(tuple[int, ...], config["taps"] or (2, layers // 2, layers - 3))  # the paper's, if unstated
    shape = read_shape(config, taps, target)
    tensors = {key.replace("layers.0.", "midlayer."): x for key, x in open_weights(name).items()}
    norms = from_config(Norms, config | {"qk_norm": "midlayer.self_attn.q_norm.weight" in tensors})
    with torch.device("meta"):
        drafter = Eagle3(target, shape, taps, norms)
    load_weights(drafter, tensors, name)
    return drafter
