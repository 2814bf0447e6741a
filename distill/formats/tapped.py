"""What the layouts of EAGLE-3 and of block drafters share."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import TypeAdapter
from safetensors.torch import save_file
from torch import Tensor

from distill.drafters.layers import Shape, TappedDrafter, frequencies
from distill.errors import DistillError
from distill.formats.layout import Config, Pairing
from distill.target.head import Head
from distill.target.model import LanguageModel
from distill.target.tensors import WEIGHTS, read_tensors, refuse

T = TypeVar("T")
UNUSED = r"t2d$|verifier_(lm_head|norm)\.|.*rotary_emb\."  # what only a trainer needs, or follows from the rest
RENAMED = {r"^(model\.|logit_head\.)": "", r"^encoder\.fc\.": "fc.", r"^encoder\.output_norm_enc\.": "hidden_norm."}


def common_config(drafter: TappedDrafter) -> Config:
    shape = asdict(drafter.shape)
    scaling, windows, anchored = dict(shape.pop("rope_scaling")), shape.pop("windows"), shape.pop("window_from_anchor")
    config = shape | {
        "hidden_act": "silu",
        "vocab_size": len(drafter.embedding),
        "num_target_layers": drafter.target_layers,
        "tie_word_embeddings": False,  # if true, SGLang would take the embedding for the head
        "rope_parameters": {"rope_type": "default", "rope_theta": drafter.shape.rope_theta} | scaling,
    }
    if scaling:  # transformers 5 lets this older key replace the newer, so it must have the base too
        config["rope_scaling"] = config["rope_parameters"]
    if windows:
        kinds = ["sliding_attention" if window else "full_attention" for window in windows]
        config |= {"layer_types": kinds, "sliding_window": max(filter(None, windows)), "use_sliding_window": True}
        config["window_from_anchor"] = anchored
    return config


def lacking(pairing: Pairing, engine: str, features: dict[str, tuple[Any, str]]) -> Iterator[str]:
    """Of the `features` of published drafters: whether this one has each, and the engines that would misread it."""
    for feature, (present, engines) in features.items():
        if present and engine in engines.split():
            yield (
                f"{engine} would misread this {pairing.family} drafter, which has {feature}. "
                "Train one without `drafter.init`"
            )


def own_embedding(pairing: Pairing) -> bool:
    """Engines put the target's in the place of one that is as wide."""
    as_wide = pairing.config.get("hidden_size") == pairing.target.head.weight.shape[1]
    return as_wide and "embed_tokens.weight" in pairing.tensors


def from_config(kind: type[T], stated: object) -> T:
    return TypeAdapter(kind).validate_python(stated)


def read_shape(config: Config, taps: Sequence[int], target: LanguageModel) -> Shape:
    found = target.head.weight.shape[1], len(target.head), target.config.num_hidden_layers
    width = config.get("target_hidden_size", config["hidden_size"])
    wanted = width, config["vocab_size"], config.get("num_target_layers", found[2])
    if wanted != found or not 1 <= min(taps) <= max(taps) < found[2]:
        raise DistillError(
            f"This drafter was made for another target: it needs width, vocabulary and layers {wanted} "
            f"and taps {list(taps)}, but the target has {found} and taps 1 to {found[2] - 1}."
        )
    shape = from_config(Shape, config)
    if shape.num_attention_heads % shape.num_key_value_heads or shape.head_dim % 2:
        raise ValueError("`num_key_value_heads` must divide `num_attention_heads`, and `head_dim` be even")
    if len(shape.windows) not in (0, config["num_hidden_layers"]):
        raise ValueError("`layer_types` must name every layer")
    frequencies(shape.head_dim, shape.rope_theta, shape.rope_scaling, target.device)  # fails now, if at all
    # Published drafters often state their training length, past which engines would not let them draft.
    return replace(shape, max_position_embeddings=max(shape.max_position_embeddings, target.served_positions))


