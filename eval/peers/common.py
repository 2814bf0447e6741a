"""Starting the sides of a benchmark, and writing its results."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from distill import hardware
from distill.corpus.states import StateSource
from distill.corpus.store import Example
from distill.evaluation.report import versions
from distill.files import atomic, digest, read_json, write_json
from distill.settings import TargetSettings
from distill.target.loading import Target, load_target
from distill.target.model import States

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
sys.path.append(str(ROOT / "tests"))
import tiny  # noqa: E402

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
PEERS = Path(os.environ.get("DISTILL_PEERS") or CACHE / "draft-distill" / "peers")
# glibc gives large blocks back to the system at once, and every step then pays for fresh pages. This keeps them.
KEEP_PAGES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
SOURCE = f"{digest([path.read_text(encoding='utf-8') for path in sorted(ROOT.glob('distill/**/*.py'))]):x}"
TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLY_TOKENS = 192


class OutOfMemory(ChildProcessError):
    pass


def recipe(work: Path, target: str, tokens: int) -> Path:
    """Our defaults, on a corpus that the benchmarks share."""
    path, data = work / f"recipe-{tokens}.yaml", {"tokens": tokens, "max_new_tokens": REPLY_TOKENS}
    data["corpus"] = str(work / "corpus")
    write_json(path, {"target": {"model": target}, "sampling": {"temperature": 0.7}, "data": data})
    return path


def parser(description: str) -> argparse.ArgumentParser:
    torch.set_num_threads(1)
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    made.add_argument("--work", type=Path, default=Path("runs/peers"), help="for corpora, models and drafters")
    made.add_argument("--results", type=Path, default=HERE.parent / "results")
    return made


@cache
def install() -> None:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run([ROOT / "tests/peers.sh"], env=os.environ | {"PATH": path}, check=True)


def run_side(side: str, task: str, job: dict, log: Path, environment: dict[str, str]) -> object:
    """Runs a task of `with_SIDE.py` in a fresh process, with the peer's Python if the side is a peer."""
    python = sys.executable
    if side in ("speculators", "specforge"):
        install()
        python = PEERS / side / "bin/python"
    log.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("r") as result, log.open("w") as output:
        command = [python, HERE / f"with_{side}.py", task, json.dumps(job | {"result": result.name}, default=str)]
        environment = os.environ | ONE_THREAD | environment
        if subprocess.run(command, env=environment, stdout=output, stderr=output).returncode:
            if re.search("can't allocate memory|out of memory|MemoryError", log.read_text()):
                raise OutOfMemory(f"{side} ran out of memory: see {log}")
            raise ChildProcessError(f"{side} failed: see {log}")
        return json.load(result)


def job(target: Target, taps: tuple[int, ...]) -> dict:
    """What all sides are told about a target. A block drafter's mask is a token that no reply holds."""
    unused = target.tokenizer.convert_tokens_to_ids("<empty_output>") or len(target.head) - 1
    about = {"target": target.name, "device": target.device.type, "dtype": str(target.dtype).removeprefix("torch.")}
    return about | {"taps": taps, "mask_token": unused}


def random_model(**shape: int) -> torch.nn.Module:
    """A Qwen3 of this shape, on this machine's device."""
    config = Qwen3Config(**{"vocab_size": 151_936, "head_dim": 128, "max_position_embeddings": 40_960} | shape)
    torch.manual_seed(0)
    with hardware.device() as device:
        return AutoModelForCausalLM.from_config(config, dtype=hardware.compute_dtype("auto", device))


def random_target(folder: Path, **shape: int) -> Target:
    """For training from given states, which never runs the layers: so four of them are enough."""
    if not folder.exists():
        with atomic(folder) as scratch:
            random_model(**shape | {"num_hidden_layers": 4}).save_pretrained(scratch)
            tiny.tokenizer().save_pretrained(scratch)
    return load_target(TargetSettings(model=str(folder)), layers=False)


def with_random_states(example: Example, target: Target) -> dict[str, torch.Tensor]:
    states = torch.randn(1, len(example), 4, target.embedding.shape[1]).to(target.dtype)
    return plain(example, lambda _: States(states[:, :, :3].clone(), states[:, :, 3].clone()))


def plain(example: Example, source: StateSource) -> dict[str, torch.Tensor]:
    """An example as the peers get it: the very states that our trainer reads."""
    states = source([example])[0]
    return {
        "tokens": example.tokens.long(),
        "trained": example.trained.clone(),
        "taps": states.taps,
        "final": states.final,
    }


def kept(path: Path, compute: Callable[[], object]) -> object:
    if not path.exists():
        write_json(path, {"value": compute()})
    return read_json(path)["value"]


def report(path: Path, result: dict) -> None:
    write_json(path, {"hardware": hardware.describe(hardware.device()), "versions": versions()} | result)
    print(f"Wrote {path}")
