"""What the vector-capsule models share: lengths as scores, margin loss, and a decoder that only training runs."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from capsulate.models.base import Model, Options, Reduction, Shape
from capsulate.nn import Capsules, Decoder, VectorClassCapsules, VectorPrimaryCapsules, margin_loss
from capsulate.nn.routing import EMRouting, Routing, VariationalRouting, routing_for
from capsulate.ops import length
from capsulate.options.declaration import option
from capsulate.validation import require

RECONSTRUCTION_WEIGHT = 0.0005


@dataclass(frozen=True)
class VectorOptions(Options):
    iterations: tuple[int, ...] = (3,)
    types: tuple[int, ...] = (32,)  # of primary capsules
    trunk_widths: tuple[int, ...] = (32,)
    decoder: Literal["plain", "dense", "none"] = option(
        "Architecture", "plain, dense or none, for vector models", "dense"
    )
    spare_class: bool = option("Architecture", "Add a none-of-the-above capsule to a vector model", False)
    variant: str | None = None  # in place of dynamic routing
    routing: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in "iterations", "types", "trunk_widths":
            count = len(getattr(type(self), name))
            require(len(getattr(self, name)) == count, f"This model takes {count} value{'s' * (count > 1)} for {name}.")
        require(self.variant or not self.routing, "routing changes a variant. Name one with --variant.")
        if rule := self.rule:
            is_em = type(rule) in (EMRouting, VariationalRouting)
            require(not is_em, f"A vector model has no option variant={self.variant}, whose result is an activation.")
            object.__setattr__(self, "routing", asdict(rule))
            object.__setattr__(self, "iterations", self.iterations if rule.takes_iterations else (1,))

    @property
    def rule(self) -> Routing | None:
        return routing_for(self.variant, self.routing) if self.variant else None

    def reductions(self) -> Iterable[Reduction]:
        return [(9, 2)]


class VectorModel(Model):
    fixed_size = True  # each child position has its own weights
    options: VectorOptions
    decoder: Decoder | None

    def __init__(self, input_shape: Shape, classes: int, options: VectorOptions) -> None:
        super().__init__(input_shape, classes, options)
        self.parents = classes + options.spare_class

    def add_decoder(self, size: int, channels: int, width: int = 512) -> None:
        kind, shape = self.options.decoder, (channels, *self.input_shape[1:])
        self.decoder = (
            None if kind == "none" else Decoder(self.parents, size, shape, dense=kind == "dense", width=width)
        )

    @abstractmethod
    def heads(self, images: Tensor) -> list[Tensor]:
        """Each head's capsules [N, parents, its size]."""

    def poses(self, images: Tensor) -> Tensor:
        """The heads joined, [N, parents, size], as the decoder takes them."""
        return torch.cat(self.heads(images), -1)

    def capsules(self, images: Tensor) -> Capsules:
        poses = self.poses(images)[:, : self.classes]
        return Capsules(poses, length(poses))

    def logits(self, images: Tensor) -> Tensor:
        return self.capsules(images).activations

    def _with_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        poses, lengths = self.capsules(images)
        return lengths, poses.flatten(1)

    def scores(self, logits: Tensor) -> Tensor:
        return logits

    def loss(self, images: Tensor, labels: Tensor, epoch: int | Tensor = 0) -> Tensor:
        heads = self.heads(images)
        loss = torch.stack([margin_loss(length(head), labels) for head in heads]).sum()
        if self.decoder is None:
            return loss
        drawn: Tensor = self.decoder(torch.cat(heads, -1), labels)
        target = images if drawn.shape == images.shape else images.mean(1, keepdim=True)
        return loss + RECONSTRUCTION_WEIGHT * (drawn - target).square().sum((1, 2, 3)).mean()


class SingleHeadModel(VectorModel):
    """A trunk, primary capsules, class capsules of 16, and a decoder."""

    def __init__(self, input_shape: Shape, classes: int, options: VectorOptions) -> None:
        super().__init__(input_shape, classes, options)
        self.trunk, (channels, height, width) = self.build_trunk()
        self.primary = VectorPrimaryCapsules(channels, options.types[0])
        self.head = VectorClassCapsules(
            self.primary.count(height, width), self.parents, iterations=options.iterations[0], variant=options.rule
        )
        self.add_decoder(16, input_shape[0])

    @abstractmethod
    def build_trunk(self) -> tuple[nn.Module, Shape]:
        """The trunk, and the shape of its features."""

    def heads(self, images: Tensor) -> list[Tensor]:
        return [self.head(self.primary(self.trunk(self.prepare(images))))]
