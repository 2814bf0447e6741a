"""What every side of a benchmark runs in its own process and environment. Imports nothing but torch."""

import ctypes
import json
import re
import resource
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import torch


def serve(*tasks: Callable[[Namespace], object]) -> None:
    """Runs the task that the command line names on a job in JSON, and writes what it returns to `job.result`."""
    job = Namespace(**json.loads(sys.argv[2]))
    if limit := getattr(job, "most_bytes", None):  # so that it fails alone, and does not take the machine with it
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    result = {task.__name__: task for task in tasks}[sys.argv[1]](job)
    Path(job.result).write_text(json.dumps(result))


def clock(device: str) -> float:
    """CPU time, which a neighbouring process hardly moves; on a GPU, the time at which its queue is empty."""
    if device == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def watch_memory(device: str) -> Callable[[], int]:
    """Gives a function that says by how many bytes the process has since grown, at its peak."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        return lambda: torch.cuda.max_memory_allocated() - held

    def peak() -> int:
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from the present size
    held = peak()
    return lambda: peak() - held


def measure(step: Callable, batches: list, model: torch.nn.Module, job: Namespace) -> dict:
    """The seconds of each step after `job.warm_up`, and the peak memory of all steps above the model and the data."""
    grown, seconds, losses = watch_memory(job.device), [], []
    for batch in batches:
        began = clock(job.device)
        losses.append(step(batch))
        seconds.append(clock(job.device) - began)
    trained = sum(x.numel() for x in model.parameters() if x.requires_grad)
    return {"seconds": seconds[job.warm_up :], "peak_bytes": grown(), "losses": losses, "trained_weights": trained}
