"""GGUF files for llama.cpp: drafters of every family, and ordinary models of the Llama and Qwen kinds."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from distill.errors import DistillError
from distill.formats.gguf_tokens import add_tokens, splitter
from distill.formats.layout import Config, Tensors
from distill.formats.published import TAPS
from distill.target.loading import Target
from distill.target.tensors import read_tensors, refuse

MODELS = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}  # by `model_type`
INTERLEAVED = ("llama", "eagle3")  # these rotate neighbouring dimensions, not the two halves
FIXED_SCALINGS = ("linear", "llama3", "yarn")  # of rotary frequencies: the same at every length
KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "rope.dimension_count": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
DRAFTER_KEYS = {
    "eagle3": {key: key for key in ("target_hidden_size", "norm_before_residual", "norm_before_fc")},
    "dflash": {"block_size": "block_size", "sample_from_anchor": "sample_from_anchor", "attention.causal": "is_causal"},
}
USUAL_NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 256)  # its modules include those of Llama and Qwen2
OTHER_NAMES = {
    "lm_head": "output",
    "fc": "fc",
    "hidden_norm": "enc.output_norm",
    "input_norm": "enc.output_norm",
    "layers.0.hidden_norm": "blk.0.attn_norm_2",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "confidence_head.proj": "conf_proj",
}
# llama.cpp rounds a product's input to the precision of its weight. The target's states have outliers thousands of
# times their usual size, which would overflow in f16 and drown their neighbours in q8_0.
UNROUNDED = ("fc.weight", "conf_proj.weight")


def obstacle(config: Config, tokenizer: Any) -> str | None:
    """Why we cannot write this ordinary model, if we cannot."""
    kind, scaling = config["model_type"], (config.get("rope_parameters") or {}).get("rope_type", "default")
    if kind not in MODELS:
        return f"its architecture is {kind}, not one of {', '.join(MODELS)}"
    if config.get("quantization_config"):
        return "it is stored quantised"
    if any(windows(config)) or config["hidden_act"] != "silu":
        return "it has sliding windows or an unusual activation"
    if scaling != "default" and (MODELS[kind] != "llama" or scaling not in FIXED_SCALINGS):
        return f"its rotary scaling is {scaling}"
    return None if splitter(tokenizer) else "its tokenizer is not a byte-level BPE of a kind that we know"


def windows(config: Config) -> list[bool]:
    """For each layer, whether it attends through a sliding window."""
    kinds = config.get("layer_types") or ["sliding_attention"] * config["num_hidden_layers"]
    return [bool(config.get("sliding_window")) and kind == "sliding_attention" for kind in kinds]


def write_target(target: Target, path: Path, precision: str) -> str | None:
    """Streams the target's files into a GGUF. If it cannot, it writes nothing and says why."""
    config = target.ends.config.to_dict() | ({"quantization_config": None} if target.settings.quantize else {})
    if reason := "it has an adapter" if target.settings.adapter else obstacle(config, target.tokenizer):
        return reason
    tensors = read_tensors(target.name, revision=target.revision)  # mapped, not read
    if unknown := [name for name in tensors if _wanted(name, config) and not _name(name)]:
        return f"it has the tensor {unknown[0]}"
    write(path, MODELS[config["model_type"]], config, tensors, target, precision)
    return None


def check_target(path: Path, target: Target) -> None:
    """Refuses a user's GGUF that cannot be this target's."""
    try:
        fields = gguf.GGUFReader(path).fields
        kind = fields["general.architecture"].contents()
        found = fields[f"{kind}.embedding_length"].contents(), len(fields["tokenizer.ggml.tokens"].data)
        layers = fields[f"{kind}.block_count"].contents()  # with any MTP layers
    except (OSError, ValueError, KeyError, IndexError) as error:
        raise DistillError(f"Cannot read {path} as the GGUF of a language model: {error}") from None
    wanted = target.embedding.shape[1], len(target.embedding)
    if found != wanted or layers < target.config.num_hidden_layers:
        raise DistillError(
            f"{path} is not a GGUF of {target.name}: its width, vocabulary and layers are {(*found, layers)}, "
            f"not {(*wanted, target.config.num_hidden_layers)}."
        )


