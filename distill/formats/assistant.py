"""DFlash as transformers' `generate` reads it."""

import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import MuseGlimmerAssistantModel

from distill.errors import DistillError
from distill.files import write_json
from distill.formats import causal_dflash
from distill.formats.gguf import KEYS
from distill.formats.layout import Config, Tensors

NAMES = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}
SHARED = (*KEYS.values(), "hidden_act", "layer_types", "rope_parameters")  # keys that it has under our names


def write(folder: Path, config: Config, tensors: Tensors, depth: int) -> None:
    save_file({NAMES.get(name, name): x for name, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    written = {key: config[key] for key in SHARED} | dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    written |= {key: config["dflash_config"][key] for key in ("target_layer_ids", "mask_token_id")}
    written |= {"block_size": depth + 1, "dtype": "bfloat16"}  # it always drafts a whole block
    written |= {"architectures": [_kind(config).__name__], "model_type": _kind(config).config_class.model_type}
    if config["is_causal"]:
        shutil.copyfile(causal_dflash.__file__, folder / "causal_dflash.py")
        written["auto_map"] = {f"Auto{part}": f"causal_dflash.CausalDFlash{part}" for part in ("Config", "Model")}
    write_json(folder / "config.json", written)


def read(folder: Path, config: Config) -> tuple[Config, Tensors]:
    """What transformers' own loader makes of the export, with a config in our keys."""
    model, report = _kind(config).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if any(report.values()):
        raise DistillError(f"transformers does not load this export whole: {report}")
    found = model.config.to_dict()
    nested = {key: found[key] for key in ("target_layer_ids", "mask_token_id")}
    config = config | {key: found[key] for key in (*SHARED, "block_size")} | {"dflash_config": nested}
    return config, model.state_dict()


def _kind(config: Config) -> Any:
    return causal_dflash.CausalDFlashModel if config["is_causal"] else MuseGlimmerAssistantModel
