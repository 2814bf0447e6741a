"""Accepted length against training time, as an SVG."""

from pathlib import Path


def draw(curves: dict[str, list[dict]], ours: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((7, 3.8), layout="constrained")
    axes = figure.subplots()
    others = iter(["#d55e00", "#666666"])
    for name, points in curves.items():
        colour = "#0072b2" if name == ours else next(others)
        minutes, lengths = [p["seconds"] / 60 for p in points], [p["accepted_length"] for p in points]
        axes.plot(minutes, lengths, "o-", color=colour, markersize=4)
        axes.annotate(name, (minutes[-1], lengths[-1]), (0, 7), textcoords="offset points", ha="center", color=colour)
    best = max(p["accepted_length"] for name, points in curves.items() if name != ours for p in points)
    axes.axhline(best, color="#999999", linewidth=0.8, linestyle=":")
    axes.margins(0.15, 0.1)
    axes.set(xlabel="Training time (minutes of one core)", ylabel="Accepted length, 3 drafts", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
