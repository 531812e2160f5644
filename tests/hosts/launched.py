"""A user's script for two hosts, whose last rank pulls its host's cable."""

import os
import subprocess
import time
from datetime import timedelta
from pathlib import Path

from support.fitting import Task, fit, speed


class Unlucky(Task):
    def on_train_start(self):
        print(self.trainer.strategy.runtime.engine.cpu_runtime.cores.description, flush=True)

    def on_before_backward(self, loss):
        if self.global_step == 3 and self.global_rank == self.trainer.world_size - 1:
            Path("cut").touch()
            subprocess.run(["ip", "link", "set", "cable", "down"], check=True)


if __name__ == "__main__":
    # On a busy machine the ranks take longer than the timeout to start.
    Path(f"ready-{os.environ['RANK']}").touch()
    while len(list(Path().glob("ready-*"))) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.1)
    fit(Unlucky(), speed(timeout=timedelta(seconds=10)), devices=int(os.environ["LOCAL_WORLD_SIZE"]), num_nodes=2)
