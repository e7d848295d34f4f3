"""Draws the CPU benchmark's results as an SVG. The same results give the same bytes."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from cases import DENSE, GGML, INT4, NATIVE, ORT
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator
from results import Comparison, Results

# Mid tones on no background, which read on light and dark pages alike.
_INK = "#7d8590"
_COLORS = ["#3987e5", "#e0712c", "#1fa37a", "#d6538f", "#9a77e0", "#b8930f", "#22a5c4"]
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "jaxq",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": matplotlib.cycler(color=_COLORS),
    "legend.frameon": False,
    "grid.alpha": 0.2,
    **dict.fromkeys(["text.color", "axes.edgecolor", "axes.labelcolor", "grid.color"], _INK),
    **dict.fromkeys(["xtick.color", "ytick.color"], _INK),
}
_EVEN = {"color": _INK, "linestyle": "--", "linewidth": 1.2}
_BESIDE = {"loc": "center left", "bbox_to_anchor": (1, 0.5)}


def _ratio_axis(axes: Axes, title: str) -> None:
    axes.set_title(title)
    axes.set_yscale("log", base=2)
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, 0.9), max(high, 2.2))
    axes.yaxis.set_major_locator(LogLocator(2, (1, 1.5) if high < 8 * low else (1,), numticks=20))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}x"))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.grid(axis="y")


def _by_rows(axes: Axes, comparisons: Sequence[Comparison], title: str) -> None:
    """A line per shape, through the worse of the group sizes."""
    lines: dict[str, dict[int, float]] = {}
    for c in comparisons:
        line = lines.setdefault(c.shape, {})
        line[c.rows] = min(c.ratio, line.get(c.rows, c.ratio))
    for shape, line in lines.items():
        axes.plot(*zip(*sorted(line.items()), strict=True), ".-", linewidth=1.3, label=shape)
    axes.axhline(1, **_EVEN)
    axes.set_xscale("log", base=2)
    counts = sorted({c.rows for c in comparisons})
    axes.set_xticks(counts, list(map(str, counts)))
    axes.set_xlabel("rows (each point is the worse group size)")
    _ratio_axis(axes, title)


def _by_format(axes: Axes, comparisons: Sequence[Comparison]) -> None:
    shape = max(comparisons, key=lambda c: c.depth * c.columns).shape
    comparisons = [c for c in comparisons if c.shape == shape]
    names = list(dict.fromkeys(c.case for c in comparisons))
    series = [("int8", GGML, "o"), ("float", DENSE, "^")]
    for index, (activations, against, marker) in enumerate(series):
        chosen = [c for c in comparisons if (c.activations, c.against) == (activations, against)]
        if chosen:
            places = [names.index(c.case) + (index - 0.5) / 6 for c in chosen]
            label = f"{activations} activations,\nover {against}"
            style = {"color": _COLORS[index], "markersize": 5, "label": label}
            axes.plot(places, [c.ratio for c in chosen], marker, **style)
    axes.axhline(1, **_EVEN)
    axes.set_xticks(range(len(names)), names, rotation=35, ha="right", rotation_mode="anchor")
    axes.legend(**_BESIDE)
    _ratio_axis(axes, f"Other formats at one row of {shape}")


def draw(results: Results, path: Path) -> None:
    int4 = {case.name for case in INT4}
    panels = {
        title: chosen
        for against, title in {
            NATIVE: "int4, int8 activations: over the best native",
            ORT: "int4, float activations: over ONNX Runtime",
        }.items()
        if (chosen := [c for c in results.comparisons if c.case in int4 and c.against == against])
    }
    others = [c for c in results.comparisons if c.case not in int4 and c.rows == 1]
    if not panels and not others:
        raise SystemExit("Nothing to chart: it needs int4 with a peer, or another format at 1 row")
    with matplotlib.rc_context(STYLE):
        height = bool(panels) + bool(others)
        figure = Figure((9, 0.2 + 3 * height), layout="constrained")
        parts = figure.subfigures(height, squeeze=False, facecolor="none")[:, 0]
        if panels:
            row = parts[0].subplots(1, len(panels), squeeze=False)[0]
            for axes, (title, chosen) in zip(row, panels.items(), strict=True):
                _by_rows(axes, chosen, title)
            row[-1].legend(**_BESIDE)
        if others:
            _by_format(parts[-1].subplots(), others)
        figure.supxlabel(results.machine, fontsize=8)
        figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})
