"""Trains a small Llama with each data-efficiency technique, and compares validation loss by tokens and by time.

Each technique gets about two thirds of its baseline's time, and so does the baseline once more, as a control.
Finished seeds are kept in the output folder, and a second call does only the others.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from data_efficiency_plot import plot
from data_efficiency_run import Data, Setting, prepare, train

_FORK = multiprocessing.get_context("fork")
_WARMUP = {"schedule": {"values": [64, 128, 512], "until": [290, 442]}}
# The first of each kind of data is its baseline.
CONTENDERS = {
    "Baseline": Setting(steps=480, batch_size=2, lr=3e-3),
    "Baseline, shorter": Setting(steps=320, batch_size=2, lr=3e-3),
    "Curriculum": Setting(
        steps=305,
        batch_size=2,
        lr=3e-3,
        curriculum={"by_percentile": {"vocab_rarity": {"start": 20, "end": 100, "steps": 150}}},
    ),
    "Length warm-up": Setting(steps=460, batch_size=8, lr=4e-3, warmup=_WARMUP),
    "Token dropping": Setting(
        steps=410,
        batch_size=2,
        lr=3e-3,
        dropping={"schedule": {"values": [64, 128, 256, 512], "until": [250, 330, 385]}},
    ),
    "Warm-up and dropping": Setting(
        steps=460,
        batch_size=8,
        lr=4e-3,
        warmup=_WARMUP,
        dropping={"schedule": {"values": [32, 64, 256, 512], "until": [290, 442, 452]}},
    ),
    "Padded": Setting(data="paragraphs", steps=560, batch_size=8, lr=3e-3),
    "Padded, shorter": Setting(data="paragraphs", steps=373, batch_size=8, lr=3e-3),
    "Token budget": Setting(data="paragraphs", steps=480, batch_size=8, lr=3e-3, budget={"max_tokens": 768}),
}


class Turns:
    """Lets the runs work in rotation, `lanes` at a time, so that a machine whose speed drifts slows all alike."""

    def __init__(self, runs: int, lanes: int) -> None:
        self._runs, self._lanes = runs, lanes
        self._ended, self._changed = _FORK.RawValue("i", 0), _FORK.Condition()

    def wait(self, place: int) -> None:
        self._turn = place
        with self._changed:
            self._changed.wait_for(lambda: self._turn < self._ended.value + self._lanes)

    def end(self) -> None:
        with self._changed:
            self._ended.value += 1
            self._changed.notify_all()

    def give_way(self) -> None:
        self.end()
        self.wait(self._turn + self._runs)


# What the forked runs inherit.
_data: dict[str, Data] = {}
_turns: Turns


def _run(job: tuple[int, tuple[str, int]]) -> dict[str, Any]:
    place, (name, seed) = job
    setting = CONTENDERS[name]
    data = _data[setting.data]
    _turns.wait(place)
    points = train(setting, data, seed, _turns.give_way)
    _turns.end()
    if setting.curriculum or setting.budget:
        points = [point | {"seconds": point["seconds"] + data.analysis_seconds} for point in points]
    return {"name": name, "seed": seed, "setting": asdict(setting), "points": points}


def run_together(jobs: Sequence[tuple[str, int]], lanes: int, results: Path) -> None:
    global _turns
    _turns = Turns(len(jobs), lanes)
    with _FORK.Pool(len(jobs)) as pool:
        for run in pool.imap_unordered(_run, enumerate(jobs)):
            last = run["points"][-1]
            print(f"{run['name']}, seed {run['seed']}: {last['loss']:.3f} in {last['seconds']:.1f} s", flush=True)
            if last["seconds"] > 1.1 * last["cpu_seconds"]:
                print(f"  It ran for only {last['cpu_seconds']:.1f} s of those. Is the machine busy?", flush=True)
            with results.open("a", encoding="utf-8") as file:
                print(json.dumps(run), file=file)


def finished(results: Path) -> dict[tuple[str, int], list[dict[str, float]]]:
    """The curves of the stored runs whose settings are still those above."""
    runs = map(json.loads, results.read_text(encoding="utf-8").splitlines()) if results.exists() else ()
    settings = {name: asdict(setting) for name, setting in CONTENDERS.items()}
    return {(run["name"], run["seed"]): run["points"] for run in runs if run["setting"] == settings.get(run["name"])}


def print_table(curves: dict[str, list[list[dict[str, float]]]]) -> None:
    print("\n| Run | Steps | Tokens | Time (s) | Of the baseline's | Final loss | Against the baseline, by seed |")
    print("|---|---|---|---|---|---|---|")
    ends = {name: [curve[-1] for curve in seeds] for name, seeds in curves.items()}
    baseline = next(iter(ends.values()))
    for name, own in ends.items():
        tokens, seconds, loss = (statistics.mean(end[key] for end in own) for key in ("tokens", "seconds", "loss"))
        share = seconds / statistics.mean(end["seconds"] for end in baseline)
        gaps = ", ".join(f"{end['loss'] - base['loss']:+.3f}" for end, base in zip(own, baseline, strict=True))
        cells = [name, CONTENDERS[name].steps, f"{tokens:,.0f}", f"{seconds:.1f}", f"{share:.2f}", f"{loss:.3f}"]
        print(f"| {' | '.join(map(str, cells))} | {'' if own is baseline else gaps} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help='gzipped JSON lines, each a document as {"text": ...}')
    parser.add_argument("--out", type=Path, default=Path("runs/data-efficiency"), help="for results and plots")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--processes", type=int, default=2, help="runs at a time, each on one thread")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    results = options.out / "results.jsonl"

    done = finished(results)
    if seeds := [seed for seed in options.seeds if any((name, seed) not in done for name in CONTENDERS)]:
        with tempfile.TemporaryDirectory() as folder:
            _data.update(prepare(options.corpus, Path(folder)))
            # Whatever is loaded at first use mustn't count against the runs.
            packed = _data["packed"]
            train(replace(CONTENDERS["Baseline"], steps=2), replace(packed, validation=[packed.train[:1]]), seed=0)
            for seed in seeds:
                run_together([(name, seed) for name in CONTENDERS], options.processes, results)
    done = finished(results)
    for data in dict.fromkeys(setting.data for setting in CONTENDERS.values()):
        names = [name for name, setting in CONTENDERS.items() if setting.data == data]
        curves = {name: [done[name, seed] for seed in options.seeds] for name in names}
        print_table(curves)
        plot(curves, options.out / f"data-efficiency-{data}.svg")


if __name__ == "__main__":
    main()
