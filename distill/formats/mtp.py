"""An MTP layer under the names that it has in its target's checkpoint: alone, or put back among the rest."""

import shutil
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from distill.drafters.mtp import Mtp, tensor_pattern
from distill.errors import DistillError
from distill.formats.checkpoint import IN_TARGET
from distill.target.loading import Target
from distill.target.pretrained import loading
from distill.target.tensors import SCALE, WEIGHTS, quantised, read_tensors, refuse, weight_files


def write(drafter: Mtp, target: Target, folder: Path) -> dict[str, Any]:
    tensors = {key: x.cpu().contiguous().clone() for key, x in drafter.shipped_weights().items()}
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    return {"architectures": ["MtpModel"], "vocab_size": len(drafter.head)}


def read(name: str, config: dict[str, Any], target: Target) -> Mtp:
    return Mtp(target, target.name, target.revision) if name == IN_TARGET else Mtp(target, name)


def write_back(drafter: Mtp, target: Target, folder: Path) -> None:
    """Fills `folder` with a copy of the target's checkpoint in which only the MTP tensors differ."""
    name, revision = target.name, target.revision
    new, shards = drafter.shipped_weights(), weight_files(name, "", revision)
    if shards[0].suffix != ".safetensors":
        raise DistillError(f"An MTP layer can be written back only into safetensors, and '{name}' is pickled.")
    holders = weight_files(name, tensor_pattern(target), revision)
    old = read_tensors(name, tensor_pattern(target), revision)
    refuse(name, "it has no place for these tensors of the MTP layer", new.keys() - old.keys())
    for key in [key for key in new if key + SCALE in old]:
        new[key], new[key + SCALE] = quantised(new[key], old[key].dtype, target.config)
    if not Path(name).is_dir():  # loading fetched neither the licence nor a processor's files
        with loading(name):
            snapshot_download(
                name, revision=revision, ignore_patterns=["*/*", "*.safetensors", "*.bin", "*.pt*", "*.gguf"]
            )
    for path in shards[0].parent.iterdir():  # the shards, their index, the configs and the tokenizer
        if path.is_file() and path not in holders:
            shutil.copyfile(path, folder / path.name)
    for path in holders:
        tensors = load_file(path)
        tensors |= {
            key: new[key].to("cpu", x.dtype, copy=True).contiguous() for key, x in tensors.items() if key in new
        }
        with safe_open(path, "pt") as file:
            save_file(tensors, folder / path.name, file.metadata())
