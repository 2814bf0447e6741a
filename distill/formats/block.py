"""DFlash and DSpark as vLLM and SGLang read them."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from distill.drafters.block import Block, DFlash, DSpark
from distill.formats.tapped import common_config, from_config, read_shape, read_weights, write_weights
from distill.target.loading import Target


def write(drafter: DFlash, target: Target, folder: Path) -> dict[str, Any]:
    write_weights(drafter, folder, always_head=False)
    block = drafter.block
    # Both engines name the layers whose outputs are tapped.
    nested = {"target_layer_ids": [tap - 1 for tap in drafter.taps], "mask_token_id": block.mask_token_id}
    config = common_config(drafter) | {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "num_hidden_layers": block.num_hidden_layers,
        "num_target_layers": drafter.target_layers,
        "layer_types": ["full_attention"] * block.num_hidden_layers,
        "block_size": block.block_size,
        "is_causal": block.is_causal,
        "dflash_config": nested,
    }
    if drafter.markov or drafter.vocabulary is not None:
        config["draft_vocab_size"] = len(drafter.head)
    if drafter.markov:
        heads = {"markov_head_type": "vanilla", "confidence_head_with_markov": True}
        config |= nested | asdict(block) | heads | {"architectures": ["Qwen3DSparkModel"]}
    return config


def read(folder: Path, config: dict[str, Any], target: Target) -> DFlash:
    nested = config["dflash_config"]
    taps, block = tuple(layer + 1 for layer in nested["target_layer_ids"]), from_config(Block, config | nested)
    drafter = (DSpark if block.markov_rank else DFlash)(target, read_shape(config, taps, target), taps, block)
    read_weights(drafter, folder)
    return drafter
