"""How training images are changed at random."""

from dataclasses import dataclass, fields

from capsulate.options.declaration import Checked, option


@dataclass(frozen=True)
class Augmentation(Checked):
    """Each image gets its own change, drawn evenly between minus and plus the given amount."""

    rotate: float = option("Augmentation", "Random rotation, up to so many degrees", 0.0, within=(0, 180))
    scale: float = option("Augmentation", "Random zoom, up to this fraction", 0.0, fraction=True)
    shift: float = option("Augmentation", "Random shift, up to this fraction of the side", 0.0, fraction=True)
    flip: bool = option("Augmentation", "Mirror half of the images", False)
    inset: float = option(
        "Augmentation",
        "Shrink by up to this fraction, and move within the frame",
        0.0,
        fraction=True,
    )
    color_jitter: float = option(
        "Augmentation", "Random brightness, contrast and saturation, up to this fraction", 0.0, fraction=True
    )
    erase: float = option("Augmentation", "Cover a random rectangle in this share of the images", 0.0, within=(0, 1))

    @property
    def changes_images(self) -> bool:
        return any(getattr(self, amount.name) for amount in fields(Augmentation))
