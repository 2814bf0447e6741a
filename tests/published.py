"""Tiny random drafters in the layouts that others publish, and targets with an MTP layer, written name by name."""

import json

import peer
import tiny
import torch
from safetensors.torch import load_file, save_file

SIZES = {"vocab_size": 258, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "max_position_embeddings": 64}
EAGLE = SIZES | {"num_hidden_layers": 1, "draft_vocab_size": 86}
BLOCK = SIZES | {"model_type": "qwen3", "num_hidden_layers": 2, "block_size": 5, "num_target_layers": 8}
TAPPED = {"target_layer_ids": [1, 5], "mask_token_id": 257}
NORMS = dict.fromkeys(["norm_before_residual", "norm_before_fc", "norm_output"], True)
CONFIGS = {
    "original": EAGLE | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"},
    "specforge": EAGLE | {"architectures": ["LlamaForCausalLMEagle3"], "fc_norm": True, "rope_scaling": peer.YARN},
    "speculators": {
        **NORMS,
        "speculators_model_type": "eagle3",
        "draft_vocab_size": 86,
        "eagle_aux_hidden_state_layer_ids": [1, 4, 7],
        "transformer_layer_config": EAGLE | {"sliding_window": 5, "layer_types": ["sliding_attention"]},
    },
    "windowed": EAGLE
    | {"architectures": ["Eagle3LlamaForCausalLM"], "sliding_window": 5, "layer_types": ["sliding_attention"]},
    "z-lab": BLOCK | peer.SLIDING | {"architectures": ["DFlashDraftModel"], "dflash_config": TAPPED},
    "deepseek": BLOCK | TAPPED | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 8},
}


def random(shapes):
    generator = torch.Generator().manual_seed(3)
    return {name: 0.2 * torch.randn(shape, generator=generator) + (len(shape) == 1) for name, shape in shapes.items()}


def layer(prefix, width):
    attention = {"q_proj": (32, width), "k_proj": (16, width), "v_proj": (16, width), "o_proj": (32, 32)}
    shapes = {f"self_attn.{name}": shape for name, shape in attention.items()}
    shapes |= {"mlp.gate_proj": (48, 32), "mlp.up_proj": (48, 32), "mlp.down_proj": (32, 48)}
    shapes |= {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    shapes |= {"hidden_norm": (32,)} if width == 64 else {"self_attn.q_norm": (8,), "self_attn.k_norm": (8,)}
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def tensors(kind):
    if "block_size" in CONFIGS[kind]:
        shapes = {"fc": (32, 64), "hidden_norm": (32,), "norm": (32,)} | layer("layers.0", 32) | layer("layers.1", 32)
    else:
        shapes = {"fc": (32, 96), "norm": (32,), "lm_head": (86, 32)}
        shapes |= layer("layers.0" if kind == "speculators" else "midlayer", 64)
    shapes |= {
        "specforge": {f"fc_norm.{i}": (32,) for i in range(3)},
        "speculators": {"input_norm": (96,), "embed_tokens": (258, 32)},
        "deepseek": {"markov_head.markov_w1": (258, 8), "markov_head.markov_w2": (258, 8)}
        | {"confidence_head.proj": (1, 40), "embed_tokens": (258, 32), "lm_head": (258, 32)},
    }.get(kind, {})
    made = random({f"{name}.weight": shape for name, shape in shapes.items()})
    if "draft_vocab_size" in CONFIGS[kind]:
        made |= {"t2d": peer.KEPT, "d2t": peer.KEPT.nonzero()[:, 0] - torch.arange(86)}
    return made | ({"confidence_head.proj.bias": torch.ones(1)} if kind == "deepseek" else {})


def write(folder, kind, config=(), weights=()):
    """A drafter for `tiny.target(num_hidden_layers=8)`. `config` and `weights` change it; None removes a tensor."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[kind] | dict(config)))
    held = {name: x for name, x in (tensors(kind) | dict(weights)).items() if x is not None}
    if kind == "original":
        torch.save(held, folder / "pytorch_model.bin")
    else:
        save_file(held, folder / "model.safetensors")
    return str(folder)


EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
MTP_TARGETS = {
    "deepseek_v3": {"rope_parameters": peer.YARN},
    "qwen3_5_text": {},
    "qwen3_5_moe_text": tiny.ARCHITECTURES["qwen3_5_text"]
    | EXPERTS
    | {"num_experts": 4, "shared_expert_intermediate_size": 16},
}


def write_target(folder, architecture):
    """A target of four layers, with a second shard for an MTP layer that is shaped like its last."""
    tiny.ARCHITECTURES.setdefault(architecture, {})
    tiny.model(architecture, **MTP_TARGETS[architecture]).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    main = load_file(folder / "model.safetensors")
    if architecture == "deepseek_v3":
        block = "model.layers.4."
        around = {f"{block}{name}": (32,) for name in ("enorm", "hnorm", "shared_head.norm")}
        around |= {
            f"{block}eh_proj": (32, 64),
            f"{block}embed_tokens": (258, 32),
            f"{block}shared_head.head": (258, 32),
        }
    else:
        block = "mtp.layers.0."
        around = {f"mtp.{name}": (32,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
        around["mtp.fc"] = 32, 64
    shapes = {block + name.split("layers.3.")[1]: x.shape for name, x in main.items() if "layers.3." in name}
    mtp = random(shapes | {f"{name}.weight": shape for name, shape in around.items()})
    save_file(mtp, folder / "mtp.safetensors", {"format": "pt"})
    (folder / "model.safetensors").rename(folder / "main.safetensors")
    index = dict.fromkeys(main, "main.safetensors") | dict.fromkeys(mtp, "mtp.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    return folder
