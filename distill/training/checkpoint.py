"""A run's checkpoint and its `metrics.jsonl`."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from torch import Tensor

from distill.drafters.base import Drafter
from distill.errors import DistillError
from distill.files import atomic, check_format, write_text
from distill.objectives.fused import Objective

FORMAT = 1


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
    def __init__(self, output: Path) -> None:
        self.path, self.metrics = output / "checkpoint.pt", output / "metrics.jsonl"
        self.logged = 0

    def save(self, drafter: Drafter, optimizer: torch.optim.Optimizer, objective: Objective, state: Progress) -> None:
        self.log(state.metrics)
        content = {
            "format": FORMAT,
            "weights": drafter.learned(),
            "optimizer": optimizer.state_dict(),
            "mean_alpha": objective.mean_alpha,
            "progress": vars(state),
        }
        with atomic(self.path) as scratch, scratch.open("wb") as file:
            torch.save(content, file)

    def restore(self, drafter: Drafter, optimizer: torch.optim.Optimizer, objective: Objective) -> Progress:
        """Loads the checkpoint if there is one, and drops the metrics of steps that it does not hold."""
        state = Progress()
        if self.path.exists():
            try:
                content = torch.load(self.path, map_location="cpu", weights_only=True)
            except (RuntimeError, EOFError, OSError, UnpicklingError):
                raise DistillError(f"{self.path} is damaged. Remove it to train again from the start.") from None
            check_format(content.get("format"), FORMAT, self.path)
            drafter.load_state_dict(content["weights"], strict=False)
            optimizer.load_state_dict(content["optimizer"])
            objective.mean_alpha, state = content["mean_alpha"], Progress(**content["progress"])
        write_text(self.metrics, _lines(state.metrics))
        self.logged = len(state.metrics)
        return state

    def log(self, metrics: list[dict[str, Any]]) -> None:
        """Appends the records that are not in the file yet."""
        if len(metrics) > self.logged:
            with self.metrics.open("a", encoding="utf-8") as file:
                file.write(_lines(metrics[self.logged :]))
            self.logged = len(metrics)


def _lines(records: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)
