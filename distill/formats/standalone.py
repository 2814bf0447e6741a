"""A standalone drafter is an ordinary transformers checkpoint, with the target's tokenizer."""

from collections.abc import Iterator
from pathlib import Path

import torch

from distill.drafters.standalone import Standalone
from distill.errors import DistillError
from distill.files import read_json
from distill.formats import gguf
from distill.formats.layout import Config, Layout, Pairing
from distill.target.loading import Target
from distill.target.pretrained import load_model, load_tokenizer

SPARE_TOKENS = 128  # special tokens that only one of the two tokenizers may have


def write(drafter: Standalone, target: Target, folder: Path) -> Config:
    drafter.model.save_pretrained(folder, max_shard_size="1000GB")
    target.tokenizer.save_pretrained(folder)
    return read_json(folder / "config.json")


def read(name: str, config: Config, target: Target) -> Standalone:
    theirs, ours = load_tokenizer(name).get_vocab(), target.tokenizer.get_vocab()
    shared = min(len(theirs), len(ours))
    if abs(len(theirs) - len(ours)) > SPARE_TOKENS or sum(theirs.get(t) == i for t, i in ours.items()) < shared:
        raise DistillError(f"'{name}' cannot draft for '{target.name}': their tokenizers give tokens different ids.")
    return Standalone(load_model(name, torch.float32), target)


def misread(pairing: Pairing, engine: str) -> Iterator[str]:
    config = pairing.config or pairing.target.config.to_dict() | {"quantization_config": None}  # a new one is pruned
    if engine == "llama.cpp" and (obstacle := gguf.obstacle(config, pairing.target.tokenizer)):
        yield (
            f"We cannot write this drafter as GGUF: {obstacle}. Leave llama.cpp out of `export.to` and give the "
            "drafter's folder to llama.cpp's convert_hf_to_gguf.py"
        )


METHODS = {
    "vllm": "draft_model",
    "sglang": "STANDALONE",
    "llama.cpp": "draft-simple",
    "transformers": "assistant_model",
}
STANDALONE = Layout(write, read, METHODS, misread)
