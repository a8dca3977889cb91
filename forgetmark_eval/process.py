"""Settings for a whole process. Only a command line calls these: a library leaves its host alone."""

import ctypes
import gc
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    # Long spinning makes PyTorch's threads crawl whenever another program wants a core.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # Huge pages make a large tensor twenty times as quick to allocate.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Searching for garbage takes a fifth of the time of imports.
    gc.set_threshold(50_000)
    # glibc returns each freed activation to the kernel, and faulting it in again takes a fifth of a forward pass.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**29)
