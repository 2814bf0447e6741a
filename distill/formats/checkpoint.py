"""Saving and opening drafters of any family."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from pydantic import ValidationError
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from distill.drafters.base import Drafter
from distill.errors import DistillError
from distill.files import atomic, check_format, read_json, write_json, write_text
from distill.formats.card import model_card
from distill.formats.published import ON_TAPS, Config, family_of, flattened, named_target
from distill.sampling import Sampler
from distill.settings import DecodingSettings
from distill.target.loading import Target
from distill.target.pretrained import find_file

FORMAT = 1
LAYOUTS = {"eagle3": "eagle3", "dflash": "block", "dspark": "block", "mtp": "mtp", "standalone": "standalone"}
IN_TARGET = "mtp"  # as a drafter's name: the target's own layer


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
        config = layout(drafter.family).write(drafter, target, scratch)
        write_json(scratch / "config.json", config | {"dtype": "float32", "distill": notes})
        write_text(scratch / "README.md", model_card(notes))


class Stored:
    """A drafter in a folder or on the hub: one of ours, a published one, or any causal language model. Or `mtp`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.config: Config = {}
        self._flat: Config = {}  # the config in our keys
        self.notes: dict[str, Any] = {}  # empty unless we trained it
        self.target: dict[str, Any] | None = None  # the settings of the target that it names
        self.family, self.reduced = "mtp", False
        if name != IN_TARGET:
            with self._understanding():
                self._open()

    def load(self, target: Target) -> Drafter:
        with self._understanding() if self.family in ON_TAPS else nullcontext():
            return layout(self.family).read(self.name, self._flat, target)

    def _open(self) -> None:
        if not (path := find_file(self.name, "config.json")):
            raise DistillError(
                f"'{self.name}' is no folder or hub name with a config.json. A run keeps its drafter in 'drafter'."
            )
        config = self._flat = self.config = read_json(path)
        if notes := config.get("distill"):
            check_format(notes.get("format"), FORMAT, path)
            if notes.get("engine") == "llama.cpp":
                raise DistillError(f"'{self.name}' is an export for llama.cpp. Name the drafter that it was made from.")
            for key in ("target", "target_traits", "sampling", "decoding"):
                if not isinstance(notes.get(key), dict):
                    raise KeyError(f"distill.{key}")
            # Whoever wrote this file must not decide that the target's own code may run.
            self.target = {key: value for key, value in notes["target"].items() if key != "trust_remote_code"}
            self.notes, family = notes | {"target": self.target}, notes["family"]
        elif family := family_of(config):
            self.target = {"model": name} if (name := named_target(config)) else None
        elif _is_language_model(config):
            family = "standalone"
        if family not in LAYOUTS:
            kind = config.get("speculators_model_type") or family or config.get("architectures")
            raise DistillError(
                f"'{self.name}' is neither a causal language model nor an EAGLE-3, DFlash or DSpark drafter in a "
                f"layout that draft-distill reads: its architecture is {kind}."
            )
        if family in ON_TAPS:
            self._flat = flattened(config, family)
            family = self._flat["family"]
        elif re.search(r'"\w*_implementation\w*": ("|{[^}]*)[^"]*/', json.dumps(config)):
            raise DistillError(f"{path} asks for a kernel from the hub. A drafter may not bring code: remove that key.")
        self.family = family
        self.reduced = self._flat.get("draft_vocab_size") not in (None, self._flat.get("vocab_size"))

    @contextmanager
    def _understanding(self) -> Iterator[None]:
        """A config may hold anything under any key."""
        problem = f"The config.json of '{self.name}' lacks or misstates"
        try:
            yield
        except ValidationError as error:
            first = error.errors()[0]
            raise DistillError(f"{problem} `{(*first['loc'], 'its taps')[0]}`: {first['msg']}.") from None
        except KeyError as error:
            raise DistillError(f"{problem} {error}.") from None
        except (ValueError, TypeError, AttributeError, ZeroDivisionError, StrictDataclassError) as error:
            raise DistillError(f"{problem} something: {' '.join(str(error).split())[:300]}.") from None


def _is_language_model(config: Config) -> bool:
    if {"draft_vocab_size", "speculators_model_type", "eagle_config", "dflash_config"} & config.keys():
        return False
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    return any(
        name in causal or name.endswith("ForConditionalGeneration") for name in config.get("architectures") or []
    )


def layout(family: str) -> Any:
    """The module with the family's `write` and `read`."""
    return import_module(f"distill.formats.{LAYOUTS[family]}")
