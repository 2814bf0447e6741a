"""Saving and opening drafters of any family."""

from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import cached_file

from distill.drafters.base import Drafter
from distill.errors import DistillError
from distill.files import atomic, check_format, read_json, write_json, write_text
from distill.formats.card import model_card
from distill.formats.tapped import WEIGHTS
from distill.sampling import Sampler
from distill.settings import DecodingSettings
from distill.target.loading import Target, loading

FORMAT = 1
LAYOUTS = {"eagle3": "eagle3", "dflash": "block", "dspark": "block", "standalone": "standalone"}


def save_drafter(drafter: Drafter, target: Target, sampler: Sampler, decoding: DecodingSettings, folder: Path) -> None:
    notes = {
        "format": FORMAT,
        "family": drafter.family,
        "target": target.remembered(),
        "target_traits": target.traits(),
        "taps": drafter.taps,
        "sampling": asdict(sampler),
        "decoding": decoding.model_dump(),
    }
    with atomic(folder) as scratch:
        scratch.mkdir()
        config = _layout(drafter.family).write(drafter, target, scratch)
        write_json(scratch / "config.json", config | {"dtype": "float32", "distill": notes})
        write_text(scratch / "README.md", model_card(notes))


class Stored:
    """A drafter in a folder or on the hub: one of ours, or any causal language model."""

    def __init__(self, name: str) -> None:
        self.name = name
        with loading(name) as source:
            path = Path(cached_file(source, "config.json") or Path(source, "config.json"))
            if not path.exists():
                raise DistillError(f"'{name}' holds no config.json. A run keeps its drafter in the folder 'drafter'.")
        self.config = read_json(path)
        self.notes: dict[str, Any] = self.config.get("distill", {})
        if self.notes:
            check_format(self.notes.get("format"), FORMAT, path)
        elif "draft_vocab_size" in self.config or not self._is_language_model():
            raise DistillError(
                f"'{name}' is neither a drafter that draft-distill trained nor a causal language model "
                f"(its architectures are {self.config.get('architectures')})."
            )
        self.family: str = self.notes.get("family", "standalone")
        self.reduced = self.config.get("draft_vocab_size") not in (None, self.config.get("vocab_size"))

    def folder(self) -> Path:
        """Where its config and weights lie."""
        with loading(self.name) as source:
            if not (path := cached_file(source, WEIGHTS)):
                raise DistillError(f"'{self.name}' holds no {WEIGHTS}.")
        return Path(path).parent

    def load(self, target: Target) -> Drafter:
        try:
            return _layout(self.family).read(
                self.name if self.family == "standalone" else self.folder(), self.config, target
            )
        except KeyError as error:
            raise DistillError(f"The config.json of '{self.name}' lacks or misstates {error}.") from None

    def _is_language_model(self) -> bool:
        names = self.config.get("architectures") or []
        causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        return any(name in causal or name.endswith("ForConditionalGeneration") for name in names)


def _layout(family: str) -> Any:
    return import_module(f"distill.formats.{LAYOUTS[family]}")
