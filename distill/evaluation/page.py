"""The report's files."""

from pathlib import Path
from typing import Any

from distill.files import write_json


def write_report(report: dict[str, Any], folder: Path, run: Path | None = None) -> None:
    """Writes the report into `folder`. `run` is the output folder of the run that trained the drafter."""
    write_json(folder / "report.json", report)
