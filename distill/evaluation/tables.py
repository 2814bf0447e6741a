"""Reports on the terminal. Nothing here imports torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from distill.errors import DistillError
from distill.evaluation.counters import gain
from distill.files import check_format, read_json

FORMAT = 1
COMPARABLE = {  # conditions that change accepted length, whatever the drafter
    "target": "target",
    "suite_digest": "prompts",
    "sampling": "sampler",
    "draft_tokens": "draft length",
    "drafts": "way of drafting",
    "max_new_tokens": "reply length",
    "method": "method",
}


def print_report(report: dict[str, Any]) -> None:
    both = report, report.get("ngram")
    table = _table("", "Drafter", "n-gram lookup")
    table.add_row("Accepted length [95%]", *(_interval(side) for side in both))
    if len(categories := report.get("categories", {})) > 1:
        for name in categories:
            table.add_row(f"  {name}", *(_interval(side and side["categories"][name]) for side in both))
    table.add_row("Accepted at depth 1, 2, …", *(_depths(side) for side in both))
    table.add_row("Accepted / rounds", *(f"{s['accepted']:,.0f} / {s['rounds']:,.0f}" if s else "-" for s in both))
    table.add_row("Speed-up at batch 1", *(_speedup(side) for side in both))
    _print(
        f"{report['drafter']} for {report['target']}",
        table,
        f"{report['prompts']} prompts ({report['suite']}), {report['draft_tokens']} {report['drafts']} drafts, "
        f"temperature {report['sampling']['temperature']}, {report['method']}. Speed-up is over this decoder's plain "
        f"decoding in {report['dtype']} on {report['hardware']}.",
    )


def print_comparison(places: Sequence[Path]) -> None:
    reports = [read_report(place) for place in places]
    table = _table("Report", "Accepted length [95%]", "Gain over the first", "Speed-up")
    for place, report in zip(places, reports, strict=True):
        paired = report is not reports[0] and report["suite_digest"] == reports[0]["suite_digest"]
        difference = "{:+.2f} [{:+.2f}, {:+.2f}]".format(*gain(report, reports[0])) if paired else "-"
        table.add_row(str(place), _interval(report), difference, _speedup(report))
    unlike = [words for key, words in COMPARABLE.items() if any(r[key] != reports[0][key] for r in reports)]
    _print(table, *([f"Not like for like: the reports differ in {', '.join(unlike)}."] if unlike else []))


def read_report(place: Path) -> dict[str, Any]:
    path = place / "report.json" if place.is_dir() else place
    if not path.is_file():
        raise DistillError(f"There is no report at {path}. `distill run` and `distill eval` write one.")
    report = read_json(path)
    if not {"accepted_length", "accepted_length_ci", "by_prompt", *COMPARABLE} <= set(report):
        raise DistillError(f"{path} is not a draft-distill report.")
    check_format(report.get("format"), FORMAT, path)
    return report


def _interval(figures: dict[str, Any] | None) -> str:
    if not figures:
        return "-"
    low, high = figures["accepted_length_ci"]
    spread = f"[{low:.2f}, {high:.2f}]" if figures["prompts"] > 1 else "(one prompt)"  # resampling it shows no spread
    return f"{figures['accepted_length']:.2f} {spread}"


def _depths(figures: dict[str, Any] | None) -> str:
    return " ".join(f"{share:.0%}" for share in figures["acceptance_by_depth"]) if figures else "-"


def _speedup(figures: dict[str, Any] | None) -> str:
    return f"{figures['speedup']:.2f}x" if figures and figures.get("speedup") else "-"


def _table(*headers: str) -> Table:
    return Table(*(Column(header, overflow="fold") for header in headers), box=box.SIMPLE_HEAD)


def _print(*parts: Any) -> None:
    console = Console(markup=False, highlight=False, emoji=False)  # names and categories are the user's text
    for part in parts:
        console.print(part)
