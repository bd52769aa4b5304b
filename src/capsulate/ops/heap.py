"""Keeping the memory of one step for the next.

glibc hands a freed heap back to the system, so each step would fault the same pages in again.
"""

import ctypes
import os
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@cache
def keep_freed_memory() -> None:
    """Reuse blocks of up to 32 MB, and keep up to 1 GB of them, unless the user has tuned the allocator."""
    has_tunable = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    tuned = has_tunable or any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
