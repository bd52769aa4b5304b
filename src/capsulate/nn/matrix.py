"""Matrix capsule layers. A layer owns geometry and weights; its routing rule owns the iteration."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from capsulate.memory import require_memory
from capsulate.nn.capsules import Capsules
from capsulate.nn.norm import BatchNorm
from capsulate.nn.routing import Routing, routing_for
from capsulate.ops import Window, cast_votes
from capsulate.validation import require


class PrimaryCapsules(nn.Module):
    """Features [N, channels, H, W] to a grid of capsules, each read from the channels at one position."""

    def __init__(self, channels: int, types: int, pose_size: int = 4) -> None:
        super().__init__()
        self.pose = nn.Conv2d(channels, types * pose_size**2, 1)
        self.activation = nn.Conv2d(channels, types, 1)

    def forward(self, features: Tensor) -> Capsules:
        features = features.permute(0, 2, 3, 1)
        poses = F.linear(features, self.pose.weight.flatten(1), self.pose.bias)
        logits = F.linear(features, self.activation.weight.flatten(1), self.activation.bias)
        return Capsules(poses.unflatten(-1, (self.activation.out_channels, -1)), logits.sigmoid())


class RoutedCapsules(nn.Module):
    """What convolutional and class capsules share. `iterations` may be changed at any time."""

    def __init__(
        self, children: int, parents: int, window: Window, iterations: int, variant: str | Routing, pose_size: int
    ) -> None:
        super().__init__()
        require(min(children, parents, iterations, window.stride) >= 1, "Types, iterations and stride start at 1.")
        require(pose_size >= 2, f"pose_size must be at least 2, not {pose_size}.")
        self.window, self.iterations, self.routing = window, iterations, routing_for(variant)
        shape = torch.Size([window.taps * children, parents, pose_size, pose_size])
        require_memory(4 * shape.numel(), "A capsule layer's weights", "Use fewer types or classes.")
        self.weight = nn.Parameter(self.routing.initial_weight_std * torch.randn(shape))
        for name in self.routing.biases:
            self.register_parameter(name, nn.Parameter(torch.zeros(parents)))
        if self.routing.batch_norm != "none":
            affine = self.routing.batch_norm == "affine"
            # No loss reads the class poses, so a scale and shift on them would never get a gradient.
            self.pose_norm = BatchNorm(parents * pose_size**2, affine=affine and window.size > 0)
            self.logit_norm = BatchNorm(parents, affine=affine)

    def route(self, children: Capsules) -> tuple[Tensor, Tensor]:
        """Parents' poses [N, Y, X, types, entries], and their activations before the sigmoid [N, Y, X, types]."""
        poses, activations = children
        if not self.routing.weigh_children:
            activations = 0 * activations + 1  # a zero gradient, not none: DistributedDataParallel waits for each
        votes = cast_votes(poses, activations, self.weight, self.window)
        biases = {name: getattr(self, name) for name in self.routing.biases}
        poses, logits = self.routing.route(votes, self.iterations, biases)
        poses, logits = poses.to(self.weight.dtype), logits.to(self.weight.dtype)  # routing is never in half precision
        if self.routing.batch_norm != "none":
            poses = self.pose_norm(poses.flatten(0, 2).flatten(1)).reshape(poses.shape)
            logits = self.logit_norm(logits.flatten(0, 2)).reshape(logits.shape)
        return poses, logits

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]} → {self.weight.shape[1]}, {self.window}, iterations={self.iterations}"


class ConvCapsules(RoutedCapsules):
    """A grid of capsules [N, H, W, child_types] to a smaller one [N, Y, X, parent_types]. There is no padding."""

    def __init__(
        self,
        child_types: int,
        parent_types: int,
        window: int = 3,
        stride: int = 1,
        *,
        iterations: int = 2,
        variant: str | Routing = "normalized",
        pose_size: int = 4,
    ) -> None:
        require(window >= 1, f"window must be at least 1, not {window}.")
        super().__init__(child_types, parent_types, Window(window, stride), iterations, variant, pose_size)

    def forward(self, children: Capsules) -> Capsules:
        poses, logits = self.route(children)
        return Capsules(poses, logits.sigmoid())


class ClassCapsules(RoutedCapsules):
    """A grid of capsules of any size to one capsule per class, [N, classes]."""

    def __init__(
        self,
        child_types: int,
        classes: int,
        *,
        iterations: int = 2,
        variant: str | Routing = "normalized",
        pose_size: int = 4,
    ) -> None:
        super().__init__(child_types, classes, Window(), iterations, variant, pose_size)

    def forward(self, children: Capsules) -> Capsules:
        poses, logits = self.route(children)
        return Capsules(poses.flatten(1, 3), logits.flatten(1).sigmoid())

    def logits(self, children: Capsules) -> Tensor:
        """[N, classes]: the activations before their sigmoid, for cross-entropy."""
        return self.route(children)[1].flatten(1)
