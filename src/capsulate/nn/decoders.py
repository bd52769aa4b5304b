"""Drawing an image from one class capsule."""

import math

import torch
from torch import Tensor, nn

from capsulate.nn.losses import is_true_class


class Decoder(nn.Module):
    """Draws images [N, *shape] in [0, 1] from the `chosen` [N] of class capsules [N, classes, size].

    The plain decoder has hidden layers of `width` and twice that. The dense one has a second of `width`
    between them, and feeds both to the wide one.
    """

    def __init__(
        self, classes: int, size: int, shape: tuple[int, ...], *, dense: bool = False, width: int = 512
    ) -> None:
        super().__init__()
        self.shape = shape
        self.first = nn.Linear(classes * size, width)
        self.second = nn.Linear(width, width) if dense else None
        self.wide = nn.Linear(2 * width if dense else width, 2 * width)
        self.pixels = nn.Linear(2 * width, math.prod(shape))

    def forward(self, poses: Tensor, chosen: Tensor) -> Tensor:
        hidden = self.first((poses * is_true_class(poses[..., 0], chosen)[..., None]).flatten(1)).relu()
        if self.second is not None:
            hidden = torch.cat([hidden, self.second(hidden).relu()], 1)
        pixels: Tensor = self.pixels(self.wide(hidden).relu())
        return pixels.sigmoid().unflatten(1, self.shape)  # type: ignore[no-any-return]
