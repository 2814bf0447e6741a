"""The processes of a run. Without a launcher there is one."""

from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def gather(value: T) -> list[T]:
    """Every process's value, in the order of their ranks. All of them must call it, so it is a barrier too."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value)
    return values
