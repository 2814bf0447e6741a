"""What the launcher asks for, and joining the processes that it started."""

import atexit
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from importlib import import_module

import torch
import torch.distributed as dist

from distill import ranks
from distill.console import console
from distill.errors import DistillError, needs
from distill.files import digest

PATIENCE = timedelta(hours=6)  # the others wait while one process times the drafter, or waits for a shared corpus
STRATEGIES = {"ddp": "DDP", "fsdp2": "FSDP2", "zero1": "ZeRO-1", "zero2": "ZeRO-2", "zero3": "ZeRO-3"}
NOT_OFFERED = {
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "a `parallelism_config`",
    "ACCELERATE_DEEPSPEED_CONFIG_FILE": "a DeepSpeed config file",
    "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "an offloaded optimiser",
    "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": "offloaded parameters",
    "FSDP_OFFLOAD_PARAMS": "offloaded parameters",
}


def strategy() -> str:
    """The key in `STRATEGIES` that `accelerate launch` asks for. Refuses what this run would not really get."""
    env, configs = os.environ, "Start from a config in $(distill recipes)/accelerate."

    def asked(name: str) -> bool:
        return env.get(name, "").lower() not in ("", "false", "0", "none")

    for name, what in NOT_OFFERED.items():
        if asked(name):
            raise DistillError(f"The launcher asks for {what}, which draft-distill does not offer. {configs}")
    key = "ddp"
    if asked("ACCELERATE_USE_FSDP"):
        key = f"fsdp{env.get('FSDP_VERSION', 1)}"
    elif asked("ACCELERATE_USE_DEEPSPEED"):
        key = f"zero{env.get('ACCELERATE_DEEPSPEED_ZERO_STAGE', 2)}"
        with needs("deepspeed", "ZeRO"):
            import_module("deepspeed")
    if key not in STRATEGIES:
        raise DistillError(f"The launcher asks for {key}, not one of {', '.join(STRATEGIES)}. {configs}")
    # Asked for several processes without a distributed type, accelerate names a meeting place and starts one.
    if "WORLD_SIZE" not in env and (key != "ddp" or {"ACCELERATE_DYNAMO_BACKEND", "MASTER_ADDR"} <= set(env)):
        raise DistillError(
            f"The launcher was asked for several processes but started one. {configs} They work on CPUs too. "
            "If you meant one process, unset MASTER_ADDR."
        )
    return key


@contextmanager
def launched() -> Iterator[None]:
    """Joins the launcher's other processes, if any. Only the first speaks, but for an error that it does not share."""
    strategy()
    store = _join() if "WORLD_SIZE" in os.environ else None
    console.quiet |= ranks.rank() > 0
    try:
        yield
    except (DistillError, OSError) as error:
        if store:
            console.quiet = False
            with suppress(dist.DistError):  # whoever held the store has left
                console.quiet = store.add(f"distill/{digest(str(error))}", 1) > 1
        raise


@cache
def _join() -> dist.Store | None:
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"  # or transformers loads the target in one process only
    if dist.is_initialized():
        return None
    if gpus := torch.cuda.device_count():
        if (local := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > gpus:
            raise DistillError(f"The launcher started {local} processes on a machine with {gpus} GPUs.")
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    try:
        store, rank, size = next(dist.rendezvous("env://"))
    except (ValueError, dist.DistError) as error:
        raise DistillError(f"WORLD_SIZE is set, but the processes cannot meet: {error}") from None
    # A launcher that restarts its processes keeps its store, with the addresses of the old ones.
    store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    backend = "cpu:gloo,cuda:nccl" if gpus else "gloo"
    dist.init_process_group(backend, timeout=PATIENCE, world_size=size, rank=rank, store=store)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return store


@contextmanager
def deferred_termination() -> Iterator[threading.Event]:
    """While this lasts, SIGTERM only sets the event."""
    event = threading.Event()
    if threading.current_thread() is not threading.main_thread():  # only that one can handle signals
        yield event
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: event.set())
    try:
        yield event
    finally:
        signal.signal(signal.SIGTERM, previous)
