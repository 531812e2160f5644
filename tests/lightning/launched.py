"""A user's script, for the launchers to start: launched.py OUTPUT START_METHOD [die]"""

import os
import signal
import sys
from pathlib import Path

import torch
from support.fitting import Task, fit, speed


class Dies(Task):
    def on_before_backward(self, loss):
        if self.global_step == 2 and self.global_rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    output, start_method, *die = sys.argv[1:]
    task = Dies() if die else Task()
    fit(task, speed(start_method=start_method), devices=2, precision="bf16-mixed", max_steps=5)
    torch.save(task.state_dict(), Path(output, f"{task.global_rank}.pt"))
