"""Changes to the `normalized` capsules that the study tries. Importing this registers them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils import parametrize

import capsulate
from capsulate import nn
from capsulate.models.base import ModelOutput, Shape, Targets
from capsulate.models.matrix import MatrixCapsuleNetwork
from capsulate.models.trunks import Trunk
from capsulate.options.matrix import MatrixOptions
from capsulate.settings.files import read_recipe

_USUAL = nn.EMRouting()
_PACE = 4  # or a short run could hardly move the sharpness
_SKEW = 0.2


@dataclass(frozen=True)
class LearnedSharpness(nn.Routing):
    """Each layer learns its likelihood weight."""

    def initial_parameters(self, sizes: nn.LayerSizes) -> dict[str, Tensor]:
        return {"beta_a": torch.zeros(sizes.parents), "sharpness": torch.zeros(1)}

    def route(self, votes: nn.Votes, iterations: int, biases: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        parents, tau = None, _USUAL.likelihood_weight * (_PACE * biases["sharpness"]).exp()
        for _ in range(iterations):
            _, mean, variance = votes.step(parents)
            variance = variance + _USUAL.variance_floor
            log_sigma = 0.5 * variance.log().sum(-1)
            logit = biases["beta_a"] - log_sigma / mean.shape[-1]
            parents = nn.Gaussians(mean, tau / variance, F.logsigmoid(logit) - tau * log_sigma)
        return mean, logit


@dataclass(frozen=True)
class RisingOptions(MatrixOptions):
    rise: int = capsulate.option("Architecture", "The training images over which the sharpness rises", 25_000)


class RisingSharpness(MatrixCapsuleNetwork):
    """The likelihood weight grows geometrically to the paper's 1."""

    options_type = RisingOptions

    def __init__(self, input_shape: Shape, classes: int, options: RisingOptions, trunk: Trunk) -> None:
        super().__init__(input_shape, classes, options, trunk)
        self.register_buffer("seen", torch.zeros(()))

    def forward_head(self, features: Tensor) -> ModelOutput:
        self.seen += len(features) * self.training
        tau = _USUAL.likelihood_weight ** max(0, 1 - self.seen.item() / self.options.rise)
        for layer in *self.convolutional, self.head:
            layer.routing = replace(layer.routing, likelihood_weight=tau)
        return super().forward_head(features)


class _SameAtEveryTap(torch.nn.Module):
    def __init__(self, taps: int) -> None:
        super().__init__()
        self.taps = taps

    def forward(self, weight: Tensor) -> Tensor:
        return weight.repeat(self.taps, 1, 1, 1)

    def right_inverse(self, weight: Tensor) -> Tensor:
        return weight[: len(weight) // self.taps].clone()


class SharedVotes(MatrixCapsuleNetwork):
    """A child votes alike wherever it lies in a window, as in Aff-CapsNets."""

    options_type = MatrixOptions

    def __init__(self, input_shape: Shape, classes: int, options: MatrixOptions, trunk: Trunk) -> None:
        super().__init__(input_shape, classes, options, trunk)
        for layer in self.convolutional:
            parametrize.register_parametrization(layer, "weight", _SameAtEveryTap(layer.window.taps))


@dataclass(frozen=True)
class FollowingOptions(MatrixOptions):
    following: float = capsulate.option("Architecture", "The weight of the loss on poses", 1.0)


class FollowingPoses(MatrixCapsuleNetwork):
    """Each image is also seen under a random linear map, by which its mean poses should be multiplied too."""

    options_type = FollowingOptions

    def forward_features(self, images: Tensor) -> Tensor:
        """The loss needs two views of each image in one batch, so the trunk counts as part of the head."""
        return images

    def forward_head(self, features: Tensor) -> ModelOutput:
        return super().forward_head(super().forward_features(features))

    def forward_capsules(self, features: Tensor) -> nn.Capsules:
        return super().forward_capsules(super().forward_features(features))

    def forward_loss(self, images: Tensor, targets: Targets) -> Tensor:
        maps = (torch.eye(2) + _SKEW * (2 * torch.rand(len(images), 2, 2) - 1)).to(images.device)
        grid = F.affine_grid(F.pad(maps.inverse(), (0, 1)), list(images.shape), align_corners=False)
        both = torch.cat([images, F.grid_sample(images, grid, padding_mode="border", align_corners=False)])
        output = self.forward_head(both)
        before, after = output.embeddings.unflatten(1, (-1, 4, 4))[:, :, :2].chunk(2)
        # Relative to the change that is asked for, or poses of zero would do.
        wanted = maps[:, None] @ before
        error = (after - wanted).square().mean() / (wanted - before).square().mean()
        return (
            self.head_loss(output, replace(targets, labels=targets.labels.repeat(2))) + self.options.following * error
        )


nn.register_variant("learned-sharpness", LearnedSharpness())
for name, model in {"rising": RisingSharpness, "shared": SharedVotes, "following": FollowingPoses}.items():
    capsulate.register_model(name, model, recipe=read_recipe("default-matrix"))
