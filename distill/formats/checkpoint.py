"""Saving and opening drafters of any family."""

import json
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from pydantic import ValidationError
from safetensors import safe_open
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from distill.console import say
from distill.drafters.base import Drafter
from distill.errors import DistillError
from distill.files import Memo, check_format, read_json, write_json
from distill.formats.card import model_card, public
from distill.formats.folder import install, scratch_for
from distill.formats.layout import IN_TARGET, LAYOUTS, Config, Pairing, is_reduced, layout
from distill.formats.published import ON_TAPS, family_of, flattened, named_target
from distill.sampling import Sampler
from distill.settings import DecodingSettings, SamplingSettings, TargetSettings
from distill.target.loading import Target
from distill.target.pretrained import find_file, resolved
from distill.target.tensors import WEIGHTS, stored_mark

FORMAT = 1


def save_drafter(drafter: Drafter, target: Target, sampler: Sampler, decoding: DecodingSettings, folder: Path) -> None:
    """The folder can be published. What it withholds about the target goes into a file beside it."""
    whole = notes_on(drafter, target, sampler, decoding)
    notes, key = publishable(whole), uuid.uuid4().hex
    if notes != whole:
        notes["withheld"] = {"key": key, "system": "system" in whole["target"]}
    with scratch_for(folder) as scratch:
        write_drafter(drafter, target, notes, scratch / "staged")
        install(scratch / "staged", folder, notes, model_card(notes))
    if notes != whole:
        write_json(_private_file(folder), {key: whole["target"]})


def write_drafter(drafter: Drafter, target: Target, notes: Config, folder: Path) -> Pairing:
    """Into a new folder. Whatever layout the drafter came in, it has our names there."""
    folder.mkdir()
    config = layout(drafter.family).write(drafter, target, folder) | {"dtype": "float32", "distill": notes}
    write_json(folder / "config.json", config)
    with safe_open(folder / WEIGHTS, "pt") as file:
        return Pairing(drafter.family, drafter.taps, config, target, file.keys())


def notes_on(drafter: Drafter, target: Target, sampler: Sampler, decoding: DecodingSettings) -> Config:
    return {
        "format": FORMAT,
        "family": drafter.family,
        "target": target.remembered(),
        "target_traits": target.traits(),
        "taps": drafter.taps,
        "sampling": asdict(sampler),
        "decoding": decoding.model_dump(),
    }


def publishable(notes: Config) -> Config:
    """Without the system prompt and local paths. The paths are kept apart, so that it finds its target here."""
    shown = notes | {"target": public(notes["target"])}
    if folders := {key: notes["target"][key] for key, name in shown["target"].items() if name != notes["target"][key]}:
        _folders(shown).put(folders)
    return shown


def _folders(notes: Config) -> Memo:
    return Memo("folders", notes["target"], notes["target_traits"], shared=True)


def _private_file(folder: Path) -> Path:
    return Path(f"{folder.resolve()}-private.json")


def _whole_target(notes: Config, folder: Path) -> Config:
    """With as much of what was withheld as can be found."""
    file, key = _private_file(folder), notes.get("withheld", {}).get("key")
    private = read_json(file).get(key) if key and file.is_file() else None
    return notes["target"] | (private or _folders(notes).get() or {})


def target_settings(drafter: str, stored: "Stored | None", given: Config) -> Config:
    """What the user has `given` about the target, over what the drafter remembers."""
    known = (stored.target if stored else None) or {}
    if stored and stored.notes.get("withheld", {}).get("system") and "system" not in known | given:
        say("The drafter was trained under a system prompt, which stayed in its run's drafter-private.json.")
    if not given.get("model"):
        if not known:
            raise DistillError(f"Name the target (--target): the drafter '{drafter}' does not remember one.")
        if given.get("trust_remote_code"):
            raise DistillError(
                f"To run a target's own code, name it with --target. This drafter names {known['model']}."
            )
        return _over(known, given)
    kept = ["system", "template_args"]  # another checkpoint is shown the same prompts
    named = resolved(TargetSettings.model_construct(**given))
    if stored and "adapter" in known and "adapter" not in given and not named.adapter:
        if stored_mark(named.model, named.revision) == stored.notes["target_traits"].get("base"):
            kept.append("adapter")
        else:  # it may have been merged in
            say(f"{named.model} is not the base of the adapter {known['adapter']}, so it is taken without it.")
    if "quantize" in known and "quantize" not in given:
        say(f"The drafter was trained for its target in {known['quantize']}; {named.model} is taken as it is stored.")
    return _over({key: known[key] for key in kept if key in known}, given)


def _over(known: Config, given: Config) -> Config:
    for key, option in (("model", "--target"), ("adapter", "--adapter")):
        if key not in given and (name := known.get(key, "")).startswith(("/", ".")) and not Path(name).is_dir():
            raise DistillError(f"There is no model folder '{name}'. If it has moved, name it with {option}.")
    return known | given


class Stored:
    """A drafter in a folder or on the hub: one of ours, a published one, or any causal language model. Or `mtp`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.config: Config = {}  # in our keys
        self.notes: dict[str, Any] = {}  # empty unless we trained it
        self.target: dict[str, Any] | None = None  # the settings of the target that it names
        self.family, self.reduced = "mtp", False
        if name != IN_TARGET:
            with self._understanding():
                self._open()

    def load(self, target: Target) -> Drafter:
        with self._understanding() if self.family in ON_TAPS else nullcontext():
            return layout(self.family).read(self.name, self.config, target)

    def _open(self) -> None:
        if not (path := find_file(self.name, "config.json")):
            raise DistillError(
                f"'{self.name}' is no folder or hub name with a config.json. A run keeps its drafter in 'drafter'."
            )
        config = self.config = read_json(path)
        if notes := config.get("distill"):
            check_format(notes.get("format"), FORMAT, path)
            family, engine = notes["family"], notes.get("engine")
            if engine == "llama.cpp" or (engine == "transformers" and family in ON_TAPS):
                raise DistillError(f"'{self.name}' is an export for {engine}. Name the drafter that it was made from.")
            for key in ("target", "target_traits", "sampling", "decoding"):
                if not isinstance(notes.get(key), dict):
                    raise KeyError(f"distill.{key}")
            self.target = _whole_target(notes, path.parent)
            self.target.pop("trust_remote_code", None)  # whoever wrote this file must not decide that code may run
            self.notes = notes | {"target": self.target}
            TargetSettings.model_validate(self.target)
            SamplingSettings.model_validate(notes["sampling"])
            DecodingSettings.model_validate(notes["decoding"])
        elif family := family_of(config):
            self.target = {"model": str(name)} if (name := named_target(config)) else None
        elif _is_language_model(config):
            family = "standalone"
        if family not in LAYOUTS:
            kind = config.get("speculators_model_type") or family or config.get("architectures")
            raise DistillError(
                f"'{self.name}' is neither a causal language model nor an EAGLE-3, DFlash or DSpark drafter in a "
                f"layout that draft-distill reads: its architecture is {kind}."
            )
        if family in ON_TAPS:
            self.config = flattened(config, family)
            family = self.config["family"]
        elif re.search(r'"\w*_implementation\w*": ("|{[^}]*)[^"]*/', json.dumps(config)):
            raise DistillError(f"{path} asks for a kernel from the hub. A drafter may not bring code: remove that key.")
        self.family, self.reduced = family, is_reduced(self.config)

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
