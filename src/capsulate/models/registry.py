"""A network of one's own, as a model like the others."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import fields, make_dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from capsulate.models.base import MODELS, Model, Options, Shape
from capsulate.nn import Capsules, class_loss, margin_loss
from capsulate.ops import length
from capsulate.options.declaration import declare
from capsulate.validation import require

RECIPES: dict[str, Mapping[str, Any]] = {}  # the defaults of the registered models

_USUAL_RECIPE = {"standardize": "dataset", "learning_rate": 0.003}


def register_model(name: str, network: Callable[..., nn.Module], *, recipe: Mapping[str, Any] | None = None) -> None:
    """Let `model=name` mean this network, in this process. Register it again before loading such a model.

    Args:
        network: Called as `network(input_shape, classes, **options)`, it gives a module from standardised images to
            logits [N, classes], class vectors [N, classes, size] or `Capsules`. Its further arguments, which need
            defaults, are the model's options. Or a subclass of `Model`, which has its own loss.
        recipe: Its default settings for `train`.
    """
    name = name.lower()
    require(name.replace("-", "").replace("_", "").isalnum(), f"A model's name is letters, digits and -, not {name!r}.")
    is_model = isinstance(network, type) and issubclass(network, Model)
    is_free = name not in MODELS or name in RECIPES or MODELS[name] is network
    require(is_free, f"There is already a model {name!r}. Choose a new name.")
    options: Any = getattr(network, "options_type", Options) if is_model else _options_of(network)
    for each in fields(options):
        declare(options, each.name)
    members = {"name": name, "options_type": options} | ({} if is_model else {"build": staticmethod(network)})
    base: Any = network if is_model else _OwnNetwork
    MODELS[name] = (
        base
        if vars(base).get("name") == name and "options_type" in vars(base)
        else type(base.__name__, (base,), members)
    )
    RECIPES[name] = _USUAL_RECIPE | dict(recipe or {})


def _options_of(network: Callable[..., nn.Module]) -> type:
    arguments = list(inspect.signature(network).parameters.values())
    require(len(arguments) > 1, "A network is built from input_shape and classes. Let it take both.")
    own = []
    for each in (each for each in arguments[2:] if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)):
        default = tuple(each.default) if isinstance(each.default, list) else each.default
        item = default[0] if isinstance(default, tuple) and default else default
        is_plain = type(item) in (bool, int, float, str)
        require(is_plain, f"The option {each.name} needs a default that is a number, text, or a tuple of such.")
        kind: Any = float if each.annotation in (float, "float") else type(item)
        own.append((each.name, tuple[kind, ...] if isinstance(default, tuple) else kind, default))
    return make_dataclass("OwnOptions", own, bases=(Options,), frozen=True)


class _OwnNetwork(Model):
    """Logits learn by cross-entropy, and capsules by the margin loss."""

    build: ClassVar[Callable[..., nn.Module]]
    fixed_size = True

    def __init__(self, input_shape: Shape, classes: int, options: Options) -> None:
        super().__init__(input_shape, classes, options)
        own = {each.name: getattr(options, each.name) for each in fields(options)[len(fields(Options)) :]}
        self.network = type(self).build(input_shape, classes, **own)
        require(isinstance(self.network, nn.Module), f"The network of {self.name} must be a torch module.")
        self._gives_logits = False  # known from its first output on, and only an output is ever scored

    def _output(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Poses [N, classes, size], and logits [N, classes]."""
        output = self.network(self.prepare(images).contiguous())
        if isinstance(output, Tensor):
            self._gives_logits = output.ndim == 2
            output = (output[..., None], output) if self._gives_logits else (output, length(output))
        is_fit = isinstance(output, tuple) and len(output) == 2 and output[1].shape[1:] == (self.classes,)
        require(
            is_fit, f"The network of {self.name} must give [N, {self.classes}], [N, {self.classes}, size] or Capsules."
        )
        return output[0], output[1]

    def logits(self, images: Tensor) -> Tensor:
        return self._output(images)[1]

    def scores(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1) if self._gives_logits else logits

    def capsules(self, images: Tensor) -> Capsules:
        poses, logits = self._output(images)
        return Capsules(poses, self.scores(logits))

    def loss(self, images: Tensor, labels: Tensor, epoch: int | Tensor = 0) -> Tensor:
        logits = self.logits(images)
        return class_loss(logits, labels) if self._gives_logits else margin_loss(logits, labels)

    def trunk_parameters(self) -> Any:
        return getattr(self.network, "trunk", nn.Identity()).parameters()
