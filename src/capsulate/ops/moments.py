"""The mean and the variance of each channel, with a gradient that takes one pass over the features."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Moments(NamedTuple):
    mean: Tensor  # [channels]
    variance: Tensor  # [channels], without Bessel's correction


def channel_moments(features: Tensor) -> Moments:
    """Return the moments of features [N, channels, H, W]. This is `torch.var_mean`, only several times as fast."""
    return Moments(*_ChannelMoments.apply(features))  # type: ignore[no-untyped-call]


class _ChannelMoments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = torch.batch_norm_update_stats(features, None, None, 0.0)
        ctx.save_for_backward(features, mean)
        return mean, variance

    @staticmethod
    def backward(ctx: Any, d_mean: Tensor, d_variance: Tensor) -> Tensor:
        features, mean = ctx.saved_tensors
        count = features.numel() // len(mean)
        slope = 2 * d_variance / count
        constant = d_mean / count - slope * mean
        return torch.addcmul(constant[:, None, None], features, slope[:, None, None])
