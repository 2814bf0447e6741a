"""What stops a run, and what it finds when it goes on."""

import json
import os
import resource
import shutil
import signal
import struct
from pathlib import Path

import kills
import pytest
import torch
from processes import Group, command
from test_drafters import train
from test_training import trainer

import distill
from distill import ranks
from distill.errors import DistillError
from distill.pipeline import opened
from distill.recipe import load_recipe
from distill.training.checkpoint import Checkpoints
from distill.training.loop import Trainer

RUN = Path("runs/tiny")
BLOCK = 32768


@pytest.mark.slow
def test_kills_in_every_stage_change_no_bit(recipe, tmp_path):
    arguments = [recipe, "data.batch_size=2", "train.steps=16", "train.save_steps=2"]
    found = kills.compare(arguments, tmp_path, {"generation": 2, "training": 3, "export": 1}, config="ddp", size=2)
    assert all(found["identical"].values()) and not found["leftovers"], found


def terminated_in_step_3(recipe):
    step = Trainer.step

    def interrupted(self, examples):
        if self.state.step == 2 and ranks.rank() == ranks.size() - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(self, examples)

    Trainer.step = interrupted
    command("train", recipe)


@pytest.mark.slow
def test_sigterm_to_any_process_saves_first(recipe):
    where = {"config": "fsdp2", "size": 2}
    assert Group(terminated_in_step_3, recipe, **where).wait() == [143, 143]
    assert torch.load(RUN / "checkpoint.pt")["progress"]["step"] == 3 and not (RUN / "drafter").exists()
    for output in (RUN, "calm"):
        assert Group(command, "run", recipe, f"output={output}", **where).wait() == [0, 0]
    assert kills.outcome(RUN) == kills.outcome(Path("calm"))


def test_a_write_that_fails_halfway_leaves_the_last_checkpoint(tmp_path):
    trainer(steps=2).run(Checkpoints(tmp_path))
    good, limits = (tmp_path / "checkpoint.pt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    made = trainer(steps=4)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(good) // 2, limits[1]))  # fails a write as a full disk does
    try:
        with pytest.raises(DistillError, match=r"File too large.*untouched"):
            made.run(Checkpoints(tmp_path))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / "checkpoint.pt").read_bytes() == good
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint.pt", "metrics.jsonl"]


@pytest.mark.parametrize(("saves", "message"), [(2, "loss is not finite at step 4"), (1, "not finite at step 3")])
def test_a_run_that_blows_up_leaves_the_last_good_checkpoint(tmp_path, saves, message):
    made = trainer(steps=20, save_steps=saves)
    step = made.step

    def ruinous(examples):
        record = step(examples)
        if made.state.step == 3:
            made.drafter.fc.weight.data[0, 0] = torch.nan
        return record

    made.step = ruinous
    with pytest.raises(DistillError, match=message):
        made.run(Checkpoints(tmp_path))
    kept = torch.load(tmp_path / "checkpoint.pt")
    assert kept["progress"]["step"] == 2 and all(x.isfinite().all() for x in kept["weights"].values())


def test_a_checkpoint_resumes_whole_or_not_at_all(tmp_path):
    trainer(steps=2).run(Checkpoints(tmp_path))
    content = torch.load(tmp_path / "checkpoint.pt")
    content["weights"]["fc.weight"] = content["weights"].pop("norm.weight")
    torch.save(content, tmp_path / "checkpoint.pt")
    with pytest.raises(DistillError, match=r"another drafter.*fc\.weight, norm\.weight"):
        trainer(steps=4).run(Checkpoints(tmp_path))


def test_a_run_whose_start_was_replaced_is_another_run(recipe):
    warm = ["drafter.init=first/drafter", "output=warm"]
    train(recipe, ["output=first"])
    train(recipe, warm)
    train(recipe, warm)
    shutil.rmtree("first")
    train(recipe, ["output=first", "seed=1"])
    with pytest.raises(DistillError, match=r"different run \(the weights of `drafter\.init`"):
        train(recipe, warm)


def test_a_run_that_release_0_1_left_halfway_ends_as_it_would_have(recipe):
    stored = Path(__file__).parent / "stored/run-0.1"
    shutil.copytree(stored, RUN)
    distill.run(recipe, ["train.save_steps=3", "data.states=online"])
    records = [json.loads(line) for line in (RUN / "metrics.jsonl").read_text().splitlines()]
    expected = [json.loads(line) for line in (stored / "metrics.jsonl").read_text().splitlines()]
    assert records[:3] == expected[:3]  # with their timings, so those steps were not made again
    assert records[3]["step"] == 6 and records[3]["loss"] == pytest.approx(expected[3]["loss"], rel=1e-5)


def logged_to_wandb(folder):
    """The records of each offline session."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data, records = path.read_bytes(), []
        for block in range(0, len(data), BLOCK):  # LevelDB's log format, behind a header
            at = block or 7
            while at + 7 <= min(len(data), block + BLOCK):
                length, kind = struct.unpack_from("<4xHB", data, at)
                records += [b""] * (kind in (1, 2))  # a whole record, or its first part
                records[-1] += data[at + 7 : (at := at + 7 + length)]
        yield [Record.FromString(record) for record in records]


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_wandb_gets_figures_but_no_text_and_a_resumed_run_is_the_same_run(recipe, tmp_path, monkeypatch):
    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "home"))
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_TOKEN": "hf_hush"}.items():
        monkeypatch.setenv(name, value)
    private = ["target.system=Private words"]
    monkeypatch.setattr("sys.argv", ["distill", *private])
    distill.run(recipe, [*private, "output=silent", "train.steps=1"])
    assert not Path("silent/wandb").exists()
    with opened(load_recipe(recipe, [*private, "train.wandb=team/drafts"])) as stages:
        stages.generate()
    distill.run(recipe, [*private, "train.wandb=team/drafts"])
    report = distill.run(recipe, [*private, "train.wandb=team/drafts", "train.steps=10"])
    pytest.importorskip("wandb").teardown()

    sessions = list(logged_to_wandb(RUN))
    runs = {(r.run.entity, r.run.project, r.run.run_id) for s in sessions for r in s if r.HasField("run")}
    assert len(sessions) == 3 and runs == {("team", "drafts", json.loads((RUN / "run.json").read_text())["id"])}
    history = [values(r.history.item) for session in sessions for r in session if r.HasField("history")]
    records = [json.loads(line) for line in (RUN / "metrics.jsonl").read_text().splitlines()]
    assert [(row["step"], row.get("loss")) for row in history] == [(row["step"], row.get("loss")) for row in records]
    assert {"alpha/3", "acceptance_by_depth/3", "accepted_length", "tokens_per_second", "memory"} <= set().union(
        *history
    )
    summary = values(item for r in sessions[-1] for item in r.summary.update)
    assert summary["report/accepted_length"] == report["accepted_length"] and "report/speedup" in summary
    sent = b"".join(
        path.read_bytes() for path in RUN.glob("wandb/offline-run-*/**/*") if path.is_file() and path.suffix != ".log"
    )
    assert not any(word in sent for word in (b"Private words", b"hf_hush", b"train 37", b"eval 37"))
    started = [r.run for session in sessions for r in session if r.HasField("run")]
    assert {run.host for run in started} == {""} and values(started[0].config.update)["target"].startswith(".../")
