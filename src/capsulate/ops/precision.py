"""Keeping float32 what it says."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


def at_least_float32(tensor: Tensor) -> Tensor:
    """Widen half precision, which cannot carry the divisions by variances and the squares of small lengths."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


@contextmanager
def exact_float32(device: torch.device) -> Iterator[None]:
    """Convolve in true float32 until the block ends. By default cuDNN uses TF32, which keeps only ten bits."""
    if device.type != "cuda":
        yield
        return
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before
