"""A target without its layers: all that training from stored states, and exporting, need of it.

What only the whole model can tell is noted when it is loaded, with the places of the embedding and the head in its
files. For as long as those files are unchanged, the layers need not be read again.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import align_module_device
from safetensors import safe_open
from torch import Tensor
from transformers import GenerationConfig

from distill import hardware
from distill.files import Memo
from distill.settings import TargetSettings
from distill.target.head import Head, find_head
from distill.target.pretrained import find_file, load_config
from distill.target.quantization import expanded


@dataclass
class Ends:
    config: Any
    generation_config: Any
    embedding: Tensor  # [V, H]
    head: Head
    fingerprint: str
    size: int  # parameters
    scales_embedding: bool

    @classmethod
    @torch.no_grad()
    def of(cls, model: Any) -> "Ends":
        head, table = find_head(model), model.get_input_embeddings()  # the pass also unpacks compressed weights
        embedding = table.weight.detach()
        token = torch.tensor([len(embedding) // 2], device=embedding.device)
        scales = not torch.equal(table(token), embedding[token])
        return cls(
            model.config, model.generation_config, embedding, head, fingerprint(model), model.num_parameters(), scales
        )

    def note(self, settings: TargetSettings) -> None:
        """Does nothing if the files do not hold the two as they are, as when an adapter changed them."""
        memo, files = _memo(settings, self.embedding.dtype)
        if memo.get() or self.head.bias is not None:
            return
        places = [_find(files, table) for table in (self.embedding, self.head.weight)]
        if all(places):
            head = len(self.head), self.head.scale, self.head.softcap
            facts = self.fingerprint, self.size, self.scales_embedding
            memo.put(
                {"places": places, "head": head, "facts": facts, "generation": self.generation_config.to_diff_dict()}
            )

    @classmethod
    def recall(cls, settings: TargetSettings, dtype: torch.dtype) -> "Ends | None":
        if not (noted := _memo(settings, dtype)[0].get()):
            return None
        tables: dict[str, Tensor] = {}
        for path, key in noted["places"]:
            if key not in tables:  # a tied head is the embedding
                with safe_open(path, "pt") as file:
                    tables[key] = file.get_tensor(key).to(hardware.device(), dtype)
        (embedding, weight), (rows, *after) = (tables[key] for _, key in noted["places"]), noted["head"]
        generation = GenerationConfig.from_dict(noted["generation"])
        return cls(load_config(settings), generation, embedding, Head(weight[:rows], None, *after), *noted["facts"])


def _memo(settings: TargetSettings, dtype: torch.dtype) -> tuple[Memo, list[Path]]:
    configs = [find_file(settings.model, "config.json", settings.revision)]
    configs += [find_file(settings.adapter, "adapter_config.json")] if settings.adapter else []
    files = sorted(path for config in configs if config for path in config.parent.iterdir() if path.is_file())
    stamps = [(str(path), (stat := path.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path in files]
    memo = Memo("ends", stamps, settings.quantize, str(dtype), hardware.device().type, transformers.__version__)
    return memo, [path for path in files if path.suffix == ".safetensors"]


def _find(files: list[Path], table: Tensor) -> tuple[str, str] | None:
    """By value: checkpoints name their tensors in many ways."""
    for path in files:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                rows, *rest = file.get_slice(key).get_shape() or [0]
                fits = rows >= len(table) and rest == [table.shape[1]]
                if fits and torch.equal(file.get_tensor(key)[: len(table)].to(table), table):
                    return str(path), key
    return None


def fingerprint(model: Any) -> str:
    """Tells checkpoints apart by a sample of every tensor, wherever they lie and in either dtype."""
    hashed = hashlib.sha256()
    for name, _ in list(model.named_parameters()):
        with align_module_device(model.get_submodule(name.rpartition(".")[0])):  # it may be offloaded
            values = expanded(model.get_parameter(name))
            sample = values.flatten()[:: max(1, values.numel() // 1021)]
            hashed.update(sample.bfloat16().float().cpu().numpy().tobytes())
    return hashed.hexdigest()[:16]
