"""Reusing memory from step to step, and giving it back between stages."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # of glibc's mallopt


@contextmanager
def kept_pages() -> Iterator[None]:
    """glibc hands large blocks back to the system when they are freed, and each step then pays for zeroed pages."""
    option = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)
    option(M_MMAP_MAX, 0)
    option(M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        option(M_MMAP_MAX, 65_536)
        option(M_TRIM_THRESHOLD, 64 << 20)


def give_back_memory() -> None:
    """glibc keeps what the last stage freed, in pieces that the next cannot use."""
    gc.collect()
    torch.cuda.empty_cache()
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)
