"""Passes whose shapes do not depend on any tensor's value, as a CUDA graph needs them.

A CPU gains by looking at a value and doing less; a GPU gains by never waiting for one. `peek` serves both.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

_slots: ContextVar[int] = ContextVar("slots", default=0)


@contextmanager
def static(slots: int) -> Iterator[None]:
    """Inside, every cache spans `slots` tokens a row, and no value is read. 0 changes nothing."""
    token = _slots.set(slots)
    try:
        yield
    finally:
        _slots.reset(token)


def static_slots() -> int:
    return _slots.get()


def peek(values: Tensor, at_most: int) -> int:
    """The largest of the values, or in a static pass the largest that it could be."""
    return at_most if static_slots() else int(values.max())
