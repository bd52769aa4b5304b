"""Maps at the size of the network's input, and the empty background that they must not light."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from capsulate.models import Model

# These are standard deviations of a Gaussian, as shares of the image's side.
_MAP_BLUR, _BACKGROUND_BLUR = 0.02, 0.05

# These are shares of an image's highest contrast with the colour of its edge.
_NO_CONTRAST, _FULL_CONTRAST = 0.1, 0.5

_PLAIN_SHARE_OF_EDGE = 0.8
_TINY = 1e-30


class Background(NamedTuple):
    """What lies behind the objects in N images."""

    is_plain: Tensor
    """[N]: whether most of the image's edge has one colour, as in a scan or under a microscope."""
    images: Tensor
    """[N, channels, H, W]: that colour alone. Where there is none, as in most photographs, it is the image blurred."""
    content: Tensor
    """[N, 1, H, W]: 0 on a plain background, rising to 1 wherever the image shows something."""


def background_of(images: Tensor) -> Background:
    edges = _edges(images)
    colours = edges.sort(-1).values[..., edges.shape[-1] // 2, None, None]
    contrast = normalized(smoothed((images - colours).abs().mean(1, keepdim=True)))
    is_plain = (_edges(contrast) < _NO_CONTRAST).float().mean(-1) >= _PLAIN_SHARE_OF_EDGE
    blurred = smoothed(images, _BACKGROUND_BLUR) / smoothed(torch.ones_like(images), _BACKGROUND_BLUR)
    return Background(
        is_plain=is_plain[:, 0],
        images=torch.where(is_plain[..., None, None], colours, blurred),
        content=torch.where(is_plain[..., None, None], (contrast / _FULL_CONTRAST).clamp(max=1), 1),
    )


def smoothed(maps: Tensor, blur: float = _MAP_BLUR) -> Tensor:
    """Blur maps [..., H, W] with a Gaussian, as if they were 0 beyond their edges."""
    height, width = maps.shape[-2:]
    deviation = blur * math.sqrt(height * width)
    return _gaussian(height, deviation).to(maps) @ maps @ _gaussian(width, deviation).to(maps)


def normalized(maps: Tensor) -> Tensor:
    """Scale each image's maps [N, kinds, H, W] so that their sum over the kinds peaks at 1, unless it is all 0."""
    return maps / maps.sum(1, keepdim=True).amax((2, 3), keepdim=True).clamp_min(_TINY)


def over_input(model: Model, maps: Tensor) -> Tensor:
    """Return maps [N, kinds, rows, columns] at the input's size, with each cell at the middle of what it sees."""
    _, height, width = model.input_shape
    rows = _interpolation(model, height, maps.shape[2]).to(maps)
    columns = _interpolation(model, width, maps.shape[3]).to(maps)
    return rows @ maps @ columns.T


def _edges(images: Tensor) -> Tensor:
    """Return the outermost pixels, as [N, channels, count]."""
    return torch.cat([images[:, :, 0], images[:, :, -1], images[..., 0], images[..., -1]], -1)


def _gaussian(side: int, deviation: float) -> Tensor:
    """Return the weights [side, side] that blur along one axis."""
    distances = (torch.arange(side)[:, None] - torch.arange(side)).abs() / deviation
    weights = torch.where(distances <= 4, torch.exp(-distances.square() / 2), 0)
    return weights / weights.sum(1).max()


def _interpolation(model: Model, side: int, cells: int) -> Tensor:
    """Return the weights [side, cells] that interpolate linearly between the cells along one axis."""
    first, step = _cell_centres(model, side, cells)
    places = ((torch.arange(side) - first) / step).clamp(0, cells - 1)
    return (1 - (places[:, None] - torch.arange(cells)).abs()).relu()


def _cell_centres(model: Model, side: int, cells: int) -> tuple[float, float]:
    """Return the pixel at the middle of the first cell, and the step to the next.

    They follow from the model's windows where those are known. Otherwise the cells are taken to tile the image.
    """
    size, first, step = side, 0.0, 1.0
    for window, stride in model.options.reductions():
        if size > cells:
            size = (size - window) // stride + 1
            first += step * (window - 1) / 2
            step *= stride
    options = model.options.to_dict()
    has_backbone = "backbone" in options or options.get("trunk") == "backbone"
    if has_backbone or size != cells:
        return (side / cells - 1) / 2, side / cells
    return first, step
