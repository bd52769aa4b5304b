"""The one value that says how an image becomes the network's input."""

import math
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from capsulate.data.pixels import ImageSource, bands_of, opened
from capsulate.errors import CapsulateError
from capsulate.options.data import Fit
from capsulate.validation import coerce_fields, require_between

MAX_SIDE = 4096
_FILTER = Image.Resampling.BILINEAR


@dataclass(frozen=True)
class Preprocessing:
    """Images are held as bytes at `held_shape`, and the network sees a crop of `input_shape` in [0, 1]."""

    height: int
    width: int
    channels: int
    fit: Fit = "stretch"
    margin: int = 0

    def __post_init__(self) -> None:
        coerce_fields(self)
        require_between(self, 1, math.inf, "height", "width", "channels")
        require_between(self, 0, math.inf, "margin")
        if (side := max(self.held_shape[1:])) > MAX_SIDE:
            raise CapsulateError(f"A side of {side} pixels with its margin is over {MAX_SIDE}. Choose a smaller size.")

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    @property
    def held_shape(self) -> tuple[int, int, int]:
        return self.channels, self.height + 2 * self.margin, self.width + 2 * self.margin

    @property
    def color(self) -> Literal["grey", "rgb", "auto"]:
        """`auto` stands for the channels of arrays that are no pictures."""
        return "grey" if self.channels == 1 else "rgb" if self.channels == 3 else "auto"

    def apply(self, source: ImageSource) -> torch.Tensor:
        """One image as uint8 [*held_shape]. Arrays are [H, W], [H, W, C] or [C, H, W]."""
        if self.color == "auto":
            return torch.from_numpy(np.stack([self._fitted(band) for band in bands_of(source, self.channels)]))
        with opened(source) as image:
            pixels = self._fitted(image.convert("L") if self.channels == 1 and image.mode != "L" else image)
        return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1).expand(self.held_shape)

    def can_stack(self, images: NDArray[Any]) -> bool:
        """Whether `images` is uint8 [N, H, W, C] without transparency, and of the held size or square like it."""
        stackable = (self.channels,) if self.color == "auto" else (1, 3)
        if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] not in stackable:
            return False
        _, height, width = self.held_shape
        square = height == width and 0 < images.shape[1] == images.shape[2] <= MAX_SIDE
        return square or images.shape[1:3] == (height, width)

    def apply_to_stack(self, images: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """`apply` in a few calls for images that `can_stack`, as a read-only [N, *held_shape]."""
        _, height, width = self.held_shape
        if self.channels < images.shape[3]:
            strip = Image.fromarray(images.reshape(-1, *images.shape[2:]))
            images = np.asarray(strip.convert("L")).reshape(*images.shape[:3], 1)
        # Pillow gives a square its width, rounds, and then gives it its height. Other shapes may go the other way.
        planes = _resize_first_axis(images.transpose(2, 0, 3, 1), width)
        planes = _resize_first_axis(planes.transpose(3, 1, 2, 0), height)
        return np.broadcast_to(planes.transpose(1, 2, 0, 3), (len(images), *self.held_shape))

    def to_input(self, images: torch.Tensor) -> torch.Tensor:
        """The centre of uint8 [N, *held_shape], as float32 [N, *input_shape] in [0, 1]."""
        return self.centre(images).float().div(255).contiguous()

    def centre(self, images: torch.Tensor) -> torch.Tensor:
        """[..., *held_shape] without the margin."""
        return images[..., self.margin : -self.margin, self.margin : -self.margin] if self.margin else images

    def steps(self) -> list[str]:
        """What to do to an ordinary photograph, for someone who has only the exported network."""
        _, height, width = self.held_shape
        steps = [
            "Turn the image upright by its EXIF orientation, and put any transparent parts on white.",
            f"Convert it to 8-bit {'grey (Pillow mode L)' if self.channels == 1 else 'RGB'}.",
        ]
        if self.color == "auto":
            steps = [f"Take each of the image's {self.channels} channels as an 8-bit grey picture of its own."]
        if self.fit == "crop":
            steps.append(
                f"Of its width W and height H keep w = min(W, H * {width} // {height}) and "
                f"h = min(H, W * {height} // {width}) pixels, from left (W - w) // 2 and top (H - h) // 2."
            )
        steps.append(
            f"Resize it to width {width} and height {height} with Pillow's BILINEAR filter, which antialiases."
        )
        if self.margin:
            steps.append(f"Cut {self.margin} pixels off every side.")
        shape = ", ".join(map(str, self.input_shape))
        return [*steps, f"Divide by 255, and arrange as float32 [batch, channels, height, width] = [N, {shape}]."]

    def as_options(self) -> dict[str, Any]:
        return {"size": (self.height, self.width), "color": self.color, "fit": self.fit, "margin": self.margin}

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: object) -> Self:
        names = [field.name for field in fields(cls)]
        if not isinstance(values, dict) or set(values) != set(names):
            raise CapsulateError(f"Preprocessing must give exactly {', '.join(names)}, but is {values!r:.200}.")
        return cls(**values)

    def _fitted(self, image: Image.Image) -> NDArray[np.uint8]:
        if self.fit == "crop":
            image = image.crop(self._crop_box(image.height, image.width))
        return np.array(image.resize(self.held_shape[:0:-1], _FILTER))

    def _crop_box(self, height: int, width: int) -> tuple[int, int, int, int]:
        _, held_height, held_width = self.held_shape
        kept_width = max(1, min(width, height * held_width // held_height))
        kept_height = max(1, min(height, width * held_height // held_width))
        left, top = (width - kept_width) // 2, (height - kept_height) // 2
        return left, top, left + kept_width, top + kept_height


def _resize_first_axis(values: NDArray[np.uint8], length: int) -> NDArray[np.uint8]:
    if len(values) == length:
        return values
    sheet = Image.fromarray(np.ascontiguousarray(values).reshape(len(values), -1))
    return np.asarray(sheet.resize((sheet.width, length), _FILTER)).reshape(length, *values.shape[1:])
