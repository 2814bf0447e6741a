"""DFlash as transformers' `generate` reads it."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import MuseGlimmerAssistantModel

from distill.errors import DistillError
from distill.formats import causal_dflash
from distill.formats.gguf import KEYS, Config, Tensors

NAMES = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}
SHARED = (*KEYS.values(), "hidden_act", "layer_types", "rope_parameters")  # keys that it has under our names


def write(folder: Path, config: Config, tensors: Tensors, depth: int) -> Config:
    save_file({NAMES.get(name, name): x for name, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    written = {key: config[key] for key in SHARED} | dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    written |= {key: config["dflash_config"][key] for key in ("target_layer_ids", "mask_token_id")}
    written["block_size"] = depth + 1  # it always drafts a whole block
    if not config.get("is_causal"):
        return written | {"architectures": ["MuseGlimmerAssistantModel"], "model_type": "muse_glimmer_assistant"}
    shutil.copyfile(causal_dflash.__file__, folder / "causal_dflash.py")
    classes = {"AutoConfig": "causal_dflash.CausalDFlashConfig", "AutoModel": "causal_dflash.CausalDFlashModel"}
    return written | {"architectures": ["CausalDFlashModel"], "model_type": "causal_dflash", "auto_map": classes}


def read(folder: Path, causal: bool) -> tuple[Config, Tensors]:
    """What transformers' own loader makes of the export, under the names of our checkpoints."""
    kind = causal_dflash.CausalDFlashModel if causal else MuseGlimmerAssistantModel
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if any(report.values()):
        raise DistillError(f"transformers does not load this export whole: {report}")
    found, ours = model.config.to_dict(), {theirs: name for name, theirs in NAMES.items()}
    nested = {key: found[key] for key in ("target_layer_ids", "mask_token_id")}
    config = {key: found[key] for key in (*SHARED, "block_size")} | {"dflash_config": nested}
    return config, {ours.get(name, name): x for name, x in model.state_dict().items()}
