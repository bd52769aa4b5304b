"""Everything that decides a run. Each option is a key of a recipe file, a flag of `train`, and a keyword."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self, get_args

from capsulate.options.augmentation import Augmentation
from capsulate.options.data import DataOptions
from capsulate.options.declaration import Declaration, Section, declarations, option
from capsulate.options.models import architecture_options
from capsulate.validation import require

Precision = Literal["float32", "bfloat16", "int8", "auto"]

MOST_EPOCHS = 1_000_000
_STEPS = 0, 2**32


@dataclass(frozen=True)
class Recipe(Augmentation, DataOptions):
    """A value of None is still open, and is left to the data or the model. A run stores what it became."""

    balance: bool = option("Augmentation", "Draw every class equally often in training", False)

    model: str = option(
        "Model",
        "The architecture: matrix for capsules, cnn for an ordinary network, or another that `capsulate models` lists",
        "matrix",
    )
    start_from: str | None = option(
        "Model",
        "Fine-tune this run or model file: take its architecture, its preprocessing and its weights",
        by_default="start afresh",
    )
    finetune: bool = option("Model", "Also train the pretrained backbone, in the last third of the run", False)
    teacher: str | None = option(
        "Model", "Also learn from this run or model file, which must have the same classes", by_default="none"
    )
    unlabeled: str | None = option(
        "Model", "With --teacher, a folder of further images, which the teacher labels", by_default="none"
    )
    flash_kb: float | None = option(
        "Model",
        "For a microcontroller: choose a network whose int8 weights fit into so many kB",
        by_default="no limit",
        within=(0.001, 1e6),
    )
    ram_kb: float | None = option(
        "Model",
        "For a microcontroller: choose an input size whose int8 workspace fits into so many kB",
        by_default="no limit",
        within=(0.001, 1e6),
    )
    architecture: dict[str, Any] = field(default_factory=dict)  # the options of the model

    epochs: int | None = option(
        "Training",
        "How many times training passes over the images",
        by_default="enough for --images-to-see, but from 4 to 100, and at most 25 on a backbone",
        within=(1, MOST_EPOCHS),
    )
    images_to_see: int = option(
        "Training",
        "Without --epochs, train until so many images have been seen",
        25_000,
        by_default="25,000, or more under the presets for photographs and chips",
        within=(1, 10**12),
    )
    minutes: float | None = option(
        "Training",
        "Fit training into so many minutes. The clock then decides, so the run does not repeat bit for bit",
        by_default="no limit",
        within=(0.001, 1_000_000),
    )
    batch_size: int | None = option(
        "Training",
        "The most images in one step of training, over all processes",
        by_default="64, or 32 for a network from scratch on few images",
        within=(1, 1_000_000),
    )
    optimizer: Literal["muon", "muon-all", "adamw", "adam", "sgd"] = option(
        "Training",
        "adamw; muon, which orthogonalises the updates of the hidden convolutions; muon-all, which does so for every"
        " convolution and suits capsnet; or adam or sgd, whose weight decay is an L2 penalty",
        "adamw",
        by_default="adamw, or muon under some presets",
    )
    learning_rate: float = option(
        "Training",
        "The size of the optimiser's steps, at its peak",
        1e-2,
        by_default="that of the model, such as 0.01 for matrix and 0.001 for capsnet",
        within=(1e-12, 1e12),
    )
    trunk_rate_factor: float = option(
        "Training",
        "Multiply the learning rate by this in the layers under the capsules. 0 keeps their weights",
        1.0,
        by_default="1, or 0.003 on a backbone",
        within=(0, 1000),
    )
    weight_decay: float = option(
        "Training",
        "How strongly the weights are pulled towards zero",
        0.01,
        by_default="that of the model or the preset, such as 0.05 for matrix",
        within=(0, 100),
    )
    schedule: Literal["linear", "constant"] = option(
        "Training", "After the warm-up, the learning rate falls to zero under linear, or stays constant", "linear"
    )
    warmup: float = option(
        "Training", "The share of the steps over which the learning rate rises to its peak", 0.15, within=(0, 1)
    )
    decay: float = option("Training", "Also multiply the learning rate by this after each epoch", 1.0, within=(1e-6, 1))
    decay_steps: int = option(
        "Training", "Apply --decay after so many steps, and not after each epoch. 0 turns it off", 0, within=_STEPS
    )
    least_rate: float = option(
        "Training", "Let --decay bring the learning rate no lower than this", 0.0, within=(0, 1e12)
    )
    milestones: tuple[int, ...] | None = option(
        "Training",
        "Divide the learning rate by 10 after each of these epochs, as 30,60",
        by_default="none",
        within=_STEPS,
    )
    plateau: int = option(
        "Training",
        "Divide the learning rate by 10 after so many epochs without a gain in validation. 0 turns it off",
        0,
        within=_STEPS,
    )
    patience: int = option(
        "Training", "Stop after so many epochs without a gain in validation. 0 turns it off", 0, within=_STEPS
    )
    priors: Literal["auto", "equal", "data"] = option(
        "Training",
        "Answer as if the classes were equal in number, or as common as in the data. auto takes equal if one class "
        "of your own data has five times the images of another",
        "auto",
    )
    keep: Literal["best", "last"] = option(
        "Training",
        "Keep the weights of the epoch that validates best, or those of the last",
        "best",
        by_default="best, or last on a backbone and for a chip",
    )

    device: str = option(
        "Machine",
        "Where to compute: cpu, cuda, cuda:N, or mps for an Apple GPU. auto takes a CUDA GPU if there is one",
        "auto",
    )
    backend: Literal["auto", "reference", "cpu", "triton"] = option(
        "Machine",
        "What routes the capsules: the cpu or triton kernels, or the reference in plain PyTorch. auto takes a "
        "kernel where one fits",
        "auto",
    )
    precision: Precision | None = option(
        "Machine",
        "The arithmetic: float32, bfloat16, int8 for a frozen backbone, or auto for the fastest that the hardware has",
        by_default="auto for a frozen backbone, and otherwise float32",
    )
    compile: bool = option("Machine", "Pass the model through torch.compile, which takes minutes at first", False)
    tensorboard: bool = option(
        "Machine", "Also write each epoch's metrics for TensorBoard, which needs the extra of that name", False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.decay < 1 or not self.decay_steps, "decay_steps has no effect without a decay below 1.")
        require(self.decay < 1 or not self.least_rate, "least_rate has no effect without a decay below 1.")
        require(
            self.teacher or not self.unlabeled, "Only a teacher can label the images of --unlabeled. Add --teacher."
        )
        require(
            not (self.teacher and (self.cross_fit or self.folds)),
            "Folds would score the model on images that its teacher may know. Leave out --cross-fit and --folds.",
        )
        require(self.backbone or not self.finetune, "finetune trains a pretrained backbone. Name one with --backbone.")

    @property
    def has_budget(self) -> bool:
        """Whether the network has to fit a chip's flash or RAM."""
        return self.flash_kb is not None or self.ram_kb is not None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """Return the recipe of flat settings, in which the model's options stand beside the others."""
        own_names = {member.name for member in fields(cls)}
        own = {name: value for name, value in settings.items() if name in own_names}
        architecture = {name: value for name, value in settings.items() if name not in own_names and value is not None}
        architecture.pop("preset", None)
        return cls(**own, architecture=architecture)

    def __getattr__(self, name: str) -> Any:
        """Let an option of the model read as an attribute. It is None where it is not set."""
        if name not in architecture_options():
            raise AttributeError(f"A recipe has no {name}.")
        return self.architecture.get(name)

    def to_dict(self) -> dict[str, Any]:
        """Return the flat settings that are not None, section by section."""
        values = {name: getattr(self, name) for name in declarations(Recipe)} | self.architecture
        return {name: values[name] for name in all_options() if values.get(name) is not None}

    def with_backbone_description(self, description: dict[str, Any] | None) -> Self:
        """Return the recipe with the description of its pretrained backbone, so that none is fetched."""
        if not description:
            return self
        return replace(self, architecture=self.architecture | {"backbone_description": description})


# This option says what lies under a recipe, so it is no part of one.
_PRESET = Declaration(
    Literal["auto", "none"], "Model", "auto suits the defaults to the data, and none keeps those of the model", "auto"
)


def all_options() -> dict[str, Declaration]:
    """Return every option that a flag, a recipe file or a keyword can set, section by section."""
    options = declarations(Recipe) | {"preset": _PRESET} | architecture_options()
    sections = get_args(Section)
    return dict(sorted(options.items(), key=lambda item: sections.index(item[1].section)))


def names_in(section: Section) -> list[str]:
    return [name for name, declaration in all_options().items() if declaration.section == section]
