"""Marks a stretch of a fit among the profiler's events."""

from torch.profiler import record_function

from support.fitting import Task


class Marked(Task):
    """It leaves a "mark" at the start of the step `first_marked`, and at the end of training."""

    first_marked = 1

    def on_train_batch_start(self, batch, index):
        if self.global_step == self.first_marked:
            with record_function("mark"):
                pass

    def on_train_end(self):
        with record_function("mark"):
            pass
