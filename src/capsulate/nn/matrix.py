"""Matrix capsule layers. A layer owns geometry and weights; its routing rule owns the iteration."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from capsulate.memory import require_memory
from capsulate.nn.capsules import Capsules
from capsulate.nn.norm import BatchNorm
from capsulate.nn.routed import RuledLayer
from capsulate.nn.routing import LayerSizes, Routing, routing_for
from capsulate.ops import Votes, Window, cast_votes
from capsulate.validation import require


class PrimaryCapsules(nn.Module):
    """Turns features [N, channels, H, W] into a grid of capsules, each read from the channels at one position."""

    def __init__(self, channels: int, types: int, pose_size: int = 4) -> None:
        super().__init__()
        self.pose = nn.Conv2d(channels, types * pose_size**2, 1)
        self.activation = nn.Conv2d(channels, types, 1)

    def forward(self, features: Tensor) -> Capsules:
        features = features.permute(0, 2, 3, 1)
        poses = F.linear(features, self.pose.weight.flatten(1), self.pose.bias)
        logits = F.linear(features, self.activation.weight.flatten(1), self.activation.bias)
        return Capsules(poses.unflatten(-1, (self.activation.out_channels, -1)), logits.sigmoid())


class RoutedCapsules(RuledLayer):
    """What convolutional and class capsules share."""

    padding = 0

    def __init__(
        self, children: int, parents: int, window: Window, iterations: int, variant: str | Routing, pose_size: int
    ) -> None:
        super().__init__()
        require(min(children, parents, iterations, window.stride) >= 1, "Types, iterations and stride start at 1.")
        require(pose_size >= 2, f"pose_size must be at least 2, not {pose_size}.")
        self.window = window
        self.routing = routing_for(variant)
        self.iterations = iterations if self.routing.takes_iterations else 1
        shape = torch.Size([window.taps * children, parents, pose_size, pose_size])
        require_memory(4 * shape.numel(), "A capsule layer's weights", "Use fewer types or classes.")
        entries = pose_size**2
        sizes = LayerSizes(shape[0], parents, entries, entries, tuple(shape))
        weight = self.routing.initial_weight(sizes)
        size = weight.shape[3] if weight.shape[2] == entries else entries  # a linear map sets the parents' size
        self._learn(weight, self.routing.initial_parameters(sizes._replace(parent_size=size)))
        if self.routing.batch_norm != "none":
            affine = self.routing.batch_norm == "affine"
            # No loss reads the class poses, so a scale and shift on them would never get a gradient.
            self.pose_norm = BatchNorm(parents * size, affine=affine and window.size > 0)
            self.logit_norm = BatchNorm(parents, affine=affine)

    def cast_votes(self, children: Capsules) -> Votes:
        """Return the votes that the rule is handed for these children, with any padding around them."""
        poses, activations = children
        if not self.routing.weigh_children:
            activations = 0 * activations + 1  # a zero gradient, not none: DistributedDataParallel waits for each
        if self.padding:
            around = (self.padding,) * 4
            poses, activations = F.pad(poses, (0, 0, 0, 0, *around)), F.pad(activations, (0, 0, *around))
        return cast_votes(poses, activations, self.weight, self.window)

    def route(
        self, children: Capsules, earlier: Tensor | None = None, iterations: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the parents' poses [N, Y, X, types, entries] and their logits [N, Y, X, types].

        A rule that can will go on from `earlier` poses of the parents. `iterations` stands in for the layer's own.
        """
        poses, logits = self._routed(self.cast_votes(children), earlier, iterations)
        if self.routing.batch_norm != "none":
            poses = self.pose_norm(poses.flatten(0, 2).flatten(1)).reshape(poses.shape)
            logits = self.logit_norm(logits.flatten(0, 2)).reshape(logits.shape)
        return poses, logits

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]} → {self.weight.shape[1]}, {self.window}, iterations={self.iterations}"


class ConvCapsules(RoutedCapsules):
    """Routes a grid of capsules [N, H, W, child_types] to another, [N, Y, X, parent_types]. Padding is inactive."""

    def __init__(
        self,
        child_types: int,
        parent_types: int,
        window: int = 3,
        stride: int = 1,
        *,
        padding: int = 0,
        iterations: int = 2,
        variant: str | Routing = "normalized",
        pose_size: int = 4,
    ) -> None:
        require(window >= 1, f"window must be at least 1, not {window}.")
        require(0 <= padding < window, f"padding must be from 0 to below the window of {window}, not {padding}.")
        super().__init__(child_types, parent_types, Window(window, stride), iterations, variant, pose_size)
        self.padding = padding

    def forward(self, children: Capsules, earlier: Tensor | None = None, iterations: int | None = None) -> Capsules:
        """Return the parents. `route` describes the last two arguments."""
        poses, logits = self.route(children, earlier, iterations)
        return Capsules(poses, logits.sigmoid())


class ClassCapsules(RoutedCapsules):
    """Routes a grid of capsules of any size to one capsule per class, [N, classes]."""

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
        """Return the activations before their sigmoid [N, classes], for cross-entropy."""
        return self.route(children)[1].flatten(1)
