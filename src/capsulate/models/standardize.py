"""Bringing images to zero mean and unit variance, inside the model so that the numbers travel with it."""

import torch
from torch import Tensor, nn

from capsulate.options.architecture import Standardization

_LEAST_STD = 1 / 255  # so that a blank image stays blank


def by_each_image(images: Tensor) -> Tensor:
    centred = images - images.mean((1, 2, 3), keepdim=True)
    return centred * (centred.square().mean((1, 2, 3), keepdim=True) + _LEAST_STD**2).rsqrt()


class Standardize(nn.Module):
    """Standardise by each channel's statistics over a `dataset`, by each `image`'s own, or not at all."""

    mean: Tensor
    spread: Tensor  # the standard deviation, under the name that model files store

    def __init__(self, mode: Standardization, channels: int) -> None:
        super().__init__()
        self.mode = mode
        if mode == "dataset":
            self.register_buffer("mean", torch.zeros(channels, 1, 1))
            self.register_buffer("spread", torch.ones(channels, 1, 1))

    def fit(self, images: Tensor, least_std: float = _LEAST_STD) -> None:
        """Take the statistics of images [N, channels, H, W] in [0, 1]. `least_std` is the finest step that counts."""
        if self.mode == "dataset":
            self.mean.copy_(images.mean((0, 2, 3)).view(-1, 1, 1))
            self.spread.copy_(images.std((0, 2, 3), correction=0).clamp_min(least_std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        if self.mode == "image":
            return by_each_image(images)
        return (images - self.mean) / self.spread if self.mode == "dataset" else images
