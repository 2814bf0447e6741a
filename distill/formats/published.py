"""The configs that other trainers write, put into the keys of our own layouts."""

from typing import Any

from distill.errors import DistillError
from distill.formats.layout import Config

TAPS = "eagle_aux_hidden_state_layer_ids"
ARCHITECTURES = {
    "LlamaForCausalLMEagle3": "eagle3",
    "Eagle3LlamaForCausalLM": "eagle3",
    "Eagle3Qwen3ForCausalLM": "eagle3",
    "DFlashDraftModel": "dflash",
    "Qwen3DSparkModel": "dspark",
    "DSparkDraftModel": "dspark",
}
ON_TAPS = ("eagle3", "dflash", "dspark")
ONLY = {  # options that would change the logits without leaving a tensor behind, and the values that we compute
    "hidden_act": ("silu", "swish"),
    "markov_head_type": ("vanilla",),
    "projector_type": ("dspark",),
    "use_aux_hidden_state": (True,),
    "is_neox_style": (True,),
    "use_gemma_norm": (False,),
    "partial_rotary_factor": (1,),
    "logit_scale": (1,),
    "output_multiplier": (1,),
    "input_embedding_scale": (1,),
    "attention_value_scale": (1,),
    "final_logit_softcapping": (0,),
    "shift_label": (False,),
    "parallel_drafting": (False,),
    "rope_type": ("default", "mrope", "linear", "llama3", "yarn"),  # on text, mrope is plain
}


def family_of(config: Config) -> str | None:
    """The family of a drafter on target states, or None if the config is of no layout that we read."""
    names = list(map(str, config.get("architectures") or []))
    if kind := config.get("speculators_model_type"):
        return kind if kind in ON_TAPS else None
    if names == ["LlamaForCausalLM"] and "draft_vocab_size" in config:  # the original EAGLE-3
        return "eagle3"
    if config.get("model_type") in ("deepseek_v4", "deepseek_v41"):  # its DSpark has the same name, and other layers
        return None
    return next((ARCHITECTURES[name] for name in names if name in ARCHITECTURES), None)


def named_target(config: Config) -> str | None:
    verifier = (config.get("speculators_config") or {}).get("verifier") or {}
    return verifier.get("name_or_path") or config.get("target_model_name_or_path") or None


def flattened(config: Config, family: str) -> Config:
    """One level of keys without nulls, with the defaults of the config's own trainer. `taps` are layer inputs."""
    flat: Config = {}
    for part in ("transformer_layer_config", "eagle_config", "dflash_config", "dspark_config"):
        flat |= _stated(config.get(part))
    flat |= _stated(config)
    if "speculators_model_type" in config:
        flat["taps"] = config.get(TAPS) or config.get("aux_hidden_state_layer_ids")
        flat |= {"window_from_anchor": True} | ({"is_causal": False} if flat.get("sliding_window_non_causal") else {})
        # Its trainer states these. Where they are left out, vLLM decides.
        flat = {"norm_before_residual": family == "eagle3", "sample_from_anchor": False} | flat
    elif config.get(TAPS):
        flat["taps"] = config[TAPS]
    else:  # SpecForge, z-lab and DeepSeek name the layers whose outputs are tapped
        flat["taps"] = [layer + 1 for layer in flat.get(TAPS) or flat.get("target_layer_ids") or []]
    if "causal" in flat:
        flat.setdefault("is_causal", flat["causal"])
    rope = _stated(flat.get("rope_parameters")) | _stated(flat.pop("rope_scaling", None))
    rope = _stated(rope.get("sliding_attention")) or rope  # where it is given by kind of layer, speculators takes this
    rope.setdefault("rope_type", rope.pop("type", "default"))
    for source in (flat, rope):
        for key in ONLY.keys() & source.keys():
            if source[key] not in ONLY[key]:
                raise DistillError(f"draft-distill cannot run a drafter with `{key}: {source[key]}`.")
    windows = _windows(flat)
    if family == "dflash" and (flat.get("sample_from_anchor") or flat.get("markov_rank")):
        family = "dspark"  # engines serve either only as that
    return {
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 2048,
        "num_key_value_heads": flat["num_attention_heads"],
        "head_dim": flat["hidden_size"] // flat["num_attention_heads"],
        "sample_from_anchor": family == "dspark",
        **flat,
        "rope_theta": rope.pop("rope_theta", flat.get("rope_theta", 10_000)),
        "rope_scaling": _scaling(rope, flat.get("max_position_embeddings", 2048)),
        "windows": windows,
        "family": family,
    }


def _stated(part: Config | None) -> Config:
    return {key: value for key, value in (part or {}).items() if value is not None}


def _scaling(rope: Config, limit: int) -> list[tuple[str, Any]]:
    if rope["rope_type"] in ("default", "mrope"):
        return []
    if rope["rope_type"] != "linear":
        rope.setdefault("original_max_position_embeddings", limit)
    return sorted((key, value) for key, value in rope.items() if not key.startswith("mrope"))


def _windows(flat: Config) -> list[int | None]:
    """A `sliding_window` alone is a leftover of the target's config: engines go by `layer_types`."""
    layers = flat["num_hidden_layers"]
    kinds = flat.get("layer_types", [])[-layers:]
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise DistillError(f"draft-distill cannot run a drafter with layers of the type `{min(unknown)}`.")
    if "sliding_attention" not in kinds:
        if not flat.get("use_swa"):
            return []
        flat.setdefault("is_causal", False)
        kinds = ["sliding_attention"] * min(layers, 1024)
    window = flat.get("swa_window_size") or flat["sliding_window"]
    return [window if kind == "sliding_attention" else None for kind in kinds]
