"""Does the runs of data_efficiency.py and packing.py side by side, and stores their curves."""

import argparse
import json
import multiprocessing
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from data_efficiency_run import Data, Point, Setting, prepare, train

_FORK = multiprocessing.get_context("fork")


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


def _run(place: int, setting: Setting, seed: int, validations: int) -> list[Point]:
    _turns.wait(place)
    points = train(setting, _data[setting.data], seed, validations, _turns.give_way)
    _turns.end()
    return points


def argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("corpus", type=Path, help='gzipped JSON lines, each a document as {"text": ...}')
    parser.add_argument("--out", type=Path, default=Path("runs/data-efficiency"), help="for results and plots")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--processes", type=int, default=2, help="runs at a time, each on one thread")
    return parser


class Pool:
    def __init__(self, options: argparse.Namespace) -> None:
        options.out.mkdir(parents=True, exist_ok=True)
        self._options, self._results = options, options.out / "curves.jsonl"
        self._analyses = tempfile.TemporaryDirectory()
        lines = self._results.read_text(encoding="utf-8").splitlines() if self._results.exists() else []
        self._curves = {json.dumps(run): points for run, points in map(json.loads, lines)}

    def data(self, name: str) -> Data:
        if not _data:
            _data.update(prepare(self._options.corpus, Path(self._analyses.name)))
        return _data[name]

    def curves(self, settings: Sequence[Setting], seed: int, validations: int = 1) -> list[list[Point]]:
        """Only the runs that aren't stored are done."""
        global _turns
        keys = [json.dumps([asdict(setting), seed, validations]) for setting in settings]
        if missing := {key: setting for key, setting in zip(keys, settings, strict=True) if key not in self._curves}:
            for setting in missing.values():
                # Whatever is loaded at first use mustn't count against the runs. This also makes the analyses.
                train(replace(setting, limit=0), self.data(setting.data), seed, validations=0)
            _turns = Turns(len(missing), self._options.processes)
            jobs = [(place, setting, seed, validations) for place, setting in enumerate(missing.values())]
            with _FORK.Pool(len(jobs)) as pool:
                self._curves.update(zip(missing, pool.starmap(_run, jobs), strict=True))
            with self._results.open("a", encoding="utf-8") as file:
                file.writelines(f"[{key}, {json.dumps(self._curves[key])}]\n" for key in missing)
        return [self._curves[key] for key in keys]
