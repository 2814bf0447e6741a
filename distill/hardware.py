"""What this machine computes on, and in which dtype."""

import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

ROOT = Path("/")
LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller: control groups v2 and v1


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def compute_dtype(name: str, on: torch.device) -> torch.dtype:
    """`auto` is bfloat16 only where it is native: emulated, it is about ten times slower than float32."""
    if name != "auto":
        return getattr(torch, name)
    if on.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def memory(on: torch.device) -> int:
    """Total bytes, not free ones: sizes derived from it must be the same when a run resumes."""
    if on.type == "cuda":
        return torch.cuda.get_device_properties(on).total_memory
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_limits()])


def _limits() -> Iterator[int]:
    """Of a container or a batch job: those of this process's control group, and of the groups above it."""
    listing = ROOT / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, group = line.split(":", 2)
        if file := LIMIT_FILES.get(controller):
            for level in (own := Path(group.lstrip("/")), *own.parents):
                with suppress(OSError, ValueError):  # no such level in a container's view, or "max"
                    yield int((ROOT / "sys/fs/cgroup" / controller / level / file).read_text())


def peak_memory(on: torch.device) -> int:
    """The most bytes that this process has held so far."""
    if on.type == "cuda":
        return torch.cuda.max_memory_allocated(on)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def describe(on: torch.device) -> str:
    if on.type == "cuda":
        return torch.cuda.get_device_name(on)
    threads = torch.get_num_threads()
    return (
        f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), {threads} thread{'s' * (threads > 1)}"
    )
