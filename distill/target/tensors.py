"""The tensors of a checkpoint in a folder or on the hub: safetensors or pickled, in one file or in shards."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn.functional import pad

from distill.errors import DistillError
from distill.files import digest, read_json
from distill.target.pretrained import find_file

WEIGHTS = "model.safetensors"
FORMS = WEIGHTS, f"{WEIGHTS}.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"
SCALE = "_scale_inv"  # after the name of an FP8 weight: what each of its blocks is multiplied by


def weight_files(name: str, pattern: str = "", revision: str | None = None) -> list[Path]:
    """The files that may hold tensors whose names contain `pattern`. No other shard is fetched."""
    path = next(filter(None, (find_file(name, form, revision) for form in FORMS)), None)
    if path is None:
        raise DistillError(f"'{name}' holds no {WEIGHTS}, nor shards of it, nor a pytorch_model.bin.")
    if path.suffix != ".json":
        return [path]
    index, found = read_json(path).get("weight_map"), []
    if not isinstance(index, dict):
        raise DistillError(f"{path} has no `weight_map`.")
    for shard in sorted({str(shard) for key, shard in index.items() if re.search(pattern, key)}):
        if Path(shard).name != shard or not (file := find_file(name, shard, revision)):
            raise DistillError(f"{path} names the shard '{shard}', which does not lie beside it.")
        found.append(file)
    return found


def read_tensors(name: str, pattern: str = "", revision: str | None = None) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in weight_files(name, pattern, revision):
        if path.suffix == ".safetensors":
            with _reading(path), safe_open(path, "pt") as file:
                tensors |= {key: file.get_tensor(key) for key in file.keys() if re.search(pattern, key)}  # noqa: SIM118
            continue
        held = unpickle(path)
        if not isinstance(held, dict) or not all(isinstance(x, Tensor) for x in held.values()):
            raise DistillError(f"{path} should hold tensors by their names, and nothing else.")
        tensors |= {str(key): x for key, x in held.items() if re.search(pattern, str(key))}
    return tensors


def stored_mark(name: str, revision: str | None = None) -> str:
    """The same for all copies of a checkpoint, however sharded. It reads only the start of each tensor."""
    starts = (x.flatten()[:1024].bfloat16().tolist() for x in read_tensors(name, revision=revision).values())
    return f"{digest(sorted(set(map(digest, starts)))):x}"


def refuse(name: str, problem: str, keys: Iterable[str]) -> None:
    """Refuses the checkpoint if any tensors have this problem."""
    if listed := sorted(keys):
        more = f" and {len(listed) - 3} more" if len(listed) > 3 else ""
        raise DistillError(f"Cannot use '{name}': {problem}: {', '.join(listed[:3])}{more}.")


def dequantised(tensors: dict[str, Tensor], config: Any) -> dict[str, Tensor]:
    """Undoes the blockwise FP8 that DeepSeek-V3 and its like are published in."""
    return {
        key: x.float() * _spread(tensors[key + SCALE], x, config) if key + SCALE in tensors else x
        for key, x in tensors.items()
        if not key.endswith(SCALE)
    }


def quantised(x: Tensor, dtype: torch.dtype, config: Any) -> tuple[Tensor, Tensor]:
    """The way back: a matrix in FP8, and the scales of its blocks."""
    rows, columns = _block(config)
    blocks = pad(x.abs(), (0, -x.shape[1] % columns, 0, -len(x) % rows)).unflatten(1, (-1, columns))
    scale = blocks.unflatten(0, (-1, rows)).amax((1, 3)).clamp(min=1e-12) / torch.finfo(dtype).max
    if _quantization(config).get("scale_fmt") == "ue8m0":  # its kernels take powers of two
        scale = scale.log2().ceil().exp2()
    return (x / _spread(scale, x, config)).to(dtype), scale


def _spread(scale: Tensor, x: Tensor, config: Any) -> Tensor:
    rows, columns = _block(config)
    if x.ndim != 2 or scale.shape != (-(-len(x) // rows), -(-x.shape[1] // columns)):
        raise DistillError(f"Scales {tuple(scale.shape)} do not fit {tuple(x.shape)} in blocks of {rows} by {columns}.")
    return scale.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(x), : x.shape[1]]


def _block(config: Any) -> tuple[int, int]:
    return _quantization(config).get("weight_block_size") or (128, 128)


def _quantization(config: Any) -> dict[str, Any]:
    return dict(getattr(config, "quantization_config", None) or {})


def unpickle(path: Path) -> Any:
    with _reading(path):
        return torch.load(path, map_location="cpu", weights_only=True)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnpicklingError:  # torch's message advises running the file's code
        raise DistillError(f"Cannot read {path}: it is damaged, or holds code as well as tensors.") from None
    except (SafetensorError, OSError, RuntimeError, EOFError, ValueError, LookupError) as error:
        raise DistillError(f"Cannot read {path}: {' '.join(str(error).split())[:200] or 'it is cut short.'}") from None
