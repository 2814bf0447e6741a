"""Bundled files, and writes that a crash cannot leave half done."""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from distill.errors import DistillError


def bundled(folder: str) -> Path:
    """`recipes` or `data`: where the wheel put them, or else in the checkout."""
    root = Path(__file__).parent.parent
    return (root / "draft_distill.bundled" if (root / "draft_distill.bundled").is_dir() else root) / folder


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a scratch name for a file or a new folder, which takes the place of `path` once it is written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.partial")
    _remove(scratch)
    try:
        yield scratch
        sync(scratch)
        scratch.replace(path)
    except SafetensorError as error:  # a full disk, say
        raise OSError(f"Cannot write {path}: {error}") from None
    finally:
        _remove(scratch)


def sync(path: Path) -> None:
    """Before a file or folder is renamed, or a power cut could leave its name on files without content."""
    for each in filter(Path.is_file, (path, *path.rglob("*"))):
        with each.open("rb") as file:
            os.fsync(file.fileno())


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise DistillError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise DistillError(f"{path} should hold a JSON object.")
    return value


def check_format(found: object, known: int, path: Path) -> None:
    if found != known:
        raise DistillError(f"{path} has format version {found}; this release of draft-distill reads version {known}.")


def digest(*values: Any) -> int:
    """A stable 63-bit hash of JSON values, for identities and derived seeds."""
    return int.from_bytes(hashlib.sha256(json.dumps(values, sort_keys=True).encode()).digest()[:8]) >> 1


def differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    """The keys on which two identities differ, in words; empty if they are the same."""
    return "; ".join(f"{key} was {old[key]!r}, now {new.get(key)!r}" for key in old if old[key] != new.get(key))


class Memo:
    """A measurement that one installation keeps between runs, in the Hugging Face cache. Losing it costs only time."""

    def __init__(self, kind: str, *key: Any, shared: bool = False) -> None:
        """A `shared` one holds for every installation and release."""
        from huggingface_hub.constants import HF_ASSETS_CACHE

        name = digest(*key) if shared else digest(sys.prefix, version("draft-distill"), *key)
        self.path = Path(HF_ASSETS_CACHE, "draft-distill", f"{kind}-{name:x}.json")

    def get(self) -> dict[str, Any] | None:
        with suppress(OSError, DistillError):
            return read_json(self.path)
        return None

    def put(self, value: dict[str, Any]) -> None:
        with suppress(OSError):
            write_json(self.path, value)
