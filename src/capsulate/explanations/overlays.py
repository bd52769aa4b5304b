"""Explanations as pictures."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageColor, ImageDraw
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from capsulate import console
from capsulate.data import decode_images
from capsulate.data.pixels import as_rgb
from capsulate.evaluation.palette import GREEN, ORANGE, PURPLE, SKY_BLUE
from capsulate.explanations.maps import Explanation
from capsulate.files import write_atomically
from capsulate.inference import Classifier
from capsulate.models import Model
from capsulate.nn import Decoder
from capsulate.ops import length
from capsulate.validation import require

_NUDGES = torch.linspace(-0.25, 0.25, 11)  # as in Sabour et al. (2017)
_HEAT = np.array([[0.1, 0.1, 0.5], [0.8, 0.1, 0.4], [1.0, 0.55, 0.0], [1.0, 0.95, 0.3]])
_PARTS = ORANGE, SKY_BLUE, GREEN, PURPLE
_SIDE, _GAP, _LINE = 288, 8, 22
_MARK = "Capsulate explanation"


def tiled(images: Tensor) -> Image.Image:
    """Floats [rows, columns, channels, H, W] in [0, 1], side by side with a white line between them."""
    tiles = torch.nn.functional.pad(as_rgb(images), (0, 1, 0, 1), value=1)
    sheet = tiles.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)[:-1, :-1]
    return Image.fromarray(sheet.mul(255).round().byte().cpu().numpy())


def heated(picture: Image.Image, strengths: NDArray[Any]) -> Image.Image:
    """Under a map [height, width] of any size."""
    levels = _resized(strengths, picture)
    colours = np.stack([np.interp(levels, np.linspace(0, 1, len(_HEAT)), channel) for channel in _HEAT.T], -1)
    return _tinted(picture, 255 * colours, 0.6 * levels)


def _with_parts(picture: Image.Image, parts: NDArray[Any], shown: list[int]) -> Image.Image:
    """Each place in the colour of the type that gives most there."""
    levels = np.stack([_resized(parts[each] / parts[shown].max().clip(1e-30), picture) for each in shown])
    colours = np.array([ImageColor.getrgb(each) for each in _PARTS])[levels.argmax(0)]
    return _tinted(picture, colours, 0.8 * levels.max(0))


def _resized(strengths: NDArray[Any], picture: Image.Image) -> NDArray[Any]:
    return np.asarray(Image.fromarray(strengths).resize(picture.size, Image.Resampling.BILINEAR)).clip(0, 1)


def _tinted(picture: Image.Image, colours: NDArray[Any], opacity: NDArray[Any]) -> Image.Image:
    grey = 0.75 * np.asarray(picture.convert("L"))[..., None]
    return Image.fromarray((grey + opacity[..., None] * (colours - grey)).round().astype(np.uint8))


def has_decoder(model: Model) -> bool:
    return isinstance(getattr(model, "decoder", None), Decoder)


@torch.no_grad()
def decoded(model: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    """What the decoder draws from each image's longest capsule, [N, *shape], and from the first image's with each
    dimension nudged, [dimensions, nudges, *shape].
    """
    poses = model.forward_head(model.forward_features(images)).extras.get("poses")
    if poses is None:
        poses = model.capsules(images).poses
    chosen, size = length(poses[:, : model.classes]).argmax(1), poses.shape[-1]
    nudged = poses[0] + (_NUDGES[:, None, None] * torch.eye(size)).flatten(0, 1)[:, None]
    swept = model.decoder(nudged, chosen[:1].expand(len(nudged))).unflatten(0, (len(_NUDGES), size))
    return model.decoder(poses, chosen), swept.transpose(0, 1)


def require_decoder(model: Model) -> None:
    require(
        has_decoder(model), f"--poses draws with a decoder, and this {model.name} has none. Train capsnet for that."
    )


def figure(classifier: Classifier, path: Path, explanation: Explanation, poses: bool) -> Image.Image:
    """The image, as large as is useful, beside its maps; and with `poses`, its capsule's dimensions below them."""
    small = classifier.preprocessing
    zoom = math.ceil(_SIDE / max(small.height, small.width))
    large = replace(small, height=zoom * small.height, width=zoom * small.width, margin=zoom * small.margin)
    picture = tiled(large.to_input(decode_images([path], large).images)[None])
    panels = [(f"{console.printable(explanation.label)[:30]}, {explanation.probability:.0%}", picture)]
    shown: list[int] = []
    if (parts := explanation.parts) is not None:
        shown = np.argsort(-parts.sum((1, 2)))[: len(_PARTS)].tolist()
        panels += [
            ("Routed to this class", heated(picture, parts.sum(0))),
            ("Capsule types", _with_parts(picture, parts, shown)),
        ]
    if explanation.grad_cam is not None:
        panels.append(("Grad-CAM", heated(picture, explanation.grad_cam)))
    step, height = max(picture.width, _SIDE) + _GAP, picture.height + _LINE + 2 * _GAP
    below = None
    if poses:
        below = tiled(decoded(classifier.model, small.to_input(decode_images([path], small).images))[1])
        below = below.resize((below.width * 2, below.height * 2), Image.Resampling.NEAREST)
    size = (
        max(step * len(panels), below.width + _GAP if below else 0) + _GAP,
        height + (below.height + _LINE + _GAP if below else 0),
    )
    sheet = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(sheet)
    for place, (title, panel) in enumerate(panels):
        pen.text((_GAP + place * step, _GAP), title, "black", font_size=15)
        sheet.paste(panel, (_GAP + place * step, _GAP + _LINE))
    for place, (number, colour) in enumerate(zip(shown, _PARTS, strict=False)):
        pen.text((2 * step + 120 + 34 * place, _GAP), str(number), colour, font_size=15, stroke_width=0.4)
    if below:
        pen.text((_GAP, height), "A row for each dimension of its capsule, from -0.25 to +0.25", "black", font_size=15)
        sheet.paste(below, (_GAP, height + _LINE))
    return sheet


def save_figure(sheet: Image.Image, folder: Path, source: Path, written: set[Path]) -> Path:
    """Named after its image. It replaces only an explanation from an earlier command."""
    path = next(name for name in _names(folder, source) if name not in written and _is_free(name))
    mark, content = PngInfo(), io.BytesIO()
    mark.add_text("Software", _MARK)
    sheet.save(content, "png", pnginfo=mark)
    write_atomically(path, content.getvalue())
    written.add(path)
    return path


def _names(folder: Path, source: Path) -> Iterator[Path]:
    stem = os.fsdecode(os.fsencode(source.stem)[:200])
    yield folder / f"{stem}.png"
    yield from (folder / f"{stem}-{number}.png" for number in count(2))


def _is_free(path: Path) -> bool:
    with suppress(OSError), Image.open(path) as image:
        return image.info.get("Software") == _MARK
    return not os.path.lexists(path)
