"""The C library's heap, which keeps the memory of freed CPU tensors for later ones."""

import ctypes
import sys

# glibc maps larger blocks one by one, and unmaps them when they are freed.
LARGEST_BLOCK = 2**25


def trim() -> None:
    """Give the system what is free. This is for when tensors have gone that no others of their sizes will follow."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)
