"""A standalone drafter is an ordinary transformers checkpoint, with the target's tokenizer."""

from pathlib import Path
from typing import Any

import torch

from distill.drafters.standalone import Standalone
from distill.errors import DistillError
from distill.files import read_json
from distill.target.loading import Target
from distill.target.pretrained import load_model, load_tokenizer

SPARE_TOKENS = 128  # special tokens that only one of the two tokenizers may have


def write(drafter: Standalone, target: Target, folder: Path) -> dict[str, Any]:
    drafter.model.save_pretrained(folder, max_shard_size="1000GB")
    target.tokenizer.save_pretrained(folder)
    return read_json(folder / "config.json")


def read(name: str, config: dict[str, Any], target: Target) -> Standalone:
    theirs, ours = load_tokenizer(name).get_vocab(), target.tokenizer.get_vocab()
    shared = min(len(theirs), len(ours))
    if abs(len(theirs) - len(ours)) > SPARE_TOKENS or sum(theirs.get(t) == i for t, i in ours.items()) < shared:
        raise DistillError(f"'{name}' cannot draft for '{target.name}': their tokenizers give tokens different ids.")
    return Standalone(load_model(name, torch.float32), target)
