"""A user's script, for the launchers to start: launched.py OUTPUT popen|notebook [die]"""

import os
import signal
import sys
from pathlib import Path

import torch

if "notebook" in sys.argv:
    sys.ps1 = ">>> "

from support.fitting import Task, fit, speed


class InNotebook(Task):
    """Uses two threads before the ranks are forked, and in each of them."""

    def __init__(self):
        super().__init__()
        self.on_fit_start()

    def on_fit_start(self):
        torch.set_num_threads(2)
        torch.ones(2**20).sin()
        torch.set_num_threads(1)


class Dies(Task):
    def on_before_backward(self, loss):
        if self.global_step == 2 and self.global_rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    output, place, *die = sys.argv[1:]
    task = Dies() if die else InNotebook() if place == "notebook" else Task()
    fit(task, speed(), devices=2, precision="bf16-mixed", max_steps=5)
    torch.save(task.state_dict(), Path(output, f"{task.global_rank}.pt"))
