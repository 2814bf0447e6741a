"""From our checkpoint to an engine's files and back again, to compare the logits."""

from contextlib import nullcontext
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from distill.drafters.base import Drafter
from distill.files import read_json, write_json
from distill.formats import assistant, gguf
from distill.formats.checkpoint import Stored
from distill.formats.layout import Config, Pairing, Tensors, layout
from distill.target.loading import Target
from distill.target.tensors import WEIGHTS

PROBE = "Verification hides a drafter's faults: the text stays right, and only its speed shows them. 12 + 30 = 42.\n"
# Left to itself, transformers varies the length of its drafts.
FIXED_LENGTH = {"num_assistant_tokens_schedule": "constant", "assistant_confidence_threshold": 0.0}


def convert(
    engine: str, drafter: Drafter, pairing: Pairing, ours: Path, staged: Path, depth: int, precision: str
) -> Drafter:
    """Makes the engine's files in `staged` of the checkpoint `ours`, which is used up, and reads them back."""
    config, target, stored = pairing.config, pairing.target, layout(drafter.family)
    staged.mkdir()
    if stored.write_back:
        stored.write_back(drafter, target, staged)
        return stored.read(str(staged), {}, target)
    tensors = load_file(ours / WEIGHTS)
    (ours / WEIGHTS).unlink()
    if engine == "llama.cpp":
        kind = stored.gguf or gguf.MODELS[config["model_type"]]
        gguf.write(staged / "drafter.gguf", kind, config, tensors, target, precision, drafter.taps)
        write_json(staged / "config.json", {})  # for our notes
        return _reopened(ours, *gguf.read(staged / "drafter.gguf", config, list(tensors)), target)
    tensors = {name: x.bfloat16() if x.is_floating_point() else x for name, x in tensors.items()}
    if engine == "transformers" and drafter.taps:
        assistant.write(staged, config, tensors, depth)
        return _reopened(ours, *assistant.read(staged, config), target)
    if engine == "transformers":
        path = ours / "generation_config.json"
        write_json(path, read_json(path) | FIXED_LENGTH | {"num_assistant_tokens": depth})
    return _reopened(ours.replace(staged), config | {"dtype": "bfloat16"}, tensors, target)  # they read our own layout


def _reopened(folder: Path, config: Config, tensors: Tensors, target: Target) -> Drafter:
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / WEIGHTS, {"format": "pt"})
    write_json(folder / "config.json", config)
    return Stored(str(folder)).load(target)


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
