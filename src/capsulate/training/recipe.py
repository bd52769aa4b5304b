"""Everything that decides a run. Each option is a key of a recipe file, a flag of `train`, and a keyword."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

from capsulate.data import Augmentation, DataOptions
from capsulate.models import Options, model_options
from capsulate.ops import Backend
from capsulate.options.declaration import Section, names_in, option
from capsulate.validation import require

Precision = Literal["float32", "bfloat16", "auto"]

MOST_EPOCHS = 1_000_000
_STEPS = 0, 2**32


@dataclass(frozen=True)
class Recipe(Augmentation, DataOptions):
    """None leaves a value to the data or the model. A run stores what it became."""

    balance: bool = option("Augmentation", "Draw every class equally often", False)

    model: str = option("Model", "matrix, cnn, or another that `capsulate models` lists", "matrix")
    start_from: str | None = option("Model", "A run or model file to fine-tune")
    finetune: bool = option("Model", "Also train a pretrained backbone, in the last third of the run", False)
    architecture: dict[str, Any] = field(default_factory=dict)  # the options that the model's own file declares

    epochs: int | None = option("Training", "Default: enough for the size of the data", within=(1, MOST_EPOCHS))
    minutes: float | None = option(
        "Training", "Fit the schedule into so many minutes of training steps", within=(0.001, 1_000_000)
    )
    batch_size: int | None = option(
        "Training", "Over all processes; default 64, and 32 on small data", within=(1, 1_000_000)
    )
    optimizer: Literal["muon", "adamw", "adam", "sgd"] = option(
        "Training", "muon, adamw, or with L2 decay adam or sgd", "adamw"
    )
    learning_rate: float = option("Training", "At its peak", 1e-2, within=(1e-12, 1e12))
    trunk_rate_factor: float = option("Training", "Multiply the rate by this in the trunk", 1.0, within=(0, 1000))
    weight_decay: float = option("Training", "Decoupled, or an L2 weight under adam", 0.01, within=(0, 100))
    schedule: Literal["linear", "constant"] = option("Training", "linear decay to zero, or constant", "linear")
    warmup: float = option("Training", "The share of steps over which the rate rises", 0.15, within=(0, 1))
    decay: float = option("Training", "Also multiply the rate by this after each epoch", 1.0, within=(1e-6, 1))
    decay_steps: int = option("Training", "Apply decay after so many steps instead", 0, within=_STEPS)
    least_rate: float = option("Training", "Let decay go no lower than this rate", 0.0, within=(0, 1e12))
    milestones: tuple[int, ...] | None = option("Training", "Divide the rate by 10 after these epochs", within=_STEPS)
    plateau: int = option("Training", "Divide the rate by 10 after so many epochs without gain", 0, within=_STEPS)
    patience: int = option("Training", "Stop after so many epochs without gain", 0, within=_STEPS)
    keep: Literal["best", "last"] = option("Training", "Keep the epoch that validates best, or the last", "best")

    device: str = option("Machine", "auto, cpu, cuda, cuda:N or mps", "auto")
    backend: Backend = option("Machine", "auto, reference, cpu or triton", "auto")
    precision: Precision = option(
        "Machine", "float32, bfloat16 outside routing, or auto: bfloat16 where the processor has it", "float32"
    )
    compile: bool = option("Machine", "Use torch.compile, with CUDA graphs on a GPU", False)
    tensorboard: bool = option("Machine", "Also write each epoch's figures for TensorBoard", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.decay < 1 or not self.decay_steps, "decay_steps has no effect without a decay below 1.")
        require(self.decay < 1 or not self.least_rate, "least_rate has no effect without a decay below 1.")
        require(self.backbone or not self.finetune, "finetune trains a pretrained backbone. Name one with --backbone.")

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        own = {each.name for each in fields(cls)}
        architecture = {name: value for name, value in settings.items() if name not in own and value is not None}
        others = {name: value for name, value in settings.items() if name in own}
        return cls(**others, architecture=architecture)

    def __getattr__(self, name: str) -> Any:
        if name not in names_in("Architecture"):
            raise AttributeError(f"A recipe has no {name}.")
        return self.architecture.get(name)

    def given(self, section: Section | None = None) -> dict[str, Any]:
        """The values that are not None, of one section or of all."""
        return {name: value for name in names_in(section) if (value := getattr(self, name)) is not None}

    def described(self, description: dict[str, Any] | None) -> Self:
        """With the description of its pretrained backbone, so that none is fetched."""
        known = {"backbone_description": description} if description else {}
        return replace(self, architecture=self.architecture | known)

    def options(self) -> Options:
        return model_options(self.model, self.architecture)
