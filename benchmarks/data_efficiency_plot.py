"""The plots of data_efficiency.py."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

# The baseline, its control, and then colours that stay distinct under colour blindness.
_COLOURS = ("#000000", "#999999", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
_AXES = {"tokens": ("Tokens trained on (thousands)", 1e-3), "seconds": ("CPU time in training (s)", 1)}


def plot(curves: dict[str, list[list[dict[str, float]]]], path: Path) -> None:
    """Lines are means over seeds, and bands their range. The first two curves set the aim at the cross-hairs."""
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    panels = dict(zip(_AXES, figure.subplots(1, 2, sharey=True), strict=True))
    for key, panel in panels.items():
        label, scale = _AXES[key]
        for (name, seeds), colour in zip(curves.items(), _COLOURS, strict=False):
            x, loss = (np.array([[point[part] for point in curve] for curve in seeds]) for part in (key, "loss"))
            x = x.mean(0) * scale
            panel.plot(x, loss.mean(0), ".-", color=colour, label=name)
            panel.fill_between(x, loss.min(0), loss.max(0), color=colour, alpha=0.15, linewidth=0)
            if colour == _COLOURS[0]:
                panel.axhline(loss.mean(0)[-1], color=colour, linestyle=":", linewidth=1)
            if colour == _COLOURS[1] and key == "seconds":
                panel.axvline(x[-1], color=colour, linestyle=":", linewidth=1)
        panel.set_xlabel(label)
        panel.set_xlim(left=0)
    panels["tokens"].set_ylabel("Validation loss (nats a token)")
    panels["seconds"].legend(frameon=False, loc="upper right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
