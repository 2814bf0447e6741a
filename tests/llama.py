"""A real llama-server on loopback, for tests and benchmarks. `tests/llama.sh` builds it."""

import os
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import httpx
import pytest

from distill.formats.gguf import write_target
from distill.settings import TargetSettings
from distill.target.loading import load_target


@cache
def _built():
    script = Path(__file__).with_suffix(".sh")
    return subprocess.run([script, "--find"], capture_output=True, text=True).stdout.strip()


def binary():
    """The server's path. Without one the test is skipped, or fails in CI."""
    if not _built():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("llama-server is not built: run tests/llama.sh")
    return Path(_built())


def target_gguf(model, path, precision="f16"):
    """Writes the model of this folder or hub name to `path`."""
    obstacle = write_target(load_target(TargetSettings(model=str(model), dtype="float32")), path, precision)
    assert obstacle is None, obstacle
    return path


@dataclass(frozen=True)
class Server:
    url: str
    log: Path

    def post(self, route, **body):
        return httpx.post(self.url + route, json=body, timeout=600, trust_env=False).raise_for_status().json()


@contextmanager
def serving(*arguments, threads=1, slots=1, context=1024):
    """`with serving("-m", path) as server:` runs llama-server with these arguments, on a free port."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [binary(), "--host", "127.0.0.1", "--port", port, "--offline", "--no-warmup", "--cache-ram", 0]
    command += ["--threads", threads, "--parallel", slots, "--ctx-size", context * slots, *arguments]
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        server = Server(f"http://127.0.0.1:{port}", Path(log.name))
        process = subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 180
            while not _healthy(server):
                waiting = process.poll() is None and time.monotonic() < deadline
                assert waiting, f"llama-server did not start:\n{server.log.read_text(errors='replace')[-3000:]}"
                time.sleep(0.05)
            yield server
        finally:
            process.kill()
            process.wait()


def _healthy(server):
    try:
        return httpx.get(f"{server.url}/health", trust_env=False, verify=False).is_success
    except httpx.TransportError:
        return False
