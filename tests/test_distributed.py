"""Two real processes against one."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import published
import pytest
import tiny
import torch
from processes import CONFIGS, ENVIRONMENT, Group, command, free_port
from test_training import SAMPLER, trainer

from distill import ranks
from distill.corpus.store import Example
from distill.errors import DistillError
from distill.output import locked
from distill.training.checkpoint import Checkpoints
from distill.training.launch import STRATEGIES, launched, strategy

TOLERANCE = 1e-3  # of each tensor's distance from the single-process result, against how far training moved it
CASES = {
    "muon": ("eagle3", {"optimizer": "muon"}),
    "adamw": ("eagle3", {"optimizer": "adamw"}),
    "tensors smaller than a shard": ("dspark", {}),
    "frozen tensors and on-policy text": ("standalone", {"on_policy": 0.5}),
}


def weights(made):
    return {name: x for name, x in made.parallel.weights().items() if name != "feature_scale"}


def train_cases():
    """Four steps of each case: unequal numbers of passes, a process with nothing, all with nothing, a single pass."""
    found = {}
    with launched():
        examples, blank = tiny.examples(tiny.target(), SAMPLER, 16), Example.of([5], [6])
        for case, (family, settings) in CASES.items():
            made = trainer(family, loss={"name": "lk"}, steps=5, micro_tokens=30, learning_rate=1e-3, **settings)
            start, losses = weights(made), []
            for batch in (examples[:7], [examples[7], blank], [blank], examples[8:10]):
                losses.append(made.step(batch)["loss"])
            held = sum(x.numel() for state in made.parallel.optimizer.moments.values() for x in state.values())
            local = sum((p.to_local() if hasattr(p, "to_local") else p).numel() for p in made.student.trained())
            found[case] = start, weights(made), losses, held, local
    return found


@cache
def alone():
    return Group(train_cases).results()[0]


def assert_near(start, expected, found):
    names = expected.keys() - {"feature_scale"}  # a tensor that did not move gives no finite distance
    distances = {
        name: float((found[name] - expected[name]).norm() / (expected[name] - start[name]).norm()) for name in names
    }
    print(f"largest distance: {max(distances.values()):.1e}")
    assert all(distance < TOLERANCE for distance in distances.values()), distances


@pytest.mark.slow
@pytest.mark.parametrize(("config", "size"), [*((key, 2) for key in STRATEGIES), ("fsdp2", 3), ("zero3", 1)])
def test_every_strategy_ends_at_the_weights_of_one_process(config, size):
    results = Group(train_cases, config=config, size=size).results()
    for case, (start, expected, losses, held, local) in alone().items():
        for result in results:
            assert_near(start, expected, result[case][1])
            assert result[case][2] == pytest.approx(losses, rel=1e-5)
        # It really is sharded, as far as the strategy says and no further.
        assert results[0][case][3] / held == pytest.approx(1 if config == "ddp" else 1 / size, abs=0.03)
        assert results[0][case][4] / local == pytest.approx({"fsdp2": 1 / size, "zero3": 0}.get(config, 1), abs=0.03)


def train_until(folder, stop):
    """Part of a run of 8 steps that saves every second one."""
    with launched():
        made = trainer("dspark", loss={"name": "lk"}, steps=8, save_steps=2)
        step = made.step
        made.step = lambda examples: step(examples) if made.state.step < stop else sys.exit()
        made.run(Checkpoints(folder))
        assert made.accepted_length(made.drafter) == made.state.best_length  # a plain drafter again


@pytest.mark.slow
def test_a_checkpoint_resumes_under_another_strategy_and_number_of_processes(tmp_path):
    def run(name, *legs):
        for config, size, stop in legs:
            group = Group(train_until, tmp_path / name, stop, config=config, size=size)
            assert not any(group.wait()), group.said()
        return torch.load(tmp_path / name / "checkpoint.pt")["weights"]

    start, whole = tiny.drafter("dspark", tiny.target()).learned(), run("whole", (None, 1, 8))
    assert_near(start, whole, run("moved", ("ddp", 2, 2), ("fsdp2", 3, 4), ("zero2", 2, 6), (None, 1, 8)))
    resumed = run("resumed", ("zero3", 2, 5), ("zero3", 2, 8), ("zero3", 2, 8))  # on the same processes it is exact
    torch.testing.assert_close(resumed, run("sharded", ("zero3", 2, 8)), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("config", ["fsdp2", "zero3"])
def test_a_layer_of_experts_trains_sharded_although_processes_use_different_ones(recipe, config):
    published.write_target(Path("experts"), "deepseek_v3")
    asked = "train", recipe, "target.model=experts", "drafter.family=mtp", "export.to=[]", "train.batch_tokens=32"
    assert Group(command, *asked, "output=one", "train.steps=2").wait() == [0]
    group = Group(command, *asked, "output=two", "train.steps=2", config=config, size=2)
    assert group.wait() == [0, 0], group.said()
    one, two = (torch.load(f"{name}/checkpoint.pt")["optimizer"]["state"] for name in ("one", "two"))
    torch.testing.assert_close(two, one, atol=1e-6, rtol=1e-3)


def launcher(config, *options, environment=ENVIRONMENT):
    arguments = "--config_file", CONFIGS / f"{config}.yaml", *options
    return subprocess.Popen(
        [sys.executable, "-m", "accelerate.commands.launch", *map(str, arguments)],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.slow
@pytest.mark.parametrize("machines", [1, 2])
def test_accelerate_launches_a_whole_run(recipe, machines):
    run = "-m", "distill", "run", recipe
    if machines == 1:
        launchers = [launcher("zero3", *run)]
    else:
        meeting = "--num_processes", 2, "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()
        launchers = [launcher("multi-node", *meeting, "--machine_rank", rank, *run) for rank in range(2)]
    said = "".join(process.communicate()[0] for process in launchers)
    assert not any(process.returncode for process in launchers), said
    assert f"{'ZeRO-3' if machines == 1 else 'DDP'} on 2 processes" in said
    assert said.count("Saved the best drafter") == said.count("vllm serve") == 1
    assert json.loads(Path("runs/tiny/report.json").read_text())["prompts"] == 4
    steps = [json.loads(line)["step"] for line in Path("runs/tiny/metrics.jsonl").read_text().splitlines()]
    assert steps == [0, 3, 3, 6, 6]


def fail_in_the_second():
    def refuse(*_):
        raise DistillError("only here")

    if os.environ["RANK"] == "1":
        sys.modules["distill.pipeline"].Run = refuse
    else:
        with launched():
            return ranks.gather(None)
    command("run", "quickstart")


@pytest.mark.slow
def test_an_error_is_said_once_whichever_process_meets_it(recipe):
    with locked(Path("runs/tiny")):
        group = Group(command, "run", recipe, config="ddp", size=2)
        assert group.wait() == [2, 2]
    assert "".join(group.said()).count("Another process is using") == 1 and "Traceback" not in "".join(group.said())
    group = Group(fail_in_the_second, config="ddp", size=2)
    assert group.wait()[1] == 2 and "only here" in group.said()[1]


def in_a_folder_of_its_own(recipe):
    command("run", recipe, f"output=disk-{os.environ['RANK']}")


@pytest.mark.slow
def test_an_output_that_the_machines_do_not_share_is_refused(recipe):
    group = Group(in_a_folder_of_its_own, recipe, config="ddp", size=2)
    assert group.wait() == [2, 2] and "all machines share" in "".join(group.said())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--cpu --num_processes 2", "several processes but started one"),
        ("--use_fsdp --fsdp_version 1 --num_processes 2", "asks for fsdp1"),
        ("--use_fsdp --fsdp_version 2 --fsdp_offload_params true --num_processes 2", "offloaded"),
        ("--cpu --num_processes 1", None),
    ],
)
def test_what_the_launcher_would_silently_not_deliver_is_refused(monkeypatch, options, message):
    from accelerate.commands import launch

    def start(_command, environment, _quiet):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", environment)
            found.append(strategy())

    found = []
    monkeypatch.setattr(launch, "_run_subprocess", start)
    monkeypatch.setattr(launch, "_run_torchrun", lambda _: strategy())
    monkeypatch.setattr(sys, "argv", ["accelerate", *options.split(), "--main_process_port", "0", "-m", "distill"])
    if message:
        with pytest.raises(DistillError, match=message):
            launch.main()
    else:
        launch.main()
        assert found == ["ddp"]
