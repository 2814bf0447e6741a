"""EAGLE-3 as vLLM and SGLang read it."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch

from distill.drafters.eagle3 import Eagle3, Norms
from distill.errors import DistillError
from distill.formats import tapped
from distill.formats.layout import Config, Layout, Pairing
from distill.formats.published import TAPS
from distill.target.loading import Target

FIRST_TAP_MUST_BE_2 = ("deepseek_v2", "deepseek_v3", "glm4_moe_lite")  # in SGLang


def write(drafter: Eagle3, target: Target, folder: Path) -> Config:
    tapped.write_weights(drafter, folder, always_head=True)
    norms = asdict(drafter.norms)
    qwen = norms.pop("qk_norm")
    return tapped.common_config(drafter) | {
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
    papers = 2, layers // 2, layers - 3
    taps = tapped.from_config(tuple[int, ...], config["taps"] or papers)
    shape = tapped.read_shape(config, taps, target)
    tensors = {key.replace("layers.0.", "midlayer."): x for key, x in tapped.open_weights(name).items()}
    norms = tapped.from_config(Norms, config | {"qk_norm": "midlayer.self_attn.q_norm.weight" in tensors})
    with torch.device("meta"):
        drafter = Eagle3(target, shape, taps, norms)
    tapped.load_weights(drafter, tensors, name)
    return drafter


def misread(pairing: Pairing, engine: str) -> Iterator[str]:
    has, taps = pairing.config.get, pairing.taps
    features = {
        "`norm_before_residual`": (has("norm_before_residual"), "sglang"),
        "`fc_norm`": (has("fc_norm"), "llama.cpp"),
        "`norm_output`": (has("norm_output"), "llama.cpp"),
        "one tap": (len(taps) == 1, "sglang"),
        "other than three taps": (len(taps) != 3, "llama.cpp"),
        "an embedding of its own": (tapped.own_embedding(pairing), "sglang"),
        "attention biases": (has("attention_bias"), "sglang llama.cpp"),
        "norms on queries and keys": (has("model_type") == "qwen3", "sglang llama.cpp"),
        "a sliding window": (has("sliding_window"), "sglang llama.cpp"),
    }
    yield from tapped.lacking(pairing, engine, features)
    if engine == "sglang" and pairing.target_kind in FIRST_TAP_MUST_BE_2 and taps[0] != 2:
        yield "On this target sglang reads the taps right only if the first is 2. Begin `drafter.taps` with 2"


METHODS = {"vllm": "eagle3", "sglang": "EAGLE3", "llama.cpp": "draft-eagle3"}
EAGLE3 = Layout(write, read, METHODS, misread, gguf="eagle3")
