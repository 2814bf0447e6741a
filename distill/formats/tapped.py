"""What the layouts of EAGLE-3 and of block drafters share."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from distill.drafters.layers import Shape, TappedDrafter
from distill.errors import DistillError
from distill.target.head import Head
from distill.target.model import LanguageModel

T = TypeVar("T")
WEIGHTS = "model.safetensors"


def common_config(drafter: TappedDrafter) -> dict[str, Any]:
    return asdict(drafter.shape) | {
        "hidden_act": "silu",
        "attention_bias": False,
        "vocab_size": len(drafter.embedding),
        "tie_word_embeddings": False,  # if true, SGLang would take the embedding for the head
        "rope_parameters": {"rope_type": "default", "rope_theta": drafter.shape.rope_theta},
    }


def from_config(kind: type[T], config: dict[str, Any]) -> T:
    return kind(**{field.name: config[field.name] for field in fields(kind) if field.name in config})  # type: ignore[arg-type]


def read_shape(config: dict[str, Any], taps: tuple[int, ...], target: LanguageModel) -> Shape:
    wanted = config["hidden_size"], config["vocab_size"], config["num_target_layers"]
    found = target.head.weight.shape[1], len(target.head), target.config.num_hidden_layers
    if wanted != found or not 1 <= min(taps) <= max(taps) < found[2]:
        raise DistillError(
            f"This drafter was made for another target: it needs width, vocabulary and layers {wanted} "
            f"and taps {list(taps)}, but the target has {found}."
        )
    return from_config(Shape, config)


def write_weights(drafter: TappedDrafter, folder: Path, always_head: bool) -> None:
    """Never the embedding, and the head only where engines do not take the target's."""
    tensors, vocabulary = drafter.plain_weights(), drafter.vocabulary
    if always_head or vocabulary is not None:
        tensors["lm_head.weight"] = drafter.head.weight
    if vocabulary is not None:
        tensors["d2t"] = vocabulary - torch.arange(len(vocabulary), device=vocabulary.device)  # offsets, not ids
        tensors["t2d"] = torch.zeros_like(drafter.embedding[:, 0], dtype=torch.bool).index_fill(0, vocabulary, True)
    save_file({name: x.contiguous().cpu() for name, x in tensors.items()}, folder / WEIGHTS, {"format": "pt"})


def read_weights(drafter: TappedDrafter, folder: Path) -> None:
    device = drafter.embedding.device
    try:
        tensors: dict[str, Tensor] = load_file(folder / WEIGHTS, str(device))
        tensors.pop("t2d", None)
        drafter.to(device)
        if (offsets := tensors.pop("d2t", None)) is not None:
            drafter.restrict(offsets + torch.arange(len(offsets), device=device))
        head = tensors.pop("lm_head.weight", drafter.head.weight)
        if head.shape != drafter.head.weight.shape:
            raise DistillError(f"{folder / WEIGHTS} has a head of {len(head):,} rows, but no `d2t` that fits it.")
        drafter.head = Head(head.to(drafter.head.weight.dtype))
        drafter.load_state_dict(tensors)
    except (SafetensorError, FileNotFoundError, RuntimeError) as error:
        raise DistillError(f"Cannot read {folder / WEIGHTS}: {' '.join(str(error).split())[:300]}") from None
