"""What the vector-capsule models share: lengths as scores, margin loss, and a decoder that only training runs."""

from abc import abstractmethod
from dataclasses import asdict, replace

import torch
from torch import Tensor, nn

from capsulate.models.base import ModelOutput, Shape, Targets, TrunkAndHead
from capsulate.nn import Capsules, Decoder, VectorClassCapsules, VectorPrimaryCapsules, margin_loss
from capsulate.nn.routing import EMRouting, Routing, VariationalRouting, routing_for
from capsulate.ops import length
from capsulate.options.vector import VectorOptions
from capsulate.validation import require

RECONSTRUCTION_WEIGHT = 0.0005


def rule_of(options: VectorOptions) -> Routing | None:
    """Return the rule that stands in for dynamic routing, if there is one."""
    return routing_for(options.variant, options.routing) if options.variant else None


class VectorModel(TrunkAndHead):
    """A model with one or more heads of class capsules. Each head has its own margin loss."""

    fixed_size = True  # each child position has its own weights
    options: VectorOptions
    decoder: Decoder | None

    def __init__(self, input_shape: Shape, classes: int, options: VectorOptions) -> None:
        super().__init__(input_shape, classes, options)
        self.parents = classes + options.spare_class

    @classmethod
    def complete_options(cls, options: VectorOptions) -> VectorOptions:
        rule = rule_of(options)
        if rule is None:
            return options
        is_em = type(rule) in (EMRouting, VariationalRouting)
        require(not is_em, f"A vector model has no option variant={options.variant}, whose result is an activation.")
        return replace(options, routing=asdict(rule), iterations=options.iterations if rule.takes_iterations else (1,))

    def add_decoder(self, size: int, channels: int, width: int = 512) -> None:
        self.decoder = None
        if self.options.decoder != "none":
            shape = channels, *self.input_shape[1:]
            self.decoder = Decoder(self.parents, size, shape, dense=self.options.decoder == "dense", width=width)

    @abstractmethod
    def heads(self, features: Tensor) -> list[Tensor]:
        """Return each head's capsules [N, parents, its size]."""

    def forward_head(self, features: Tensor) -> ModelOutput:
        """The extra `poses` are the heads joined, with any spare class, as the decoder takes them."""
        heads = self.heads(features)
        poses = torch.cat(heads, -1)
        extras = {"poses": poses, "head_lengths": torch.stack([length(head) for head in heads])}
        class_poses = poses[:, : self.classes]
        return ModelOutput(length(class_poses), class_poses.flatten(1), extras)

    def forward_capsules(self, features: Tensor) -> Capsules:
        output = self.forward_head(features)
        return Capsules(output.extras["poses"][:, : self.classes], output.logits)

    def scores(self, logits: Tensor) -> Tensor:
        return logits

    def head_loss(self, output: ModelOutput, targets: Targets) -> Tensor:
        loss = torch.stack([margin_loss(lengths, targets.labels) for lengths in output.extras["head_lengths"]]).sum()
        if self.decoder is None:
            return loss
        assert targets.images is not None
        drawn: Tensor = self.decoder(output.extras["poses"], targets.labels)
        wanted = targets.images if drawn.shape == targets.images.shape else targets.images.mean(1, keepdim=True)
        return loss + RECONSTRUCTION_WEIGHT * (drawn - wanted).square().sum((1, 2, 3)).mean()


class SingleHeadModel(VectorModel):
    """A trunk, primary capsules, class capsules of 16 entries, and a decoder."""

    def __init__(self, input_shape: Shape, classes: int, options: VectorOptions) -> None:
        super().__init__(input_shape, classes, options)
        self.trunk, (channels, height, width) = self.build_trunk()
        self.primary = VectorPrimaryCapsules(channels, options.types[0])
        self.head = VectorClassCapsules(
            self.primary.count(height, width), self.parents, iterations=options.iterations[0], variant=rule_of(options)
        )
        self.add_decoder(16, input_shape[0])

    @abstractmethod
    def build_trunk(self) -> tuple[nn.Module, Shape]:
        """Return the trunk, and the shape of its features."""

    def heads(self, features: Tensor) -> list[Tensor]:
        return [self.head(self.primary(features))]
