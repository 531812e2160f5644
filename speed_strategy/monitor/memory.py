"""The most memory that this process has used."""

import ctypes
import sys

import torch


def peak_memory(device: torch.device) -> int:
    """In bytes: what torch has allocated on a GPU, or else the process's resident memory."""
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else _peak_resident()


if sys.platform == "win32":

    def _peak_resident() -> int:
        # PROCESS_MEMORY_COUNTERS: two 32-bit fields, and then eight sizes, of which the peak working set is first.
        counters = (ctypes.c_uint64 * 9)()
        this_process = ctypes.c_void_p(-1)
        ctypes.windll.kernel32.K32GetProcessMemoryInfo(this_process, counters, ctypes.sizeof(counters))
        return counters[1]

else:
    import resource

    def _peak_resident() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
