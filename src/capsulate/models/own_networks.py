"""A network of one's own, as a model like the others."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, make_dataclass
from types import NoneType, UnionType
from typing import Any, ClassVar, Union, get_args, get_origin

from torch import Tensor, nn

from capsulate.models.base import Model, Shape
from capsulate.models.registry import MODELS
from capsulate.nn import Capsules, class_loss, margin_loss
from capsulate.ops import length
from capsulate.options.architecture import Options
from capsulate.options.models import MODEL_OPTIONS, options_of_type
from capsulate.options.recipe import all_options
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
    require(name not in MODELS or name in RECIPES, f"There is already a model {name!r}. Choose a new name.")
    subclass = network if isinstance(network, type) and issubclass(network, Model) else None
    if subclass is not None:
        options_type = getattr(subclass, "options_type", Options)
        has_this_name = vars(subclass).get("name") == name
        model = subclass if has_this_name else type(subclass.__name__, (subclass,), {"name": name})
    else:
        options_type = _options_from_arguments(network)
        model = type(_OwnNetwork.__name__, (_OwnNetwork,), {"name": name, "make_network": staticmethod(network)})
    _require_free_names(options_type)
    MODELS[name], MODEL_OPTIONS[name] = model, options_type
    RECIPES[name] = _USUAL_RECIPE | dict(recipe or {})


def _options_from_arguments(network: Callable[..., nn.Module]) -> type[Options]:
    arguments = list(inspect.signature(network).parameters.values())
    require(len(arguments) > 1, "A network is built from input_shape and classes. Let it take both.")
    members = []
    for argument in arguments[2:]:
        if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            continue
        default = tuple(argument.default) if isinstance(argument.default, list) else argument.default
        item = default[0] if isinstance(default, tuple) and default else default
        is_plain = type(item) in (bool, int, float, str)
        require(is_plain, f"The option {argument.name} needs a default that is a number, text, or a tuple of such.")
        kind: Any = float if argument.annotation in (float, "float") else type(item)
        members.append((argument.name, tuple[kind, ...] if isinstance(default, tuple) else kind, default))
    return make_dataclass("OwnOptions", members, bases=(Options,), frozen=True)


def _require_free_names(options_type: type[Options]) -> None:
    """An option may share its name only with another model's option of the same type, since they share a flag."""
    existing = all_options()
    for name, own in options_of_type(options_type).items():
        known = existing.get(name, own)
        require(
            known is own or (known.section == "Architecture" and _kinds(known.annotation) == _kinds(own.annotation)),
            f"There is already an option {name}, which means something else. Give yours another name.",
        )


def _kinds(annotation: Any) -> set[Any]:
    if get_origin(annotation) in (Union, UnionType):
        return set().union(*map(_kinds, get_args(annotation))) - {NoneType}
    return {get_origin(annotation) or annotation}


class _OwnNetwork(Model):
    """A user's module as a model. Logits learn by cross-entropy, and capsules by the margin loss."""

    make_network: ClassVar[Callable[..., nn.Module]]
    fixed_size = True

    def __init__(self, input_shape: Shape, classes: int, options: Options) -> None:
        super().__init__(input_shape, classes, options)
        own_fields = fields(options)[len(fields(Options)) :]
        arguments = {field.name: getattr(options, field.name) for field in own_fields}
        self.network = type(self).make_network(input_shape, classes, **arguments)
        require(isinstance(self.network, nn.Module), f"The network of {self.name} must be a torch module.")
        self._gives_logits = False  # known from its first output on, and only an output is ever scored

    def _poses_and_logits(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return poses [N, classes, size] and logits [N, classes], whichever kind of output the network has."""
        output = self.network(self.prepare(images).contiguous())
        if isinstance(output, Tensor):
            self._gives_logits = output.ndim == 2
            output = (output[..., None], output) if self._gives_logits else (output, length(output))
        require(
            isinstance(output, tuple) and len(output) == 2 and output[1].shape[1:] == (self.classes,),
            f"The network of {self.name} must give [N, {self.classes}], [N, {self.classes}, size] or Capsules.",
        )
        return output[0], output[1]

    def logits(self, images: Tensor) -> Tensor:
        return self._poses_and_logits(images)[1]

    def scores(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1) if self._gives_logits else logits

    def capsules(self, images: Tensor) -> Capsules:
        poses, logits = self._poses_and_logits(images)
        return Capsules(poses, self.scores(logits))

    def loss(self, images: Tensor, labels: Tensor, epoch: int | Tensor = 0) -> Tensor:
        logits = self.logits(images)
        return class_loss(logits, labels) if self._gives_logits else margin_loss(logits, labels)

    def trunk_parameters(self) -> Iterator[nn.Parameter]:
        trunk: nn.Module = getattr(self.network, "trunk", nn.Identity())
        return trunk.parameters()
