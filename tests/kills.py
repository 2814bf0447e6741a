"""Runs a recipe twice, once in peace and once under SIGKILL at random moments."""

import json
import os
import random
import signal
import threading
import time
from collections import Counter
from pathlib import Path

import torch
from processes import Group, command

from distill import pipeline, ranks
from distill.training.loop import Trainer

STAGES = {
    "generation": (pipeline.Run, "generate"),
    "training": (Trainer, "run"),
    "export": (pipeline.Run, "export"),
}


def attempt(arguments, doomed=None, victim=0, delay=0.0):
    """`distill run`, whose process `victim` is killed `delay` seconds into a stage. Returns each stage's seconds."""
    seconds = {}

    def watched(stage, function):
        def call(*given):
            began, dies = time.monotonic(), stage == doomed and ranks.rank() == victim
            if dies:
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
            result = function(*given)
            seconds[stage] = time.monotonic() - began
            if dies:
                print("The stage ended first.", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        return call

    for stage, (owner, name) in STAGES.items():
        setattr(owner, name, watched(stage, getattr(owner, name)))
    try:
        command("run", *arguments)
    except SystemExit as exit:
        if exit.code:
            raise
    return seconds


def outcome(folder):
    """All that must not depend on the kills."""
    checkpoint = torch.load(folder / "checkpoint.pt")
    tensors = checkpoint["weights"] | {
        f"{index} {key}": x for index, state in checkpoint["optimizer"]["state"].items() for key, x in state.items()
    }
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {
        "weights and optimiser": {name: x.numpy().tobytes() for name, x in tensors.items()},
        "drafter": (folder / "drafter/model.safetensors").read_bytes(),
        "exports": {path.parent.name: path.read_bytes() for path in folder.glob("export/*/*.safetensors")},
        "losses": [(record["step"], record.get("loss"), record.get("accepted_length")) for record in records],
    }


def compare(arguments, folder: Path, kills, seed=0, **where):
    """`kills` is their number by stage, and `where` the config and size of the group."""
    rng, landed = random.Random(seed), Counter()
    seconds = Group(attempt, [*arguments, f"output={folder / 'calm'}"], **where).results()[0]
    arguments = [*arguments, f"output={folder / 'killed'}"]
    for stage, count in kills.items():
        for _ in range(count):
            # Exports start over, whereas the other stages go on from where they were.
            delay = rng.random() * seconds[stage] * (1 if stage == "export" else min(1, 1.5 / count))
            victim = rng.randrange(where.get("size", 1)) * (stage != "export")  # only the first process exports
            group = Group(attempt, arguments, stage, victim, delay, **where)
            group.processes[victim].join()
            for process in group.processes:  # as the launcher would
                process.kill()
            assert group.wait()[victim] == -signal.SIGKILL, group.said()
            landed[f"end of {stage}" if "ended first" in group.said()[victim] else stage] += 1
    Group(attempt, arguments, **where).results()
    calm, killed = outcome(folder / "calm"), outcome(folder / "killed")
    assert all(calm.values())
    return {
        "kills": dict(landed),
        "identical": {key: calm[key] == killed[key] for key in calm},
        "leftovers": [str(path.relative_to(folder)) for path in folder.rglob("*.partial")],
    }
