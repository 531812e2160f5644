"""The functions that the preloaded library has for Python. Each call releases Python's lock."""

import ctypes
import functools
import os
import sys
from ctypes import c_bool, c_char_p, c_double, c_int, c_size_t, c_uint, c_uint64, c_void_p

# Each function's result, and then its parameters.
_SIGNATURES = {
    "simulator_finish": [None],
    "simulator_sleep": [None, c_int, c_void_p, c_double],
    "simulator_launch": [None, c_int, c_void_p, c_char_p, c_void_p, c_uint, c_uint, c_void_p, c_void_p],
    "simulator_record": [None, c_bool],
    "simulator_launches": [c_uint64],
    "simulator_log_length": [c_size_t],
    "simulator_log_entry": [c_char_p, c_size_t],
    "simulator_swap_lazy_loading": [c_bool, c_bool],
    "simulator_load_kernel": [None, c_int],
    "simulator_stall_stream": [c_void_p, c_int, c_void_p],
    "simulator_stall_collectives": [c_void_p],
    "simulator_release": [None, c_void_p],
}


@functools.cache
def is_loaded() -> bool:
    return sys.platform == "linux" and hasattr(ctypes.CDLL(None), "simulator_finish")


def runs_kernels() -> bool:
    return bool(os.environ["SPEED_SIMULATOR_ATEN"])


@functools.cache
def library() -> ctypes.CDLL:
    if not is_loaded():
        raise RuntimeError("This needs the simulated GPU. Start the program with tests/gpu/simulate.py.")
    loaded = ctypes.CDLL(None)
    for name, (result, *parameters) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, parameters
    return loaded
