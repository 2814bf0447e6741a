"""Distil, measure and export drafters for speculative decoding."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from distill.errors import DistillError

if TYPE_CHECKING:
    from distill.api import Completion, Speculator, load
    from distill.pipeline import run

_HOMES = {"load": "api", "Speculator": "api", "Completion": "api", "run": "pipeline"}
__all__ = ["Completion", "DistillError", "Speculator", "load", "run"]


def __getattr__(name: str) -> Any:
    """Imports torch only when something needs it."""
    if name not in _HOMES:
        raise AttributeError(f"module 'distill' has no attribute '{name}'")
    return getattr(import_module(f"distill.{_HOMES[name]}"), name)
