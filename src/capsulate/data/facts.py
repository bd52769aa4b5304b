"""What can be known of a dataset from the headers of its files, which is enough to choose a network for it."""

from dataclasses import dataclass

from capsulate.data.manifest import Manifest
from capsulate.data.preprocessing import Preprocessing
from capsulate.data.sizing import source_channels, typical_side
from capsulate.data.splitting import draft_split
from capsulate.options.data import DataOptions


@dataclass(frozen=True)
class DataFacts:
    usual: Preprocessing | None
    """How a well-known dataset is read by default."""
    is_redrawn: bool
    """Whether the dataset draws its training images afresh at each step."""
    side: float
    """The side of a square with the area of the median training image."""
    training_images: int
    """How many the options leave, if all are readable. With folds it is an estimate, the same for each fold."""
    validation_images: int
    has_own_validation: bool
    channels: int
    """Before any colour option. Grey files count as 3, since only decoding them all shows that they are grey."""


def survey(manifest: Manifest, options: DataOptions) -> DataFacts:
    """Return the facts of a manifest under these options. Nothing is decoded or printed."""
    drawn = manifest if manifest.is_settled else draft_split(manifest, options)
    return DataFacts(
        usual=manifest.usual,
        is_redrawn=manifest.redraw is not None,
        side=typical_side(manifest),
        training_images=len(drawn.indices("train")),
        validation_images=len(drawn.indices("val")),
        has_own_validation="val" in drawn.parts() and not drawn.val_is_drawn,
        channels=source_channels(manifest, options),
    )
