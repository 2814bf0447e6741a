"""A report's tables, for the terminal and for the page. Nothing here imports torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from distill.errors import DistillError
from distill.evaluation.counters import gain
from distill.files import check_format, read_json

Figures = dict[str, Any]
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
NEWER = {"precision": "precision", "tree_nodes": "tree size", "confidence": "confidence"}  # older reports lack these
CONTROLS = dict.fromkeys([*range(10), *range(11, 32), *range(127, 160)], "\ufffd")  # a terminal would obey them


@dataclass(frozen=True)
class Sheet:
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


def sheets(report: Figures) -> dict[str, Sheet]:
    """Those that the report has figures for."""
    sides = {"Drafter": report} | ({"n-gram lookup": report["ngram"]} if "ngram" in report else {})
    made = {"overview": _overview(report, sides)}
    for key, header in (("categories", "Category"), ("contexts", "Context, tokens")):
        if len(report.get(key, ())) > 1:
            rows = [[name, *(_length(side[key].get(name)) for side in sides.values())] for name in report[key]]
            made[key] = Sheet([header, *sides], rows)
    if cost := report.get("cost"):
        made |= {"batches": _batches(cost), "sizes": _sizes(cost, report["precision"] != report["dtype"])}
        made |= {"chains": _chains(cost)} if cost["chains"] else {}
    return made


def _overview(report: Figures, sides: dict[str, Figures]) -> Sheet:
    notes = []
    if tuned := report.get("tuned"):
        notes += [f"Tuning for this machine picked {tuned['shape']}."]
        if "accepted_length" in tuned and tuned["shape"] != report["shape"]:
            sides = sides | {"Tuned" + f" ({tuned['prompts']} prompts)" * (tuned["prompts"] < report["prompts"]): tuned}
    if server := report.get("endpoint"):
        sides = sides | {f"{server['engine']} server": server}
        difference = f"Its accepted length differs from ours by {_gain(server, report)}."
        notes += [f"The server gave {server['tokens_per_second']:.1f} tokens/s.", difference, *server["notes"]]
    cells = {
        "Accepted length [95%]": _length,
        "Accepted at depth 1, 2, …": lambda side: " ".join(f"{share:.0%}" for share in side["acceptance_by_depth"]),
        "Accepted / rounds": lambda side: f"{side['accepted']:,.0f} / {side['rounds']:,.0f}",
        "Speed-up at batch 1": _speedup,
    }
    return Sheet(["", *sides], [[name, *map(cell, sides.values())] for name, cell in cells.items()], " ".join(notes))


def _batches(cost: Figures) -> Sheet:
    rows = [
        [
            str(row["batch"]),
            f"{row['batch'] / row['plain_step_seconds']:,.1f}",
            f"{row['batch'] / row['plain_step_seconds'] * row['speedup']:,.1f}",
            _speedup(row),
            f"{row['break_even_accepted_length']:.2f}",
        ]
        for row in cost["batches"]
    ]
    first, too_large = cost["break_even_batch"], cost["too_large_batch"]
    note = f"Plain decoding has caught up at batch {first}." if first else "Plain decoding is slower at these sizes."
    note += f" Batch {too_large} was not timed, for lack of memory." if too_large else ""
    return Sheet(["Batch", "Plain tokens/s", "With drafts", "Speed-up [95%]", "Break-even length"], rows, note)


def _chains(cost: Figures) -> Sheet:
    rows = [
        [str(row["draft_tokens"]), f"{row['accepted_length']:.2f}", f"{1000 * row['round_seconds']:.1f}", _speedup(row)]
        for row in cost["chains"]
    ]
    best = cost["best_draft_tokens"]
    return Sheet(
        ["Drafted tokens", "Accepted length", "Round, ms", "Speed-up [95%]"],
        rows,
        f"At batch 1 a chain of {best}{', the longest tried,' * (best == len(rows))} is the fastest. "
        "These accepted lengths are estimates, replayed on the measured replies.",
    )


def _sizes(cost: Figures, quantised: bool) -> Sheet:
    kinds = {
        "parameters": ("Parameters", ""),
        "weight_bytes": ("Weights", "B"),
        "kv_bytes_per_token": ("KV cache per token", "B"),
    }
    rows = []
    for key, (name, unit) in kinds.items():
        own, theirs = cost[key]["drafter"], cost[key]["target"]
        rows.append([name, _amount(own, unit), _amount(theirs, unit), f"{own / (own + theirs or 1):.1%}"])
    share, whole = cost["drafting_share"], 1000 * cost["batches"][0]["round_seconds"]
    rows.append(["Round at batch 1", f"{share * whole:.1f} ms", f"{(1 - share) * whole:.1f} ms", f"{share:.1%}"])
    note = ""
    if quantised and cost["weight_bytes"]["target"] >= 2 * cost["parameters"]["target"]:
        note = "This decoder holds the quantised weights expanded. In an engine the drafter's share will be larger."
    return Sheet(["", "Drafter", "Target", "Drafter's share"], rows, note)


def summary(report: Figures) -> str:
    """What was measured."""
    shape = report.get("shape") or f"a chain of {report['draft_tokens']} {report['drafts']} drafts"
    return (
        f"{report['prompts']} prompt{'s' * (report['prompts'] > 1)} ({report['suite']}), {shape}, "
        f"temperature {report['sampling']['temperature']}, {report['method']}."
    )


def print_report(report: Figures) -> None:
    shown = [sheet for key, sheet in sheets(report).items() if key != "contexts"]
    old = f"Speed-up is over this decoder's plain decoding in {report['dtype']} on {report['hardware']}."
    _print(
        f"{report['drafter']} for {report['target']}",
        summary(report),
        *shown,
        "",
        report["verdict"]["text"] if "verdict" in report else old,
    )


def print_comparison(places: Sequence[Path]) -> None:
    first, *_ = reports = [read_report(place) for place in places]
    rows = []
    for place, report in zip(places, reports, strict=True):
        paired = report is not first and report["suite_digest"] == first["suite_digest"]
        rows.append([str(place), _length(report), _gain(report, first) if paired else "-", _speedup(report)])
    stated = [{"precision": report.get("dtype"), "tree_nodes": 0, "confidence": 0} | report for report in reports]
    unlike = [words for key, words in (COMPARABLE | NEWER).items() if any(r[key] != stated[0][key] for r in stated)]
    note = f"Not like for like: the reports differ in {', '.join(unlike)}." if unlike else ""
    _print(Sheet(["Report", "Accepted length [95%]", "Gain over the first", "Speed-up"], rows, note))


def read_report(place: Path) -> Figures:
    path = place / "report.json" if place.is_dir() else place
    if not path.is_file():
        raise DistillError(f"There is no report at {path}. `distill run` and `distill eval` write one.")
    report = read_json(path)
    if not {"accepted_length", "accepted_length_ci", "by_prompt", *COMPARABLE} <= set(report):
        raise DistillError(f"{path} is not a draft-distill report.")
    check_format(report.get("format"), FORMAT, path)
    return report


def _length(figures: Figures | None) -> str:
    if not figures:
        return "-"
    low, high = figures["accepted_length_ci"]
    spread = f"[{low:.2f}, {high:.2f}]" if figures["prompts"] > 1 else "(one prompt)"  # resampling it shows no spread
    return f"{figures['accepted_length']:.2f} {spread}"


def _gain(figures: Figures, over: Figures) -> str:
    return "{:+.2f} [{:+.2f}, {:+.2f}]".format(*gain(figures, over))


def _speedup(figures: Figures) -> str:
    spread = " [{:.2f}, {:.2f}]".format(*figures["speedup_ci"]) if figures.get("speedup_ci") else ""
    return f"{figures['speedup']:.2f}x{spread}" if figures.get("speedup") else "-"


def _amount(count: int, unit: str) -> str:
    power = min(4, (len(str(count)) - 1) // 3)
    return f"{count / 1000**power:.{3 if power else 4}g} {['', 'k', 'M', 'G', 'T'][power]}{unit}".strip()


def _print(*parts: Sheet | str) -> None:
    def text(words: str) -> Text:  # names and categories are the user's
        return Text(words.translate(CONTROLS))

    console = Console(highlight=False)
    for part in parts:
        if isinstance(part, str):
            console.print(text(part))
            continue
        table = Table(*(Column(text(name), overflow="fold") for name in part.headers), box=box.SIMPLE_HEAD)
        table.show_edge = False
        for row in part.rows:
            table.add_row(*map(text, row))
        console.line()
        console.print(table)
        if part.note:
            console.print(text(part.note), style="dim")
