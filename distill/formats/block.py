"""DFlash and DSpark as vLLM and SGLang read them."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import torch

from distill.drafters.block import Block, DFlash, DSpark
from distill.errors import DistillError
from distill.formats import tapped
from distill.formats.layout import Config, Layout, Pairing, is_reduced
from distill.target.loading import Target
from distill.target.pretrained import find_file
from distill.target.tensors import unpickle


def write(drafter: DFlash, target: Target, folder: Path) -> Config:
    tapped.write_weights(drafter, folder, always_head=False)
    block = drafter.block
    # Both engines name the layers whose outputs are tapped.
    nested = {"target_layer_ids": [tap - 1 for tap in drafter.taps], "mask_token_id": block.mask_token_id}
    config = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "num_hidden_layers": block.num_hidden_layers,
        "layer_types": ["full_attention"] * block.num_hidden_layers,
        "block_size": block.block_size,
        "is_causal": block.is_causal,
        "dflash_config": nested,
    } | tapped.common_config(drafter)
    if drafter.markov or drafter.vocabulary is not None:
        config["draft_vocab_size"] = len(drafter.head)
    if drafter.markov:
        config |= nested | asdict(block) | {"markov_head_type": "vanilla", "architectures": ["Qwen3DSparkModel"]}
    return {key: value for key, value in config.items() if value is not None}


def read(name: str, config: Config, target: Target) -> DFlash:
    if not config["taps"]:
        raise KeyError("target_layer_ids")
    taps = tapped.from_config(tuple[int, ...], config["taps"])
    shape, tensors = tapped.read_shape(config, taps, target), tapped.open_weights(name)
    confidence = tensors.get("confidence_head.proj.weight")  # trainers state it under several names, or not at all
    heads = {
        "enable_confidence_head": confidence is not None,
        "confidence_head_with_markov": confidence is not None and confidence.numel() > shape.hidden_size,
    }
    block = tapped.from_config(Block, {"is_causal": None} | config | heads)
    if block.is_causal is None and len(set(shape.windows)) < 2:  # only mixed layers need the rule
        block = replace(block, is_causal=bool(shape.windows))
    if not 0 <= block.mask_token_id < len(target.head) or block.block_size + block.sample_from_anchor < 2:
        raise ValueError("`mask_token_id` must be a token of the target, and `block_size` leave room for a draft")
    with torch.device("meta"):
        drafter = (DSpark if config["family"] == "dspark" else DFlash)(target, shape, taps, block)
    if path := find_file(name, "mask_embedding.pt"):
        row, table = unpickle(path), tensors.get("embed_tokens.weight", drafter.embedding).clone()
        row = row.get("embedding") if isinstance(row, dict) else row
        if not isinstance(row, torch.Tensor) or row.numel() != table.shape[-1]:
            raise DistillError(f"{path} should hold one row of an embedding.")
        table[block.mask_token_id] = row.detach().flatten()
        tensors["embed_tokens.weight"] = table
    tapped.load_weights(drafter, tensors, name)
    return drafter


def misread(pairing: Pairing, engine: str) -> Iterator[str]:
    family, target, has = pairing.family, pairing.target, pairing.config.get
    own_head = "lm_head.weight" in pairing.tensors and not is_reduced(pairing.config)
    mixed = has("is_causal") is None and len(set(has("layer_types", ()))) > 1
    features = {
        "an embedding of its own": (tapped.own_embedding(pairing), "sglang transformers"),
        "a head of its own": (own_head, "sglang transformers"),
        "no Markov head": (has("markov_rank") == 0, "sglang"),
        "attention biases": (has("attention_bias"), "llama.cpp transformers"),
        "a sliding window": (has("sliding_window"), "transformers"),
        "both causal and bidirectional layers": (mixed, "llama.cpp"),
    }
    yield from tapped.lacking(pairing, engine, features)
    if engine in ("sglang", "transformers") and target.ends.scales_embedding:
        yield f"{engine} would give {family} this target's embeddings scaled. Use another `drafter.family`"
    if engine == "transformers" and target.head.bias is not None:
        yield f"{engine} would add this target's output bias to {family}'s logits. Use `drafter.family=standalone`"


DFLASH = Layout(
    write,
    read,
    {"vllm": "dflash", "sglang": "DFLASH", "llama.cpp": "draft-dflash", "transformers": "dflash"},
    misread,
    whole_vocabulary=("sglang", "transformers"),
    gguf="dflash",
)
DSPARK = replace(DFLASH, methods={"vllm": "dspark", "sglang": "DSPARK", "llama.cpp": "draft-dspark"})
