"""Quantised targets, through the libraries that transformers loads them with."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, TorchAoConfig

from distill.console import say
from distill.errors import DistillError, needs
from distill.settings import TargetSettings

LOADERS = {"compressed-tensors": "compressed_tensors", "bitsandbytes": "bitsandbytes", "torchao": "torchao"}


def require_loader(config: Any, settings: TargetSettings) -> None:
    """Checks a ready-made checkpoint before its weights are read."""
    if not (stated := _stated(config)):
        return
    if settings.quantize:
        raise DistillError(f"'{settings.model}' is quantised already: remove `target.quantize`.")
    if library := LOADERS.get(stated.get("quant_method", "")):
        with needs("quantize", "This quantised checkpoint"):
            import_module(library)
    if stated.get("transform_config"):
        say("This checkpoint's states are rotated. Only drafters that were trained against it can read them.")


def quantization_config(name: str, dtype: torch.dtype) -> Any:
    """All of them round the weights of the layers, and leave the activations, the embedding and the head alone."""
    with needs("quantize", "`target.quantize`"):
        if name == "nf4":
            import_module("bitsandbytes")
            return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
        from torchao import quantization as ao
    if name == "int4":
        return TorchAoConfig(ao.IntxWeightOnlyConfig(weight_dtype=vars(torch)["int4"], granularity=ao.PerGroup(32)))
    return TorchAoConfig({"int8": ao.Int8WeightOnlyConfig, "fp8": ao.Float8WeightOnlyConfig}[name]())


def check_quantized(model: Any) -> None:
    """The libraries pass over layers that they do not know, such as fused experts, without a word."""
    ends = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    matrices = [x for x in model.get_decoder().parameters() if x.ndim > 1 and all(x is not end for end in ends)]
    if 2 * sum(x.numel() for x in matrices if is_plain(x)) > sum(x.numel() for x in matrices):
        raise DistillError(
            f"`target.quantize` would leave most weights of {type(model).__name__} as they are. "
            "Name a ready-made quantised checkpoint instead."
        )


def is_plain(weight: Any) -> bool:
    """Quantised weights are subclasses, or have a dtype that nothing computes in."""
    return type(weight) in (Tensor, nn.Parameter) and weight.is_floating_point() and weight.dtype.itemsize > 1


def expanded(weight: Any) -> Tensor:
    """The values that a weight stands for."""
    if state := getattr(weight, "quant_state", None):
        return import_module("bitsandbytes.functional").dequantize_4bit(weight.data, state)
    return weight.data if type(weight.data) is Tensor else weight.dequantize()


def expand_weights(model: Any, settings: TargetSettings, dtype: torch.dtype) -> None:
    """Where only weights are rounded, makes plain layers of them, if the library would expand them anyway.

    compressed-tensors does so once; on a CPU, the others do so in every pass.
    """
    quantizer, on_cpu = getattr(model, "hf_quantizer", None), model.device.type == "cpu"
    if hasattr(quantizer, "compressor") and quantizer.quantization_config.is_quantization_compressed:  # type: ignore[union-attr]
        quantizer.compressor.decompress_model(model)  # type: ignore[union-attr]
    for name, layer in list(model.named_modules()):
        if scheme := getattr(layer, "quantization_scheme", None):
            if not isinstance(layer, nn.Linear):
                continue
            layer.weight.data = layer.weight.data.to(dtype)  # NVFP4 comes out in bfloat16
            expand = not (
                scheme.input_activations or scheme.output_activations or _stated(model.config).get("transform_config")
            )
        else:
            rounded = isinstance(layer, nn.Linear) and not is_plain(layer.weight)
            expand = on_cpu and rounded and bool(settings.quantize or hasattr(layer.weight, "quant_state"))
        if expand and not hasattr(layer, "_hf_hook"):
            plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
            plain.weight, plain.bias = nn.Parameter(expanded(layer.weight).to(dtype)), layer.bias
            model.set_submodule(name, plain)


def precision(config: Any, settings: TargetSettings, dtype: torch.dtype) -> str:
    """In words, for reports."""
    stated = _stated(config)
    rounded = settings.quantize or stated.get("format") or stated.get("quant_method")
    return (f"{getattr(rounded, 'value', rounded)} weights in " if rounded else "") + str(dtype).removeprefix("torch.")


def _stated(config: Any) -> dict[str, Any]:
    stated = getattr(config, "quantization_config", None) or {}
    return stated if isinstance(stated, dict) else stated.to_dict()


def weight_bytes(x: Any) -> int:
    if hasattr(x, "__tensor_flatten__"):  # a quantised tensor, made of plain ones
        return sum(weight_bytes(getattr(x, part)) for part in x.__tensor_flatten__()[0])
    return x.numel() * x.element_size()
