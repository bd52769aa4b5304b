"""Logistic regression on a frozen backbone: a control in itself, and what the other heads refine."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from capsulate.models.backbone import DEFAULT_BACKBONE, Backbone, describe
from capsulate.models.base import Options, Shape, SoftmaxModel
from capsulate.models.hub import located
from capsulate.nn.losses import class_loss, each_class_loss
from capsulate.options.declaration import option

_PENALTY = 3.0  # on half the squared weights, against the summed cross-entropy of features with unit spread
_SLOWNESS = 0.01  # the probe begins at its optimum, so training should hardly move it
_DROPOUT = 0.2
_IMAGES_FOR_HALF = 80  # of a class, at which a head counts as much as the probe


@dataclass(frozen=True)
class BackboneOptions(Options):
    backbone: str = option(
        "Architecture",
        "A pretrained network: auto, none, a Hugging Face name or a folder",
        DEFAULT_BACKBONE,
    )
    # What `describe` gave. With it nothing is fetched, and the weights are left to a stored file.
    backbone_description: dict[str, Any] | None = None


class Centring(nn.Module):
    """Features [N, 1 + positions, width] about their mean. One scale for a whole layer keeps its metric."""

    token: Tensor
    grid: Tensor
    scale: Tensor

    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.widths = widths
        for name, value in ("token", 0.0), ("grid", 0.0), ("scale", 1.0):
            self.register_buffer(name, torch.full([sum(widths)], value))

    def fit(self, features: Tensor) -> None:
        """Once only: the layers above come to depend on it."""
        if self.grid.any():
            return
        self.token.copy_(features[:, 0].mean(0))
        self.grid.copy_(features[:, 1:].mean((0, 1)))
        variances = (features[:, 1:] - self.grid).square().mean((0, 1)).split(self.widths)
        self.scale.copy_(torch.cat([each.mean().clamp_min(1e-12).rsqrt().expand_as(each) for each in variances]))

    def summary(self, features: Tensor) -> Tensor:
        """[N, 2 * its width]: the last layer's class token and mean token."""
        both = torch.stack([features[:, 0] - self.token, features[:, 1:].mean(1) - self.grid], 1) * self.scale
        return both[..., : self.widths[0]].flatten(1)

    def tokens(self, features: Tensor) -> Tensor:
        return (features[:, 1:] - self.grid) * self.scale


class Probe(nn.Module):
    images: Tensor  # of a class, on which it was solved

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(classes, width)), nn.Parameter(torch.zeros(classes))
        self.register_buffer("images", torch.zeros(()))

    def forward(self, summary: Tensor) -> Tensor:
        return _SLOWNESS * F.linear(summary, self.weight, self.bias)

    def solve(self, summary: Tensor, labels: Tensor, weights: Tensor) -> None:
        """By L-BFGS, since on few images Adam ends at a worse solution. `weights` [N] say how many images a row is.

        The penalty is on the distance from the present weights, so a fine-tuned probe keeps what it knew.
        """
        start = _SLOWNESS * self.weight.detach()
        weight, bias = start.clone().requires_grad_(), (_SLOWNESS * self.bias.detach()).requires_grad_()
        solver = torch.optim.LBFGS([weight, bias], max_iter=200, history_size=20, line_search_fn="strong_wolfe")
        penalty = _PENALTY * summary.square().mean().clamp_min(1e-12)

        def objective() -> Tensor:
            solver.zero_grad()
            errors = each_class_loss(F.linear(summary, weight, bias), labels)
            loss: Tensor = (errors @ weights + penalty / 2 * (weight - start).square().sum()) / weights.sum()
            loss.backward()
            return loss

        solver.step(objective)
        with torch.no_grad():
            self.weight.copy_(weight / _SLOWNESS)
            self.bias.copy_(bias / _SLOWNESS)
            self.images.add_(weights.sum() / len(bias))


class LinearProbe(SoftmaxModel):
    name, options_type = "linear-probe", BackboneOptions
    options: BackboneOptions
    fixed_size = True

    def __init__(self, input_shape: Shape, classes: int, options: BackboneOptions) -> None:
        name, description = options.backbone, options.backbone_description
        if fetches := description is None:
            name, description = located(name), describe(name)
        assert description is not None
        trunk = Backbone(name, description, input_shape)
        if fetches and not trunk.mean.is_meta:
            trunk.load_pretrained()
        super().__init__(input_shape, classes, replace(options, backbone=name, backbone_description=description))
        self.trunk, self.feature_shape = trunk, (1 + math.prod(trunk.grid), trunk.width)
        self.centring, self.probe = Centring(trunk.widths), Probe(2 * trunk.widths[0], classes)

    def encode(self, images: Tensor) -> Tensor:
        """[N, *feature_shape], which is also accepted."""
        features: Tensor = images if images.shape[1:] == self.feature_shape else self.trunk(self.prepare(images))
        return features

    def logits(self, images: Tensor) -> Tensor:
        return self.probe.forward(self.centring.summary(self.encode(images))).to(images.dtype)

    def _with_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encode(images)
        return self.logits(features), self.centring.summary(features)

    def loss(self, images: Tensor, labels: Tensor, epoch: int | Tensor = 0) -> Tensor:
        return class_loss(LinearProbe.logits(self, images), labels)


class RefinedProbe(LinearProbe):
    """The probe and a head on the grid of tokens, each with its own loss. The more images, the more the head counts."""

    _with_features = LinearProbe._with_features

    @abstractmethod
    def head_logits(self, tokens: Tensor) -> Tensor:
        """[N, classes], from [N, positions, width]."""

    @abstractmethod
    def head_loss(self, tokens: Tensor, labels: Tensor, epoch: int | Tensor) -> Tensor: ...

    def tokens(self, features: Tensor) -> Tensor:
        tokens = self.centring.tokens(features)
        return tokens * F.dropout(torch.ones_like(tokens[:, :1]), _DROPOUT) if self.training else tokens

    def logits(self, images: Tensor) -> Tensor:
        features, seen = self.encode(images), self.probe.images
        share = torch.where(seen > 0, seen / (seen + _IMAGES_FOR_HALF), 0.5)
        return ((1 - share) * super().logits(features) + share * self.head_logits(self.tokens(features))).to(
            images.dtype
        )

    def loss(self, images: Tensor, labels: Tensor, epoch: int | Tensor = 0) -> Tensor:
        features = self.encode(images)
        return super().loss(features, labels) + self.head_loss(self.tokens(features), labels, epoch)
