"""Drafter families behind one contract. Importing this module does not import torch."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distill.drafters.base import Drafter

DEFAULT_FAMILY = "eagle3"
FAMILIES = {
    "eagle3": "distill.drafters.eagle3:Eagle3",
    "dflash": "distill.drafters.block:DFlash",
    "dspark": "distill.drafters.block:DSpark",
    "mtp": "distill.drafters.mtp:Mtp",
    "standalone": "distill.drafters.standalone:Standalone",
}


def family_class(name: str) -> "type[Drafter]":
    return resolve_name(FAMILIES[name])
