"""Images, maps and a decoder's drawings as pictures, and the key to the maps' colours."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageColor
from torch import Tensor
from torch.nn import functional as F

from capsulate.data.pixels import as_rgb
from capsulate.evaluation.palette import GREEN, ORANGE, PURPLE, SKY_BLUE
from capsulate.models import Model
from capsulate.nn import Decoder
from capsulate.ops import length

TYPE_COLOURS = ORANGE, SKY_BLUE, GREEN, PURPLE

_NUDGES = torch.linspace(-0.25, 0.25, 11)  # These are the steps of Sabour et al. (2017).
_HEAT_COLOURS = np.array([[25, 25, 128], [204, 25, 102], [255, 140, 0], [255, 242, 77]])  # From weak to strong.
_HIGHEST_OPACITY = 0.8
_BRIGHTNESS = 0.7  # The image under a map is dimmed, so that yellow shows on white.


def tiled(images: Tensor) -> Image.Image:
    """Lay out floats [rows, columns, channels, H, W] in [0, 1], with a white line between them."""
    tiles = F.pad(as_rgb(images), (0, 1, 0, 1), value=1)
    sheet = tiles.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)[:-1, :-1]
    return Image.fromarray(sheet.mul(255).round().byte().cpu().numpy())


def heated(picture: Image.Image, strengths: NDArray[np.float32]) -> Image.Image:
    """Return the picture in grey, under a map [height, width] of any size with values from 0 to 1."""
    levels = _resized(strengths, picture)
    stops = np.linspace(0, 1, len(_HEAT_COLOURS))
    colours = np.stack([np.interp(levels, stops, channel) for channel in _HEAT_COLOURS.T], -1)
    return _tinted(picture, colours, levels)


def heat_key(width: int, height: int) -> Image.Image:
    """Return a bar with the colours that `heated` gives, from 0 at its left to 1 at its right."""
    ramp = np.linspace(0, 1, width, dtype=np.float32)[None]
    return heated(Image.new("L", (width, height), 200), ramp)


def coloured_by_type(picture: Image.Image, parts: Sequence[NDArray[np.float32]]) -> Image.Image:
    """Colour each place by whichever of these maps is strongest there. There is a map for each of `TYPE_COLOURS`."""
    strongest = max(1e-30, *(part.max() for part in parts))
    levels = np.stack([_resized(part / strongest, picture) for part in parts])
    colours = np.array([ImageColor.getrgb(colour) for colour in TYPE_COLOURS])
    return _tinted(picture, colours[levels.argmax(0)], levels.max(0))


def _resized(strengths: NDArray[Any], picture: Image.Image) -> NDArray[Any]:
    resized = Image.fromarray(strengths).resize(picture.size, Image.Resampling.BILINEAR)
    return np.asarray(resized).clip(0, 1)


def _tinted(picture: Image.Image, colours: NDArray[Any], levels: NDArray[Any]) -> Image.Image:
    """Blend colours [H, W, 3] into the grey picture, the more so the higher the levels [H, W]."""
    grey = _BRIGHTNESS * np.asarray(picture.convert("L"))[..., None]
    opacity = _HIGHEST_OPACITY * levels[..., None]
    return Image.fromarray((grey + opacity * (colours - grey)).round().astype(np.uint8))


def has_decoder(model: Model) -> bool:
    return isinstance(getattr(model, "decoder", None), Decoder)


@torch.no_grad()
def decoded(model: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return what the model's decoder draws.

    The first drawings are of each image's longest class capsule, [N, *shape]. The second are of the first image's, with
    each of its dimensions nudged, [dimensions, nudges, *shape].
    """
    poses = model.forward_head(model.forward_features(images)).extras.get("poses")
    if poses is None:
        poses = model.capsules(images).poses
    labels = length(poses[:, : model.classes]).argmax(1)
    dimensions = poses.shape[-1]
    nudges = (_NUDGES[:, None, None] * torch.eye(dimensions)).flatten(0, 1).to(poses)
    nudged = poses[0] + nudges[:, None]
    sweeps = model.decoder(nudged, labels[:1].expand(len(nudged))).unflatten(0, (len(_NUDGES), dimensions))
    return model.decoder(poses, labels), sweeps.transpose(0, 1)
