"""Running a kernel on several cores.

PyTorch's OpenMP threads spin for a while after each operation, and would take the cores from a second pool.
So the kernels run on those same threads, wherever OpenMP exports the GNU interface.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@cache
def _openmp_parallel() -> Callable[..., None] | None:
    start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if start is not None:
        start.argtypes, start.restype = (_Task, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return start


def flat(*tensors: Tensor) -> tuple[NDArray[np.float32], ...]:
    """Contiguous tensors as the one-dimensional arrays that a kernel takes, over the same memory."""
    return tuple(tensor.detach().numpy().reshape(-1) for tensor in tensors)


def shares(count: int) -> list[tuple[int, int]]:
    """Even (start, stop) ranges, one per thread. They depend on nothing else, so results repeat to the bit."""
    threads = max(1, min(count, torch.get_num_threads()))
    return list(pairwise(count * thread // threads for thread in range(threads + 1)))


def run_shares(ranges: list[tuple[int, int]], work: Callable[[int, int, int], None]) -> None:
    """Call work(share, start, stop) for each of `ranges`, in parallel."""
    waiting = [(share, start, stop) for share, (start, stop) in enumerate(ranges)]
    if len(waiting) == 1:
        return work(*waiting[0])
    parallel = _openmp_parallel()
    if parallel is None:
        with ThreadPoolExecutor(len(waiting)) as pool:
            for job in [pool.submit(work, *share) for share in waiting]:
                job.result()
        return None

    queue, errors = iter(waiting), []

    def drain(_: object) -> None:
        try:
            for share in queue:
                work(*share)
        except BaseException as error:  # ctypes would swallow it, Ctrl-C included
            errors.append(error)

    # Asking for fewer threads than PyTorch does would make OpenMP end the others and start them again.
    parallel(_Task(drain), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]
    return drain(None)