def write(
    path: Path, kind: str, config: Config, tensors: Tensors, target: Target, precision: str, taps: Sequence[int] = ()
) -> None:
    """`kind` is llama.cpp's architecture; `config` and `tensors` have the names of our checkpoints."""
    config = config | {"head_dim": config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]}
    refuse(path.name, "llama.cpp has no place for", (x for x in tensors if _wanted(x, config) and not _name(x)))
    values, stored = _contents(kind, config, tensors, target, taps)
    writer = gguf.GGUFWriter(path, kind)
    writer.add_name(Path(target.name).name + " drafter" * (path.stem == "drafter"))
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{precision.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_tokens(writer, target, config["vocab_size"], reads_text=not taps)
    if kind == "dflash":
        writer.add_mask_token_id(config["dflash_config"]["mask_token_id"])
    add = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in values.items():
        add[type(value)](f"{kind}.{key}", value)
    kinds = {name: _kind(name, x, precision) for name, x in stored.items()}
    for name, x in stored.items():
        shape = gguf.quant_shape_to_byte_shape(x.shape, kinds[name])
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), kinds[name])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, x in stored.items():  # one at a time: a target may be larger than the memory
            if kinds[name] in (Kind.F16, Kind.Q8_0) and not x.abs().max() <= torch.finfo(torch.float16).max:
                raise DistillError(f"The tensor {name} has values that {precision} cannot hold.")
            x = _turn(kind, name, x, (2, config["head_dim"] // 2))
            writer.write_tensor_data(x.numpy() if name == "d2t" else gguf.quantize(x.float().numpy(), kinds[name]))
    finally:
        writer.close()


def _contents(
    kind: str, config: Config, tensors: Tensors, target: Target, taps: Sequence[int]
) -> tuple[Config, Tensors]:
    """The settings and the tensors under llama.cpp's names."""
    values = {key: config.get(ours, False) for key, ours in (KEYS | DRAFTER_KEYS.get(kind, {})).items()}
    values |= {"vocab_size": config["vocab_size"], "rope.freq_base": float(config["rope_parameters"]["rope_theta"])}
    stored = {_name(name): x for name, x in tensors.items() if _wanted(name, config)}
    if config["rope_parameters"]["rope_type"] != "default":
        stored["rope_freqs.weight"], values["rope.scaling.attn_factor"] = _scaling(config)
    if taps:
        values["target_layers"] = list(taps)
    if "d2t" in stored:
        stored["d2t"] = stored["d2t"] + torch.arange(len(stored["d2t"]))  # ids, not offsets
    if kind == "dflash":
        values["has_confidence_head"] = "conf_proj.weight" in stored
        if "token_embd.weight" in stored:  # which would otherwise become the head
            stored.setdefault("output.weight", target.head.weight.cpu())
        if any(sliding := windows(config)):
            values["attention.sliding_window"] = config["sliding_window"]
            values["attention.sliding_window_pattern"] = sliding
        if "mrope_section" in json.dumps(target.config.to_dict()):  # positions then come in four rows
            values["rope.dimension_sections"] = [config["head_dim"] // 2, 0, 0, 0]
    return values, stored


def read(path: Path, config: Config, names: list[str]) -> tuple[Config, Tensors]:
    """`config` with what the file says in place of its own values, and the file's tensors under those `names`."""
    reader = gguf.GGUFReader(path)
    kind = reader.fields["general.architecture"].contents()

    def value(key: str) -> Any:
        return reader.fields[f"{kind}.{key}"].contents()

    config = config | {ours: value(key) for key, ours in (KEYS | DRAFTER_KEYS.get(kind, {})).items()}
    config["rope_parameters"] = config["rope_parameters"] | {"rope_theta": value("rope.freq_base")}
    if kind in DRAFTER_KEYS:
        config[TAPS] = value("target_layers")  # of the keys for taps, this one counts first
    if kind == "dflash":
        config["mask_token_id"] = reader.fields["tokenizer.ggml.mask_token_id"].contents()
    ours, tensors = {_name(name): name for name in names if _wanted(name, {})}, {}
    for found in reader.tensors:
        if found.name == "d2t":
            tensors["d2t"] = torch.tensor(found.data) - torch.arange(len(found.data))
        elif found.name in ours:
            x = torch.tensor(gguf.dequantize(found.data, found.tensor_type))
            tensors[ours[found.name]] = _turn(kind, found.name, x, (config["head_dim"] // 2, 2))
    return config, tensors


def _wanted(name: str, config: Config) -> bool:
    tied = name == "lm_head.weight" and config.get("tie_word_embeddings")
    return not (tied or name == "t2d" or name.endswith("inv_freq"))


def _name(name: str) -> str:
    """llama.cpp's name for a tensor; empty if it has none."""
    if name == "d2t":
        return name
    module, _, suffix = name.removeprefix("model.").replace("midlayer.", "layers.0.").rpartition(".")
    known = OTHER_NAMES.get(module) or USUAL_NAMES.get_name(f"model.{module}")
    return f"{known}.{suffix}" if known else ""


def _kind(name: str, x: Tensor, precision: str) -> Kind:
    if x.ndim == 1 or name in UNROUNDED:
        return Kind.F32 if x.is_floating_point() else Kind.I64
    return Kind.Q8_0 if precision == "q8_0" and x.shape[1] % 32 == 0 else Kind.F16


def _turn(kind: str, name: str, x: Tensor, split: tuple[int, int]) -> Tensor:
    """Reorders each head's rows of a query or key projection: [2, d/2] ↔ [d/2, 2]."""
    if kind not in INTERLEAVED or not re.search(r"\.attn_[qk]\.", name):
        return x
    return x.unflatten(0, (-1, *split)).transpose(1, 2).flatten(0, 2)


def _scaling(config: Config) -> tuple[Tensor, float]:
    """Any fixed rotary scaling is a divisor for each frequency, and a factor on the rotated vectors."""
    keys = ("hidden_size", "head_dim", "max_position_embeddings", "rope_parameters")
    rotary = LlamaRotaryEmbedding(LlamaConfig(num_attention_heads=1, **{key: config[key] for key in keys}))
    d, base = config["head_dim"], config["rope_parameters"]["rope_theta"]
    return base ** -(torch.arange(0, d, 2) / d) / rotary.inv_freq, float(rotary.attention_scaling)
