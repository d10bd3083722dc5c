"""Keeps freed host memory for the next step, as CUDA's allocator does on a GPU."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # from <malloc.h>


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, which then faults in and zeroes every page anew."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, -1)
