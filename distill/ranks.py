"""The processes of a run. Without a launcher there is one."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from distill.errors import DistillError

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


def first(work: Callable[[], T]) -> T:
    """Has the first process do `work` while the others wait. All of them get its result, or its complaint."""
    result: Any = None
    error: Exception | None = None
    gather(None)
    if rank() == 0:
        try:
            result = work()
        except (DistillError, OSError) as raised:
            error = raised
    result, error = gather((result, error))[0]
    if error:
        raise error
    return result
