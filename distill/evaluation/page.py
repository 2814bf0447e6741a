"""The report's files: `report.json`, and `report.html`, which needs no script and no network."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from distill.evaluation.suites import spread
from distill.evaluation.tables import Figures, sheets, summary
from distill.evaluation.verdict import verdict
from distill.files import write_json, write_text

CURVE_POINTS = 400


def write_report(report: Figures, folder: Path, run: Path | None = None) -> Figures:
    """Returns it as written: with the recipe and curve in `run`, the folder of the run that trained the drafter."""
    report = report | {"run": read_run(run)} if run else report
    write_json(folder / "report.json", report)
    write_text(folder / "report.html", render(report))
    return report


def run_of(drafter: str) -> Path | None:
    folder = Path(drafter).expanduser().resolve()
    return folder.parent if folder.name == "drafter" and (folder.parent / "run.json").is_file() else None


def read_run(folder: Path) -> dict[str, Any]:
    """The recipe's text, and `[step, value]` pairs of the loss and the held-out accepted length."""
    recipe, metrics = (
        path.read_text(encoding="utf-8") if path.is_file() else ""
        for path in (folder / "recipe.yaml", folder / "metrics.jsonl")
    )
    curves: dict[str, dict[int, float]] = {"loss": {}, "accepted_length": {}}
    for line in metrics.splitlines():
        with suppress(ValueError):  # a line that a crash cut short
            row = json.loads(line)
            for key, curve in curves.items():
                if row.get(key) is not None and math.isfinite(row[key]):
                    curve[row["step"]] = row[key]
    points = {key: [list(point) for point in sorted(curve.items())] for key, curve in curves.items()}
    return {"recipe": recipe} | {key: spread(line[:-1], CURVE_POINTS) + line[-1:] for key, line in points.items()}


def render(report: Figures) -> str:
    from distill.evaluation.charts import charts  # matplotlib is slow to import

    loader = FileSystemLoader(Path(__file__).parent)
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return environment.get_template("page.html").render(
        report=report,
        verdict=report.get("verdict") or verdict(report),
        summary=summary(report),
        sheets=sheets(report),
        charts=charts(report),
    )
