"""Loss and throughput against the step, as SVG."""

import io
import math
import warnings
from collections.abc import Mapping
from statistics import fmean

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
    # Text stays text in the file, so the viewer's fonts draw the characters that matplotlib's lack.
    with matplotlib.rc_context({"svg.fonttype": "none", "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph|Matplotlib currently does not support")
        figure = Figure(figsize=(8, 6))
        figure.suptitle(printable(title, "utf-8"), parse_math=False)
        upper, lower = figure.subplots(2, sharex=True, height_ratios=(2, 1))
        upper.plot(*loss, ".-", color=_BLUE, markersize=3, label="training", gid="loss")
        if validation[0]:
            upper.plot(*validation, "o", color=_ORANGE, label="validation", gid="validation")
            upper.legend(loc="upper right")
        upper.set(ylabel="Loss")
        lower.plot(*speed, ".-", color=_BLUE, markersize=3, gid="speed")
        lower.set(xlabel="Step", ylabel="Tokens a second", xlim=(0, 1.02 * max_steps), ylim=(0, None))
        lower.xaxis.set_major_locator(MaxNLocator(integer=True))
        figure.savefig(svg := io.StringIO(), format="svg")
    return svg.getvalue()


def _series(rows: Mapping[int, Mapping[str, float]], name: str) -> tuple[list[float], list[float]]:
    """Steps and values. With more than there are pixels for, each is the mean of some neighbours."""
    steps = [step for step, row in rows.items() if math.isfinite(row.get(name, math.nan))]
    size = max(math.ceil(len(steps) / _MOST_POINTS), 1)
    groups = [steps[start : start + size] for start in range(0, len(steps), size)]
    return [fmean(group) for group in groups], [fmean(rows[step][name] for step in group) for group in groups]
