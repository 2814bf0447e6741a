"""Messages and progress, on standard error: standard output is kept for results."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

console = Console(stderr=True, markup=False, highlight=False, emoji=False)
LOG_SECONDS = 30


def say(message: str) -> None:
    console.print(message, soft_wrap=True)


@contextmanager
def progress(stage: str, start: float = 0.0) -> Iterator[Callable[[float, str], None]]:
    """Yields `update(share done, note)`. Shows a bar on a terminal, and a line now and then in a log."""
    began = logged = time.monotonic()
    columns = TextColumn(stage), BarColumn(20), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, disable=not console.is_terminal, transient=True) as bar:
        task = bar.add_task("", total=1.0)

        def update(done: float, note: str) -> None:
            nonlocal logged
            now, done = time.monotonic(), min(done, 1.0)
            if done > start:
                note += f", {timedelta(seconds=round((now - began) * (1 - done) / (done - start)))} left"
            bar.update(task, completed=done, description=note)
            if not console.is_terminal and now - logged >= LOG_SECONDS:
                logged = now
                say(f"{stage} {done:.0%}: {note}")

        yield update
