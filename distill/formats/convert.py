"""From our checkpoint to an engine's files and back again, to compare the logits."""

import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from distill.drafters.base import Drafter
from distill.files import read_json, write_json
from distill.formats import assistant, gguf
from distill.formats.checkpoint import Stored, layout
from distill.formats.engines import Pairing
from distill.target.loading import Target
from distill.target.tensors import WEIGHTS

PROBE = "Verification hides a drafter's faults: the text stays right, and only its speed shows them. 12 + 30 = 42.\n"
GGUF_KINDS = {"eagle3": "eagle3", "dflash": "dflash", "dspark": "dflash"}
# Left to itself, transformers varies the length of its drafts.
FIXED_LENGTH = {"num_assistant_tokens_schedule": "constant", "assistant_confidence_threshold": 0.0}


def convert(
    engine: str, drafter: Drafter, pairing: Pairing, notes: dict[str, Any], ours: Path, staged: Path, precision: str
) -> Drafter:
    """Writes the checkpoint `ours` into `staged` as the engine wants it. Returns what can be read from there."""
    config, target, depth = pairing.config, pairing.target, notes["decoding"]["draft_tokens"]
    if drafter.family == "mtp":  # engines find it in the target's own checkpoint
        layout("mtp").write_back(drafter, target, staged)
        return layout("mtp").read(str(staged), {}, target)
    tensors = load_file(ours / WEIGHTS)
    if engine == "llama.cpp":
        kind = GGUF_KINDS.get(drafter.family) or gguf.MODELS[config["model_type"]]
        gguf.write(staged / "drafter.gguf", kind, config, tensors, target, precision, drafter.taps)
        write_json(staged / "config.json", {})
        config, tensors = gguf.read(staged / "drafter.gguf", config, list(tensors))
    else:
        tensors = {name: x.bfloat16() if x.is_floating_point() else x for name, x in tensors.items()}
        if engine != "transformers" or not drafter.taps:
            shutil.copytree(ours, staged, ignore=shutil.ignore_patterns(WEIGHTS), dirs_exist_ok=True)
            save_file(tensors, staged / WEIGHTS, {"format": "pt"})
            write_json(staged / "config.json", config | {"dtype": "bfloat16", "distill": notes})
            if engine == "transformers":
                path = staged / "generation_config.json"
                write_json(path, read_json(path) | FIXED_LENGTH | {"num_assistant_tokens": depth})
            return Stored(str(staged)).load(target)
        assistant.write(staged, config, tensors, depth)
        config, tensors = assistant.read(staged, config)
    back = shutil.copytree(ours, ours.with_name("back"), ignore=shutil.ignore_patterns(WEIGHTS))
    save_file({name: x.contiguous() for name, x in tensors.items()}, back / WEIGHTS, {"format": "pt"})
    write_json(back / "config.json", config | {"distill": notes | {"engine": None}})  # in our own layout again
    return Stored(str(back)).load(target)


def logit_error(drafter: Drafter, copy: Drafter, target: Target, depth: int) -> float:
    """How far the copy's logits lie from the drafter's, beside their spread, on a short text and random states."""
    ids = [None if x.vocabulary is None else x.vocabulary.tolist() for x in (drafter, copy)]
    if tuple(copy.taps) != tuple(drafter.taps) or ids[0] != ids[1]:
        return 1.0
    tokens = torch.tensor([target.tokenizer.encode(PROBE)[: target.position_limit]], device=target.device)
    shape = *tokens.shape, len(drafter.taps), target.head.weight.shape[1]
    taps = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(target.device, target.dtype)
    anchors = torch.arange(tokens.shape[1], device=target.device)[None] % 4 == 3

    @torch.no_grad()
    def logits(of: Drafter) -> Tensor:
        with target.autocast() if of.taps else nullcontext():  # the target's embedding may be in bfloat16
            found = of.rows(tokens, taps, anchors, depth).logits(of.head).float()
        return found - found.mean(-1, keepdim=True)

    expected = logits(drafter)
    return float((logits(copy) - expected).norm() / expected.norm())
