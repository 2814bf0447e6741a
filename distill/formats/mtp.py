"""An MTP layer under the names that it has in its target's checkpoint: alone, or put back among the rest."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from distill.drafters.mtp import Mtp, tensor_pattern
from distill.errors import DistillError
from distill.formats.layout import IN_TARGET, Config, Layout, Pairing
from distill.target.loading import Target
from distill.target.pretrained import loading
from distill.target.tensors import SCALE, WEIGHTS, quantised, read_tensors, refuse, weight_files

MODEL_FILES = [  # beside the weights. A model's folder may also hold keys, data and the logs of its training.
    *("config.json", "generation_config.json", "hf_quant_config.json", "*processor_config.json", "*.index.json"),
    *("tokenizer.*", "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json", "chat_template.*"),
    *("vocab.*", "merges.txt", "*.model", "configuration_*.py", "modeling_*.py", "LICEN[CS]E*", "NOTICE*"),
]


def write(drafter: Mtp, target: Target, folder: Path) -> Config:
    tensors = {key: x.cpu().contiguous().clone() for key, x in drafter.shipped_weights().items()}
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    return {"architectures": ["MtpModel"], "vocab_size": len(drafter.head)}


def read(name: str, config: Config, target: Target) -> Mtp:
    return Mtp(target, target.name, target.revision) if name == IN_TARGET else Mtp(target, name)


def write_back(drafter: Mtp, target: Target, folder: Path) -> None:
    """Fills `folder` with a copy of the target's model files in which only the MTP tensors differ."""
    name, revision = target.name, target.revision
    new, shards = drafter.shipped_weights(), weight_files(name, "", revision)
    if shards[0].suffix != ".safetensors":
        raise DistillError(f"An MTP layer can be written back only into safetensors, and '{name}' is pickled.")
    holders = weight_files(name, tensor_pattern(target), revision)
    old = read_tensors(name, tensor_pattern(target), revision)
    refuse(name, "it has no place for these tensors of the MTP layer", new.keys() - old.keys())
    for key in [key for key in new if key + SCALE in old]:
        new[key], new[key + SCALE] = quantised(new[key], old[key].dtype, target.config)
    wanted = MODEL_FILES + ["*.py"] * target.settings.trust_remote_code
    if not Path(name).is_dir():  # loading fetched neither the licence nor a processor's files
        with loading(name):
            snapshot_download(name, revision=revision, allow_patterns=wanted)
    beside = [path for pattern in wanted for path in shards[0].parent.glob(pattern) if path.is_file()]
    for path in {*shards, *beside} - set(holders):
        shutil.copyfile(path, folder / path.name)
    for path in holders:
        tensors = load_file(path)
        tensors |= {
            key: new[key].to("cpu", x.dtype, copy=True).contiguous() for key, x in tensors.items() if key in new
        }
        with safe_open(path, "pt") as file:
            save_file(tensors, folder / path.name, file.metadata())


def misread(pairing: Pairing, engine: str) -> Iterator[str]:
    if engine == "transformers" and not getattr(pairing.target.config, "num_mtp_layers", None):
        kind = pairing.target_kind
        yield f"transformers does not draft with the MTP layer of a {kind} target. Use `drafter.family=dflash`"


MTP = Layout(write, read, {"vllm": "mtp", "sglang": "NEXTN", "transformers": "use_mtp"}, misread, write_back=write_back)
