"""A report's tables, for the terminal and for the page. Nothing here imports torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from distill.evaluation.counters import gain

Figures = dict[str, Any]
COMPARABLE = {  # conditions that change the figures, whatever the drafter
    "target": "target",
    "target_weights": "the target's weights",
    "suite_digest": "prompts",
    "chat_digest": "system prompt or template arguments",
    "sampling": "sampler",
    "draft_tokens": "draft length",
    "drafts": "way of drafting",
    "verification": "verification rule",
    "tree_nodes": "tree size",
    "lookup": "lookup in trees",
    "confidence": "confidence",
    "max_new_tokens": "reply length",
    "method": "method",
    "precision": "precision",
    "hardware": "hardware",
}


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
    return (
        f"{report['prompts']} prompt{'s' * (report['prompts'] > 1)} ({report['suite']}), {report['shape']}, "
        f"temperature {report['sampling']['temperature']}, {report['method']}."
    )


def comparison(names: Sequence[str], reports: Sequence[Figures]) -> Sheet:
    first, rows = reports[0], []
    for name, report in zip(names, reports, strict=True):
        paired = report is not first and report["suite_digest"] == first["suite_digest"]
        rows.append([name, _length(report), _gain(report, first) if paired else "-", _speedup(report)])
    stated = list(map(_conditions, reports))
    values = {words: [report[key] for report in stated if key in report] for key, words in COMPARABLE.items()}
    unlike = [words for words, found in values.items() if any(value != found[0] for value in found)]
    note = f"Not like for like: the reports differ in {', '.join(unlike)}." if unlike else ""
    return Sheet(["Report", "Accepted length [95%]", "Gain over the first", "Speed-up"], rows, note)


def _conditions(report: Figures) -> Figures:
    """Release 0.1 drafted only chains, quantised no target, and gave the whole path of one in a folder."""
    implied = {"precision": report.get("dtype"), "tree_nodes": 0, "confidence": 0}
    return implied | report | {"target": report["target"].rpartition("/")[2]}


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
