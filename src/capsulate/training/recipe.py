"""Everything that decides a run. Each field is a key of a recipe file, a flag of `train`, and a keyword."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from capsulate.validation import require, require_between

MOST_EPOCHS = 1_000_000


def _setting(group: str, help: str, default: Any = None) -> Any:
    return field(default=default, metadata={"group": group, "help": help})


@dataclass(frozen=True)
class Recipe:
    """None leaves a value to the data or the model. A run stores what it became."""

    data: str = _setting("Data", "A dataset's name, a folder, a CSV file or an .npz file", "sample")
    size: tuple[int, int] | None = _setting("Data", "The network's input, as 40 or HEIGHTxWIDTH; default from the data")
    color: Literal["auto", "grey", "rgb"] = _setting("Data", "auto, grey or rgb", "auto")
    fit: Literal["stretch", "crop"] | None = _setting("Data", "stretch to the input's shape, or crop the centre")
    margin: int = _setting("Data", "Pixels held round the input, for random crops", 0)
    val_fraction: float = _setting("Data", "The share of training images that validates; default 0.1", 0.1)
    group: str | None = _setting("Data", "A CSV column or a regular expression whose groups the split keeps whole")
    limit: int | None = _setting("Data", "The most training images")
    per_class: int | None = _setting("Data", "The most training images of a class")
    seed: int = _setting("Data", "Of the split, the weights and the batches; default 0", 0)

    rotate: float = _setting("Augmentation", "Random rotation, up to so many degrees", 0.0)
    scale: float = _setting("Augmentation", "Random zoom, up to this fraction", 0.0)
    shift: float = _setting("Augmentation", "Random shift, up to this fraction of the side", 0.0)
    flip: bool = _setting("Augmentation", "Mirror half of the images", False)
    balance: bool = _setting("Augmentation", "Draw every class equally often", False)

    model: str = _setting("Model", "matrix, residual-capsnet, capsnet, dcnet, dcnet++ or cnn", "matrix")
    start_from: str | None = _setting("Model", "A run or model file to fine-tune")

    iterations: tuple[int, ...] | None = _setting("Architecture", "Routing iterations per layer, as 2,1,2 or 212")
    variant: str | None = _setting("Architecture", "normalized, hasani, hinton or variational")
    standardize: str | None = _setting("Architecture", "By each image, by the dataset, or none")
    trunk: str | None = _setting("Architecture", "stem, plain or residual")
    trunk_widths: tuple[int, ...] | None = _setting("Architecture", "Maps in each stage of the trunk")
    trunk_strides: tuple[int, ...] | None = _setting("Architecture", "The stride of each stage")
    trunk_depth: int | None = _setting("Architecture", "Convolutions in a residual stage or dense block")
    types: tuple[int, ...] | None = _setting("Architecture", "Capsule types in each layer below the classes")
    windows: tuple[int, ...] | None = _setting("Architecture", "The window of each convolutional capsule layer")
    strides: tuple[int, ...] | None = _setting("Architecture", "The stride of each")
    pose_size: int | None = _setting("Architecture", "The side of a pose matrix; the kernels cover 4")
    skip: int | None = _setting("Architecture", "Convolutions under one skip of residual-capsnet")
    decoder: str | None = _setting("Architecture", "plain, dense or none, for vector models")
    spare_class: bool | None = _setting("Architecture", "Add a none-of-the-above capsule to a vector model")
    label_smoothing: float | None = _setting("Architecture", "For cross-entropy")
    spread_margins: tuple[float, ...] | None = _setting(
        "Architecture", "The spread loss's first margin, rise and limit"
    )
    routing: dict[str, Any] | None = _setting("Architecture", "Changes to the variant, as variance_floor=0.001,...")

    epochs: int | None = _setting("Training", "Default: enough for the size of the data")
    minutes: float | None = _setting("Training", "Fit the schedule into so many minutes of training steps")
    batch_size: int | None = _setting("Training", "Over all processes; default 64, and 32 on small data")
    optimizer: Literal["muon", "adamw", "adam"] = _setting("Training", "muon, adamw, or adam with L2 decay", "adamw")
    learning_rate: float = _setting("Training", "At its peak", 1e-2)
    trunk_rate_factor: float = _setting("Training", "Multiply the rate by this in the trunk", 1.0)
    weight_decay: float = _setting("Training", "Decoupled, or an L2 weight under adam", 0.01)
    schedule: Literal["linear", "constant"] = _setting("Training", "linear decay to zero, or constant", "linear")
    warmup: float = _setting("Training", "The share of steps over which the rate rises", 0.15)
    decay: float = _setting("Training", "Also multiply the rate by this after each epoch", 1.0)
    decay_steps: int = _setting("Training", "Apply decay after so many steps instead", 0)
    plateau: int = _setting("Training", "Divide the rate by 10 after so many epochs without gain", 0)
    patience: int = _setting("Training", "Stop after so many epochs without gain", 0)

    device: str = _setting("Machine", "auto, cpu, cuda, cuda:N or mps", "auto")
    backend: Literal["auto", "reference", "cpu", "triton"] = _setting(
        "Machine", "auto, reference, cpu or triton", "auto"
    )
    precision: Literal["float32", "bfloat16"] = _setting("Machine", "float32, or bfloat16 outside routing", "float32")
    compile: bool = _setting("Machine", "Use torch.compile, with CUDA graphs on a GPU", False)

    def __post_init__(self) -> None:
        require_between(self, 1, MOST_EPOCHS, "epochs")
        require_between(self, 1, 1_000_000, "batch_size")
        require_between(self, 0.001, 1_000_000, "minutes")
        require_between(self, 0, 2**32, "seed", "decay_steps", "plateau", "patience")
        require_between(self, 1e-12, 1e12, "learning_rate")
        require_between(self, 0, 1000, "trunk_rate_factor")
        require_between(self, 0, 100, "weight_decay")
        require_between(self, 0, 1, "warmup")
        require_between(self, 1e-6, 1, "decay")
        require(self.decay < 1 or not self.decay_steps, "decay_steps has no effect without a decay below 1.")

    def given(self, group: str | None = None) -> dict[str, Any]:
        """The values that are not None, of one group or of all."""
        values = {name: getattr(self, name) for name in names_in(group)}
        return {name: value for name, value in values.items() if value is not None}


def names_in(group: str | None) -> list[str]:
    return [each.name for each in fields(Recipe) if group in (None, each.metadata["group"])]
