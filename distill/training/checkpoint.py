"""A run's checkpoint and its `metrics.jsonl`."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from torch import Tensor

from distill import ranks
from distill.console import say
from distill.drafters.base import Drafter
from distill.errors import DistillError
from distill.files import atomic, check_format, write_text
from distill.objectives.fused import Objective
from distill.target.tensors import refuse
from distill.training.optimizer import Moments

FORMAT = 1
INTACT = "The last checkpoint is untouched."


@dataclass
class Progress:
    """All that training remembers beside weights and optimiser. Random draws derive from the seed and the step."""

    step: int = 0
    examples: int = 0
    tokens: int = 0
    seconds: float = 0.0
    setup_seconds: float = 0.0  # the part of `seconds` before the first step
    validated_step: int = 0
    best_length: float = 0.0
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    metrics: list[dict[str, Any]] = field(default_factory=list)


class Checkpoints:
    """One file of whole tensors, however the run is sharded. The first process writes; a new one replaces the last."""

    def __init__(self, output: Path, track: Callable[[dict[str, Any]], None] = lambda record: None) -> None:
        self.path, self.metrics = output / "checkpoint.pt", output / "metrics.jsonl"
        self.track, self.logged = track, 0

    def save(self, weights: dict[str, Tensor], moments: Moments, objective: Objective, state: Progress) -> None:
        self.log(state.metrics)
        content = {
            "format": FORMAT,
            "weights": weights,
            "optimizer": {"state": moments},
            "mean_alpha": objective.mean_alpha,
            "progress": vars(state),
        }

        def write() -> None:
            if not all(x.isfinite().all() for x in weights.values()):
                raise DistillError(f"The weights are not finite at step {state.step}. {INTACT}")
            with self._writing(), atomic(self.path) as scratch, scratch.open("wb") as file:
                torch.save(content, file)

        ranks.first(write)

    def restore(self, drafter: Drafter, objective: Objective) -> tuple[Progress, Moments]:
        """Loads the checkpoint if there is one, and drops the metrics of steps that it does not hold."""
        state, moments = Progress(), {}
        if self.path.exists():
            with self.path.open("rb") as file:  # a file that cannot be opened is not damaged
                try:
                    content = torch.load(file, map_location="cpu", weights_only=True)
                except (RuntimeError, EOFError, OSError, UnpicklingError):
                    raise DistillError(f"{self.path} is damaged. Remove it to train again from the start.") from None
            check_format(content.get("format"), FORMAT, self.path)
            weights, wanted = content["weights"], drafter.learned()
            unfit = (name for name, x in wanted.items() if name not in weights or weights[name].shape != x.shape)
            refuse(str(self.path), "it is of another drafter, and does not fit in", unfit)
            drafter.load_state_dict(weights, strict=False)  # it holds nothing frozen
            objective.mean_alpha, moments = content["mean_alpha"], content["optimizer"]["state"]
            state = Progress(**content["progress"])
            say(f"Resuming at step {state.step:,}.")
        if len(set(ranks.gather(state.step))) > 1:
            raise DistillError(f"The processes see different versions of {self.path}: it must be on a shared disk.")
        ranks.first(lambda: write_text(self.metrics, _lines(state.metrics)))
        self.logged = len(state.metrics)
        return state, moments

    def log(self, metrics: list[dict[str, Any]]) -> None:
        """Appends the records that are not in the file yet."""

        def write() -> None:
            with self._writing(), self.metrics.open("a", encoding="utf-8") as file:
                file.write(_lines(new))

        if new := metrics[self.logged :]:
            ranks.first(write)
            self.logged = len(metrics)
        for record in new:
            self.track(record)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:  # torch wraps the error of a write in one of its own
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise DistillError(f"Cannot write to {self.path.parent}: {cause}. {INTACT}") from None


def _lines(records: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)
