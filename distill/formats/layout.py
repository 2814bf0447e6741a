"""What a family's module in this package says about it: how it is stored, and what engines make of it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from torch import Tensor

from distill.drafters.base import Drafter
from distill.target.loading import Target

Config = dict[str, Any]
Tensors = dict[str, Tensor]
IN_TARGET = "mtp"  # as a drafter's name: the target's own layer
LAYOUTS = {
    "eagle3": "distill.formats.eagle3:EAGLE3",
    "dflash": "distill.formats.block:DFLASH",
    "dspark": "distill.formats.block:DSPARK",
    "mtp": "distill.formats.mtp:MTP",
    "standalone": "distill.formats.standalone:STANDALONE",
}


@dataclass(frozen=True)
class Pairing:
    """A drafter with its target. `config` and `tensors` are its checkpoint's; a new drafter has neither yet."""

    family: str
    taps: Sequence[int]
    config: Config
    target: Target
    tensors: Collection[str] = ()

    @property
    def target_kind(self) -> str:
        return self.target.config.model_type.removesuffix("_text")


@dataclass(frozen=True)
class Layout:
    write: Callable[[Any, Target, Path], Config]  # puts a drafter's weights into a folder, and returns its config
    read: Callable[[str, Config, Target], Drafter]  # from a folder or hub name, with the config found there
    methods: dict[str, str]  # the engines that run it, and what each calls it
    misread: Callable[[Pairing, str], Iterable[str]] = lambda pairing, engine: ()  # reasons, each with its remedy
    whole_vocabulary: Collection[str] = ()  # the engines that know no `d2t` for it
    gguf: str | None = None  # its architecture in llama.cpp, unless it is an ordinary model
    write_back: Callable[[Any, Target, Path], None] | None = None  # if engines look for it inside the target


def layout(family: str) -> Layout:
    return resolve_name(LAYOUTS[family])


def is_reduced(config: Config) -> bool:
    return config.get("draft_vocab_size") not in (None, config.get("vocab_size"))
