"""A run's output folder. `run.json` in it says what was trained there, so that no run overwrites another."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from distill import ranks
from distill.console import say
from distill.errors import DistillError
from distill.files import check_format, differences, read_json, write_json, write_text
from distill.recipe import BUDGETS, Recipe
from distill.settings import DataSettings, DecodingSettings

FORMAT = 1
WRITTEN = ("recipe.yaml", "metrics.jsonl", "checkpoint.pt", "drafter", "report.json", "report.html", "export")
FREE_KEYS = {  # these may change while a run goes on
    "output": True,
    "versions": True,
    "eval": True,
    "export": True,
    "train": {*BUDGETS["train"], "save_steps", "micro_tokens", "validations", "wandb"},
    # The corpus's own identity covers these, by their effect rather than their spelling.
    "target": True,
    "sampling": True,
    "data": set(DataSettings.model_fields) - {*BUDGETS["data"], "validation", "states"},
    "decoding": set(DecodingSettings.model_fields) - {"draft_tokens", "drafts", "verification"},
}


class Output:
    def __init__(self, recipe: Recipe) -> None:
        self.folder = Path(recipe.output).expanduser()
        self.corpus = Path(recipe.data.corpus).expanduser() if recipe.data.corpus else self.folder / "corpus"
        self.recipe, self.path = recipe, self.folder / "run.json"
        self.identity: dict[str, Any] = {}
        for name, value in recipe.model_dump(exclude=FREE_KEYS).items():  # type: ignore[arg-type]
            self.identity |= {f"{name}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {name: value}
        self.read()

    def read(self) -> None:
        """Refuses a folder that holds something else, and leaves it untouched."""
        self.state: dict[str, Any] = {}
        if self.path.exists():
            state = read_json(self.path)
            check_format(state.get("format"), FORMAT, self.path)
            if (self.folder / "checkpoint.pt").exists() or (self.folder / "drafter").exists():
                self.state = state
                self.require(self.identity)
                for key, spent in (state.get("trained") or {}).items():
                    if (asked := getattr(self.recipe.train, key)) is not None and asked < (spent or 0):
                        raise DistillError(f"{self.folder} has trained for {spent:g} {key}. Choose another `output`.")
            elif "id" in state and all(state["identity"].get(key) == value for key, value in self.identity.items()):
                self.state = {"id": state["id"]}  # the same run, stopped before its first checkpoint
        elif taken := [name for name in WRITTEN if (self.folder / name).exists()]:
            raise DistillError(
                f"{self.folder} already holds a '{taken[0]}' that is not a run's. Choose another `output`."
            )

    def require(self, identity: dict[str, Any]) -> None:
        """Adds to what the run's training depends on."""
        self.identity = self.identity | identity
        known = {key: value for key, value in self.state.get("identity", {}).items() if key in identity}
        if changed := differences(known, identity):
            raise DistillError(
                f"{self.folder} holds a different run ({changed}). Choose another `output`; "
                f"`data.corpus={self.corpus}` reuses the corpus."
            )

    def note(self, **facts: Any) -> None:
        self.state |= facts
        ranks.first(lambda: write_json(self.path, self.state | {"format": FORMAT, "identity": self.identity}))

    def write_recipe(self, **resolved: Any) -> None:
        self.note(id=self.state.get("id") or uuid.uuid4().hex)
        text = yaml.safe_dump(self.recipe.model_dump() | resolved, sort_keys=False)
        ranks.first(lambda: write_text(self.folder / "recipe.yaml", text))


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """The first process holds the folder for all of the run's."""
    lock = FileLock(folder / ".lock")

    def acquire() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            if not wait:
                raise DistillError(f"Another process is using {folder}.") from None
            say(f"Waiting for another process that is using {folder}.")
            lock.acquire()

    ranks.first(acquire)
    try:
        if not all(ranks.gather(any(folder.glob(".lock*")))):  # listing it gets past a network disk's cache
            raise DistillError(f"Not every process can see {folder}. It must be on a disk that all machines share.")
        yield
    finally:
        lock.release()
