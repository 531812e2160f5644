"""Marks a stretch of a fit among the profiler's events, and finds its peak of tensor memory."""

from operator import attrgetter

from torch.profiler import record_function
from torch.profiler._utils import traverse_dfs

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


def marked_peak(profiler):
    """The most bytes that were live between the first mark and the last, of those allocated under this profiler.

    A profiler also reports the freeing of blocks that an earlier one saw, so blocks are told apart by their address.
    """
    tree = profiler.profiler.kineto_results.experimental_event_tree()
    events = sorted(traverse_dfs(tree), key=attrgetter("start_time_ns"))
    first, *_, last = (event.start_time_ns for event in events if event.name == "mark")
    blocks, live, peak = {}, 0, 0
    for event in events:
        if event.name == "[memory]" and event.start_time_ns < last:
            before, block = live, event.extra_fields
            live -= blocks.pop(block.ptr, 0)
            if block.alloc_size > 0:
                blocks[block.ptr] = block.alloc_size
                live += block.alloc_size
            if event.start_time_ns > first:
                peak = max(peak, before, live)
    return peak
