"""Weights & Biases, through accelerate's tracker. It is sent numbers and settings: no text, path, address or key."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from distill import ranks
from distill.errors import DistillError, needs
from distill.target.pretrained import public_name

SECTIONS = ("sampling", "drafter", "loss", "train", "decoding")  # the others may hold prompts and servers' addresses
PRIVATE = {  # by default wandb also takes the console, the command line, the code, the git remote and the host
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "host": "",
    "x_disable_meta": True,
    "x_save_requirements": False,
}


class Tracker:
    """Does nothing without a project, and in every process but the first."""

    def __init__(self, project: str | None) -> None:
        if project:
            with needs("wandb", "`train.wandb`"):
                import_module("wandb")
        self.project = project
        self.tracker: Any = None

    @contextmanager
    def session(self, folder: Path, run_id: str, recipe: dict[str, Any]) -> Iterator[None]:
        """Starts the wandb run `run_id`, or continues it."""
        if self.project:
            ranks.first(lambda: self._start(folder, run_id, recipe))
        status = 1
        try:
            yield
            status = 0
        finally:
            if self.tracker:
                self.tracker.run.finish(exit_code=status)

    def log(self, record: dict[str, Any]) -> None:
        if self.tracker:
            self.tracker.log(_numbers(record))

    def report(self, report: dict[str, Any]) -> None:
        if self.tracker:
            self.tracker.run.summary.update(_numbers(report | {"by_prompt": None}, "report/"))

    def _start(self, folder: Path, run_id: str, recipe: dict[str, Any]) -> None:
        import wandb
        from accelerate import PartialState
        from accelerate.tracking import WandBTracker

        PartialState(cpu=ranks.size() > 1)  # the tracker wants one; with `cpu` it leaves the other processes alone
        team, _, project = str(self.project).rpartition("/")
        config = {key: recipe[key] for key in ("seed", *SECTIONS)}
        config["target"], init = public_name(recipe["target"]["model"]), recipe["drafter"]["init"]
        config["drafter"] = recipe["drafter"] | {"init": init and public_name(init)}
        run = {"entity": team or None, "id": run_id, "resume": "allow", "name": folder.name, "dir": folder.resolve()}
        tracker = WandBTracker(project, config=config, settings=wandb.Settings(**PRIVATE), **run)
        try:
            tracker.start()
        except wandb.Error as error:
            raise DistillError(f"wandb cannot start: {error} WANDB_MODE=offline logs to the run's folder.") from None
        # Not wandb's own step, which cannot go back: a resumed run repeats the steps after its checkpoint.
        tracker.run.define_metric("*", step_metric="step")
        self.tracker = tracker


def _numbers(values: dict[str, Any], prefix: str = "") -> dict[str, float]:
    """The figures of a record, and of its lists from 1. Keys further in may be the user's words."""
    found = {prefix + key: value for key, value in values.items()}
    for key, value in list(found.items()):
        if isinstance(value, list):
            found |= {f"{key}/{number}": item for number, item in enumerate(value, 1)}
    return {key: value for key, value in found.items() if isinstance(value, int | float)}