def write_weights(drafter: TappedDrafter, folder: Path, always_head: bool) -> None:
    """The embedding and the head only where engines cannot take the target's."""
    tensors, vocabulary = drafter.plain_weights(), drafter.vocabulary
    if drafter.own_embedding:
        tensors["embed_tokens.weight"] = drafter.embedding
    if always_head or drafter.own_head or vocabulary is not None:
        tensors["lm_head.weight"] = drafter.head.weight
    if vocabulary is not None:
        tensors["d2t"] = vocabulary - torch.arange(len(vocabulary), device=vocabulary.device)  # offsets, not ids
        tensors["t2d"] = torch.zeros_like(drafter.embedding[:, 0], dtype=torch.bool).index_fill(0, vocabulary, True)
    save_file({name: x.contiguous().cpu() for name, x in tensors.items()}, folder / WEIGHTS, {"format": "pt"})


def open_weights(name: str) -> dict[str, Tensor]:
    """A drafter's tensors under our names."""
    tensors = {}
    for key, x in read_tensors(name).items():
        for old, new in RENAMED.items():
            key = re.sub(old, new, key)
        if not re.match(UNUSED, key):
            tensors[key] = x
    return tensors


def load_weights(drafter: TappedDrafter, tensors: dict[str, Tensor], name: str) -> None:
    """Fills a drafter that was made on the meta device. Every tensor must have its place, and every place a tensor."""
    table, size = drafter.embedding, len(drafter.embedding)
    ids = tensors.pop("d2t", torch.zeros(size)).flatten().long()
    ids, order = (ids + torch.arange(len(ids))).sort()
    if not len(ids) or ids[0] < 0 or ids[-1] >= size or (ids.diff() == 0).any():
        raise DistillError(f"The `d2t` of '{name}' is not a list of offsets to different tokens of the target.")
    if len(ids) < size:
        drafter.restrict(ids.to(table.device))
    shared = {"embed_tokens.weight": table, "lm_head.weight": drafter.head.weight}
    if len(tensors.get("lm_head.weight", ids)) != len(ids):
        raise DistillError(
            f"'{name}' has a head of {len(tensors['lm_head.weight']):,} rows, but no `d2t` that fits it."
        )
    shapes = {key: tuple(x.shape) for key, x in drafter.state_dict().items()}
    check_tensors(
        name, shared | tensors, shapes | {key: (len(x), drafter.shape.hidden_size) for key, x in shared.items()}
    )
    if (order.diff() < 0).any():  # our rows ascend by token
        tensors |= {
            key: tensors[key][order] for key in tensors.keys() & {"lm_head.weight", "markov_head.markov_w2.weight"}
        }
    embedding, head = (_own(tensors.pop(key, None), x) for key, x in shared.items())
    if embedding is not None:
        drafter.embedding, drafter.own_embedding = embedding, True
    if head is not None:
        drafter.head, drafter.own_head = Head(head), True
    drafter.load_state_dict(
        {key: x.to(table.device, torch.float32, copy=True) for key, x in tensors.items()}, assign=True
    )


def check_tensors(name: str, tensors: dict[str, Tensor], shapes: dict[str, tuple[int, ...]]) -> None:
    refuse(name, "it has tensors that its architecture does not use", tensors.keys() - shapes.keys())
    refuse(name, "it lacks tensors", shapes.keys() - tensors.keys())
    misfits = (f"{key} {tuple(x.shape)}, not {shapes[key]}" for key, x in tensors.items() if x.shape != shapes[key])
    refuse(name, "its tensors do not fit its config", misfits)
    refuse(name, "it is quantised", (key for key, x in tensors.items() if not x.is_floating_point() or x.itemsize < 2))
    refuse(name, "its weights are not finite", (key for key, x in tensors.items() if not x.isfinite().all()))


def _own(shipped: Tensor | None, targets: Tensor) -> Tensor | None:
    """The shipped table, unless it is a copy of the target's. float16 rounds the smallest values of bfloat16."""
    if shipped is None:
        return None
    shipped = shipped.to(targets.device, targets.dtype, copy=True)
    return None if shipped.shape == targets.shape and torch.allclose(shipped, targets, 0, 1e-7) else shipped
