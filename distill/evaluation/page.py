"""The report's files: `report.json`, and `report.html`, which needs no script and no network."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from distill.errors import DistillError
from distill.evaluation.suites import spread
from distill.evaluation.tables import Figures, sheets, summary
from distill.evaluation.verdict import verdict
from distill.files import check_format, read_json, write_json, write_text

FORMAT = 1
REQUIRED = {"accepted_length", "accepted_length_ci", "target", "prompts", "by_prompt", "suite_digest"}
PRIVATE = {"target": "system", "data": "server"}  # keys of the recipe whose values a report leaves out
CURVE_POINTS = 400


def write_report(report: Figures, folder: Path, run: Path | None = None) -> Figures:
    """Returns it as written: with the recipe and curve in `run`, the folder of the run that trained the drafter."""
    report = report | {"verdict": verdict(report)} | ({"run": read_run(run)} if run else {})
    write_json(folder / "report.json", report)
    write_text(folder / "report.html", render(report))
    return report


def read_report(place: Path) -> Figures:
    path = place / "report.json" if place.is_dir() else place
    if not path.is_file():
        raise DistillError(f"There is no report at {path}. `distill run` and `distill eval` write one.")
    report = read_json(path)
    if not report.keys() >= REQUIRED:
        raise DistillError(f"{path} is not a draft-distill report.")
    check_format(report.get("format"), FORMAT, path)
    return report


def check_out(folder: Path) -> None:
    """A report may replace an earlier one of ours, and nothing else."""
    if not (taken := next(path for path in (folder, *folder.parents) if path.exists())).is_dir():
        raise DistillError(f"--out names a folder, but {taken} is a file.")
    if (folder / "report.json").exists() or (folder / "report.html").exists():
        try:
            read_report(folder)
        except DistillError:
            raise DistillError(f"{folder} holds a report that is not draft-distill's. Choose another --out.") from None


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
    return {"recipe": _public(recipe)} | {
        key: spread(line[:-1], CURVE_POINTS) + line[-1:] for key, line in points.items()
    }


def _public(recipe: str) -> str:
    try:
        values = yaml.safe_load(recipe)
        for section, key in PRIVATE.items():
            if values.get(section, {}).get(key):
                values[section][key] = "(left out)"
    except (yaml.YAMLError, AttributeError):  # missing, or edited into something else
        return ""
    return yaml.safe_dump(unplaced(values), sort_keys=False, allow_unicode=True, width=120)


def unplaced(value: Any) -> Any:
    """With absolute paths cut to their last name: the rest tells of the user's account and projects."""
    from distill.target.pretrained import public_name  # torch is slow to import

    if isinstance(value, dict):
        return {unplaced(key): unplaced(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(unplaced, value))
    return public_name(value) if isinstance(value, str) and Path(value).is_absolute() else value


def render(report: Figures) -> str:
    from distill.evaluation.charts import charts  # matplotlib is slow to import

    loader = FileSystemLoader(Path(__file__).parent)
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    page = environment.get_template("page.html")
    return page.render(report=report, summary=summary(report), sheets=sheets(report), charts=charts(report))
