"""Kills a random rank at a random moment of a save, again and again, resuming from `last` each time.

After each kill, every checkpoint in the folder must be bit for bit an unbroken run's at that step, and `last.ckpt`
must be no older than the last save that had ended.
"""

import argparse
import hashlib
import json
import logging
import os
import random
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from checkpoint_ranks import KINDS, Task, context, fit, run, started
from lightning.pytorch.callbacks import ModelCheckpoint

from speed_strategy.checkpoint import storage
from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.sharded.writing import Save

MODEL = 4, 512


def digest(weights: dict[str, torch.Tensor], optimizer: dict[str, Any]) -> str:
    state = [each[name] for _, each in sorted(optimizer["state"].items()) for name in sorted(each)]
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in [*weights.values(), *state])).hexdigest()


def train_and_save(kind: str, folder: str, saving: Any, ended: Any) -> None:
    """The first rank counts the saves under way, and those of `last.ckpt` that have ended."""

    def watched(write: Any, target_of: Any) -> Any:
        def watch(*arguments: Any) -> None:
            saving.value = True
            write(*arguments)
            saving.value = False
            ended.value += target_of(*arguments).name == "last.ckpt"

        return watch

    if os.environ["LOCAL_RANK"] == "0":
        Save.write = watched(Save.write, lambda save, *_: save.target)  # type: ignore[method-assign]
        storage.save_file = watched(storage.save_file, lambda _, target: target)
    logging.disable()
    keeper = ModelCheckpoint(folder, every_n_train_steps=1, save_last=True, enable_version_counter=False)
    try:
        fit(Task(*MODEL), kind, 10**4, [keeper], resume="last")
    except RuntimeError:
        os._exit(1)  # The other rank has been killed.


def train_unbroken(steps: int, out: str) -> None:
    class Digests(pl.Callback):
        def on_train_batch_end(self, trainer: pl.Trainer, task: pl.LightningModule, *_: Any) -> None:
            if trainer.is_global_zero:
                digests.append(digest(task.state_dict(), trainer.optimizers[0].state_dict()))
                Path(out).write_text(json.dumps(digests))

    digests: list[str] = []
    fit(Task(*MODEL), "single", steps, [Digests()])


def kill_once(kind: str, folder: Path, rng: random.Random) -> int:
    """Returns how many saves of `last.ckpt` had ended."""
    saving, ended = context.RawValue("b", False), context.RawValue("i", 0)
    with started(train_and_save, kind, str(folder), saving, ended) as ranks:
        while not ended.value and all(process.is_alive() for process in ranks):
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.3))
        # Drawing again, rather than waiting for the next save, favours no part of one.
        while not saving.value:
            if not all(process.is_alive() for process in ranks):
                raise SystemExit(f"The {kind} run could not resume.")
            time.sleep(rng.uniform(0, 0.3))
        rng.choice(ranks).kill()
        for process in ranks:
            process.join(rng.choice([0, 1]))  # The other rank is killed too, at once or later.
    return ended.value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="shared among the kinds of checkpoint")
    options, rng = parser.parse_args(), random.Random(0)
    found: list[tuple[str, int, str]] = []
    kills, lost, latest = Counter[str](), Counter[str](), Counter[str]()
    with tempfile.TemporaryDirectory() as root:
        for number in range(options.kills):
            kind = [*KINDS][number % len(KINDS)]
            due = latest[kind] + kill_once(kind, Path(root, kind), rng)
            for path in Path(root, kind).glob("*.ckpt"):
                saved = storage.load(Location.of(path), weights_only=True)
                found.append((kind, saved["global_step"], digest(saved["state_dict"], saved["optimizer_states"][0])))
                if path.name == "last.ckpt":
                    latest[kind] = saved["global_step"]
            kills[kind] += 1
            lost[kind] += latest[kind] < due
        run(train_unbroken, max(step for _, step, _ in found), out := f"{root}/digests.json")
        expected = json.loads(Path(out).read_text())
    print("| Kind | Kills | Steps reached | Checkpoints read | Wrong | Ended saves lost |\n|---|---|---|---|---|---|")
    for kind in KINDS:
        wrong = [expected[step - 1] != value for each, step, value in found if each == kind]
        print(f"| {kind} | {kills[kind]} | {latest[kind]} | {len(wrong)} | {sum(wrong)} | {lost[kind]} |")


if __name__ == "__main__":
    main()
