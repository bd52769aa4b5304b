"""BatchNorm's scale and shift, ReLU and a 3×3 convolution in one kernel, which stores nothing in between.

The convolution is Winograd's F(4×4, 3×3) (Lavin and Gray 2016), with a quarter of the products. Its outputs differ from
those of `conv2d` by about 1e-5 of their size. The three layers of PyTorch are its reference.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from capsulate.ops.backend import can_use_cpu_kernels
from capsulate.ops.trials import failure_in_trial
from capsulate.ops.winograd.fused import fused_convolution

_LEAST_CHANNELS, _MOST_CHANNELS = 24, 256  # Fewer would be mostly padding, and more would not fit the cache.
_LEAST_PIXELS = 512  # in a batch, to repay the transform of the weight


def suits_winograd(features: Tensor, weight: Tensor) -> bool:
    """Return whether the kernel can take features [N, C, H, W] for this weight, and is the quicker way."""
    if not can_use_cpu_kernels(features) or features.ndim != 4 or weight.dtype != torch.float32:
        return False
    images, channels, height, width = features.shape
    is_worth_it = images * height * width >= _LEAST_PIXELS and min(height, width) > 2
    fits = _LEAST_CHANNELS <= len(weight) <= _MOST_CHANNELS and channels <= _MOST_CHANNELS
    return is_worth_it and fits and not failure_in_trial("winograd", "cpu", torch.is_grad_enabled())


def activate_and_convolve(pieces: Sequence[Tensor], scale: Tensor, shift: Tensor, weight: Tensor) -> Tensor:
    """Return `conv2d(relu(x * scale + shift), weight, padding=1)` as [N, outputs, H, W], laid out channels-last.

    Args:
        pieces: Each is [N, its channels, H, W]. x is their concatenation, which is never made.
        scale: [channels of x], as is `shift`.
        weight: [outputs, channels of x, 3, 3].
    """
    by_pixel = [piece.permute(0, 2, 3, 1) for piece in pieces]
    return fused_convolution(by_pixel, scale, shift, weight).permute(0, 3, 1, 2)
