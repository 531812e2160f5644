"""Draws the results that gpu_step.py has written with --json.

python benchmarks/gpu_step_plot.py results.json [more.json ...] --out docs/gpu-step.svg
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

_OURS, _PEERS = "#0072b2", "#999999"


def read(paths: list[Path]) -> dict[str, dict[str, Any]]:
    """The measured contenders of each workload."""
    workloads: dict[str, dict[str, Any]] = defaultdict(dict)
    for path in paths:
        for workload, results in json.loads(path.read_text("utf-8"))["workloads"].items():
            workloads[workload] |= {name: each for name, each in results.items() if each["outcome"] == "measured"}
    return {workload: results for workload, results in workloads.items() if results}


def plot(workloads: dict[str, dict[str, Any]], path: Path) -> None:
    heights = [len(results) + 1 for results in workloads.values()]
    figure = Figure(figsize=(9, 0.8 + 0.27 * sum(heights)), layout="constrained")
    rows = figure.subplots(len(workloads), 2, sharey="row", squeeze=False, height_ratios=heights, width_ratios=(3, 2))
    for (workload, results), (speed, memory) in zip(workloads.items(), rows, strict=True):
        names = sorted(results, key=lambda name: results[name]["rate"])
        colours = [_OURS if name.startswith("speed") else _PEERS for name in names]
        for panel, key, unit, title in (
            (speed, "rate", 1e3, f"{workload}: thousands of tokens a second"),
            (memory, "peak", 2**30, "Peak memory (GiB)"),
        ):
            bars = panel.barh(names, [results[name][key] / unit for name in names], color=colours)
            panel.bar_label(bars, fmt="%.1f", padding=3)
            panel.set_title(title, loc="left", fontsize="medium")
            panel.set_xticks([])
            panel.margins(x=0.12)
            panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(", ".join({each["device"] for results in workloads.values() for each in results.values()}))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    if not (measured := read(options.results)):
        parser.error("these files hold no measured contender")
    plot(measured, options.out)
