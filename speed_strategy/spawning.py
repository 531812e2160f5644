"""What a tensor needs that is made only to be pickled for a process that is being spawned."""

from multiprocessing.context import get_spawning_popen

from torch import Tensor


def keep_for_spawned_process(tensor: Tensor) -> None:
    """torch sends its memory as a file descriptor, which must still be open when the process starts."""
    if (process := get_spawning_popen()) is not None:
        vars(process).setdefault("_speed_tensors", []).append(tensor)
