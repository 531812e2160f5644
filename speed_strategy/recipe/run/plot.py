"""Plots as SVG: loss and throughput against the step, and the histograms of an analysis."""

import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from speed_strategy.recipe.run.best import loss_among
from speed_strategy.recipe.text import printable

_MOST_POINTS = 650
_BLUE, _ORANGE = "#0072b2", "#d55e00"


def draw(title: str, rows: Mapping[int, Mapping[str, float]], max_steps: int) -> str:
    held_out = loss_among(name for row in rows.values() for name in row) or ""
    loss, validation, speed = (_series(rows, name) for name in ("loss", held_out, "tokens_per_second"))
    with _drawing(title, svg := io.StringIO(), figsize=(8, 6)) as figure:
        upper, lower = figure.subplots(2, sharex=True, height_ratios=(2, 1))
        upper.plot(*loss, ".-", color=_BLUE, markersize=3, label="training", gid="loss")
        if validation[0]:
            upper.plot(*validation, "o", color=_ORANGE, label="validation", gid="validation")
            upper.legend(loc="upper right")
        upper.set(ylabel="Loss")
        lower.plot(*speed, ".-", color=_BLUE, markersize=3, gid="speed")
        lower.set(xlabel="Step", ylabel="Tokens a second", xlim=(0, 1.02 * max_steps), ylim=(0, None))
        lower.xaxis.set_major_locator(MaxNLocator(integer=True))
    return svg.getvalue()


def draw_histograms(title: str, histograms: Mapping[str, tuple[Sequence[str], Sequence[int]]]) -> str:
    """Each metric has its bins' labels and counts."""
    heights = [len(labels) + 3 for labels, _ in histograms.values()]
    with _drawing(title, svg := io.StringIO(), figsize=(8, 0.5 + sum(heights) / 4), layout="constrained") as figure:
        panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        for axes, (name, (labels, counts)) in zip(panels, histograms.items(), strict=True):
            drawn = axes.barh(range(len(labels)), counts, color=_BLUE)
            axes.bar_label(drawn, [f"{count:,}" for count in counts], padding=3)
            axes.set_yticks(range(len(labels)), labels)
            axes.set(title=name, xticks=[], xmargin=0.15, gid=name)
            axes.invert_yaxis()
    return svg.getvalue()


@contextmanager
def _drawing(title: str, svg: io.StringIO, **options: Any) -> Iterator[Figure]:
    # Text stays text in the file, so the viewer's fonts draw the characters that matplotlib's lack.
    with matplotlib.rc_context({"svg.fonttype": "none", "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph|Matplotlib currently does not support")
        figure = Figure(**options)
        figure.suptitle(printable(title, "utf-8"), parse_math=False)
        yield figure
        figure.savefig(svg, format="svg")


def _series(rows: Mapping[int, Mapping[str, float]], name: str) -> tuple[list[float], list[float]]:
    """Steps and values. With more than there are pixels for, each is the mean of some neighbours."""
    steps = [step for step, row in rows.items() if math.isfinite(row.get(name, math.nan))]
    size = max(math.ceil(len(steps) / _MOST_POINTS), 1)
    groups = [steps[start : start + size] for start in range(0, len(steps), size)]
    return [fmean(group) for group in groups], [fmean(rows[step][name] for step in group) for group in groups]
