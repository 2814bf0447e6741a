"""The page's charts, as inline SVG. Their colours suit light and dark pages; the page's style sheet inks the text."""

import io
import re
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from distill.evaluation.tables import Figures

BLUE, AMBER, VIOLET, GREY = "#3b82e6", "#d9822b", "#a06cd5", "#8a919c"
MOST_CATEGORIES, LABEL_CHARACTERS = 16, 18
STYLE = {
    "svg.fonttype": "none",  # text stays text, in the browser's fonts
    "text.parse_math": False,  # a category may hold dollar signs
    "font.size": 10,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": GREY,
    "grid.alpha": 0.22,
    "legend.frameon": False,
    "lines.markersize": 5,
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
}


def charts(report: Figures) -> dict[str, Markup]:
    """Those that the report has figures for."""
    sides = [("Drafter", BLUE, report)] + [("n-gram lookup", AMBER, report.get("ngram", {}))] * ("ngram" in report)
    server = [(f"{side['engine']} server", VIOLET, side) for side in [report.get("endpoint")] if side]
    wanted: dict[str, Callable[[Axes], None]] = {"depths": partial(_depths, sides + server)}
    for key in ("categories", "contexts"):
        if len(report.get(key, ())) > 1:
            wanted[key] = partial(_lengths, sides, key)
    cost = report.get("cost", {})
    for key, x, label in (("batches", "batch", "Batch size"), ("chains", "draft_tokens", "Drafted tokens")):
        if len(cost.get(key, ())) > 1:
            wanted[key] = partial(_speedups, cost[key], x, label)
    for key, label in (("accepted_length", "Accepted length"), ("loss", "Loss")):
        if len(points := report.get("run", {}).get(key, ())) > 1:
            wanted[key] = partial(_curve, points, label)
    return {name: _svg(name, draw) for name, draw in wanted.items()}


def _speedups(rows: Sequence[Figures], key: str, label: str, axes: Axes) -> None:
    x, (low, high) = range(len(rows)), np.transpose([row["speedup_ci"] for row in rows])
    axes.axhline(1, color=GREY, linestyle="--", linewidth=1.2, label="Plain decoding")
    axes.fill_between(x, low, high, color=BLUE, alpha=0.18, linewidth=0)
    axes.plot(x, [row["speedup"] for row in rows], "o-", color=BLUE, label="With drafts")
    step = -(-len(rows) // 12)
    axes.set_xticks(x[::step], [str(row[key]) for row in rows[::step]])
    axes.set(xlabel=label, ylabel="Speed-up", ylim=(0, 1.1 * max(1, *high)))


def _depths(sides: Sequence[tuple[str, str, Figures]], axes: Axes) -> None:
    width = 0.76 / len(sides)
    for index, (name, colour, side) in enumerate(sides):
        shares = side["acceptance_by_depth"]
        x = np.arange(1, len(shares) + 1) + width * (index - (len(sides) - 1) / 2)
        axes.bar(x, shares, 0.92 * width, color=colour, label=name)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.grid(False, axis="x")
    axes.set(xlabel="Draft depth", ylabel="Rounds that got this far", ylim=(0, 1))


def _lengths(sides: Sequence[tuple[str, str, Figures]], key: str, axes: Axes) -> None:
    groups = sides[0][2][key]
    largest = sorted(groups, key=lambda name: -groups[name]["prompts"])[:MOST_CATEGORIES]
    names = [name for name in groups if name in largest]
    for index, (label, colour, side) in enumerate(sides):
        found = {y + 0.24 * index - 0.12: side[key][name] for y, name in enumerate(names) if name in side[key]}
        lows, highs = np.reshape([row["accepted_length_ci"] for row in found.values()], (-1, 2)).T
        axes.hlines(list(found), lows, highs, color=colour, alpha=0.45, linewidth=3)
        axes.plot([row["accepted_length"] for row in found.values()], list(found), "o", color=colour, label=label)
    short = [name if len(name) <= LABEL_CHARACTERS else name[: LABEL_CHARACTERS - 1] + "…" for name in names]
    axes.set_yticks(range(len(names)), [" ".join(name.split()) for name in short])
    axes.grid(False, axis="y")
    axes.axvline(1, color=GREY, linestyle="--", linewidth=1.2)
    axes.set(xlabel="Accepted length", ylim=(len(names) - 0.5, -0.5))
    axes.figure.set_figheight(max(2.7, 0.9 + 0.28 * len(names)))  # type: ignore[union-attr]


def _curve(points: Sequence[Sequence[float]], label: str, axes: Axes) -> None:
    axes.plot(*np.transpose(points), "o-" if len(points) < 25 else "-", color=BLUE)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set(xlabel="Step", ylabel=label)


def _svg(name: str, draw: Callable[[Axes], None]) -> Markup:
    settings: Any = ["default", STYLE | {"svg.hashsalt": name}]  # whatever the user's matplotlibrc says
    with style.context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")  # the browser draws them
        size = (3.6, 2.7) if name in ("depths", "categories", "contexts") else (4.2, 2.7)  # three abreast, or two
        figure, file = Figure(size, layout="constrained"), io.StringIO()
        draw(axes := figure.subplots())
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="outside upper right", ncols=2, handlelength=1.4, columnspacing=1.2, borderpad=0)
        unsigned = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        figure.savefig(file, format="svg", transparent=True, metadata=unsigned)
    svg = file.getvalue()  # matplotlib has escaped the text in it
    return Markup(re.sub(r'<g id="\w+\.?\w*"', "<g", svg[svg.index("<svg") :]))  # every chart has the same ids
