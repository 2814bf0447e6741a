"""Real processes on loopback, forked from one that has done the slow imports. They all compute on the CPU."""

import multiprocessing
import os
import socket
import sys
import tempfile
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

import torch

ROOT = Path(__file__).parent.parent
CONFIGS = ROOT / "recipes/accelerate"
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
IMPORTS = [
    "accelerate.commands.launch",
    "distill.cli",
    "distill.pipeline",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "transformers.models.llama.modeling_llama",
    "deepspeed",
]
PATIENCE = 900  # seconds after which a process counts as hung


@cache
def context():
    forkserver.set_forkserver_preload(IMPORTS)
    with patch.dict(os.environ, ENVIRONMENT):
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Group:
    """`size` processes that call `function` in the environment that accelerate makes of a ready config."""

    def __init__(self, function, *arguments, config=None, size=1):
        self.scratch, port = tempfile.TemporaryDirectory(), free_port()
        self.files = [Path(self.scratch.name, str(rank)) for rank in range(size)]
        self.processes = [
            context().Process(target=_main, args=(function, arguments, config, rank, size, port, file), daemon=True)
            for rank, file in enumerate(self.files)
        ]
        for process in self.processes:
            process.start()

    def wait(self):
        """The exit statuses."""
        for process in self.processes:
            process.join(PATIENCE)
            process.kill()
        return [process.exitcode for process in self.processes]

    def said(self):
        return [file.with_suffix(".log").read_text() for file in self.files]

    def results(self):
        assert not any(self.wait()), "\n".join(self.said())
        return [torch.load(file, weights_only=False) for file in self.files]


def _main(function, arguments, config, rank, size, port, file):
    with file.with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)

    def work(_=None):
        torch.save(function(*arguments), file)

    if not config:
        return work()
    from accelerate.commands import launch

    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({key: str(value) for key, value in place.items()})
    sys.argv = ["accelerate", "--config_file", str(CONFIGS / f"{config}.yaml"), "-m", "distill"]
    with patch("torch.distributed.run.run", work):  # in place of starting processes
        launch.main()


def command(*arguments):
    """`distill ARGUMENTS`."""
    from distill.cli import main

    sys.argv = ["distill", *map(str, arguments)]
    main()
