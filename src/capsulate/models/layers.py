"""The matrix capsule layers above a trunk or a backbone: their rule, how they stack, and their loss."""

from dataclasses import asdict, replace
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn

from capsulate.models.base import Targets
from capsulate.nn import ClassCapsules, ConvCapsules, Routing, spread_loss
from capsulate.nn.routing import routing_for
from capsulate.options.matrix import RoutingOptions
from capsulate.validation import require

OptionsT = TypeVar("OptionsT", bound=RoutingOptions)

_SPREAD_MARGINS = 0.2, 0.1, 0.9


def with_rule(options: OptionsT) -> OptionsT:
    """Return the options with every field of their routing rule, and with the defaults that depend on that rule."""
    rule = routing_for(options.variant, options.routing)
    if rule.loss == "spread":
        require(not options.label_smoothing, "label_smoothing has no effect on the spread loss. Set it to 0.")
        margins = options.spread_margins or _SPREAD_MARGINS
        require(len(margins) == 3, "spread_margins takes 3 values: first, rise and last.")
    else:
        require(not options.spread_margins, "spread_margins has no effect on cross-entropy. Leave it out.")
        margins = ()
    layers = len(options.types)
    if rule.takes_iterations:
        usual = tuple(2 if layer in (0, layers - 1) else 1 for layer in range(layers))
    else:
        require(set(options.iterations) <= {1}, f"{options.variant} does not iterate. Leave out iterations.")
        usual = (1,) * layers
    return replace(
        options,
        variant=options.variant.lower(),
        routing=asdict(rule),
        iterations=options.iterations or usual,
        spread_margins=margins,
    )


def routed_layers(options: RoutingOptions, classes: int) -> tuple[nn.Sequential, ClassCapsules]:
    """Return the convolutional capsule layers, and the class layer."""
    rule, size = routing_for(options.variant, options.routing), options.pose_size
    *iterations, class_iterations = options.iterations
    convolutional = nn.Sequential()
    for types, geometry, count in zip(pairwise(options.types), options.geometry(), iterations, strict=True):
        window, stride, padding = geometry
        layer = ConvCapsules(*types, window, stride, padding=padding, iterations=count, variant=rule, pose_size=size)
        convolutional.append(layer)
    head = ClassCapsules(options.types[-1], classes, iterations=class_iterations, variant=rule, pose_size=size)
    return convolutional, head


def routing_loss(options: RoutingOptions, rule: Routing, logits: Tensor, targets: Targets) -> Tensor:
    """Return the loss that the rule asks for, on the class layer's logits [N, classes]."""
    if rule.loss == "cross-entropy":
        return targets.cross_entropy(rule.logit_scale * logits, options.label_smoothing)
    first, rise, last = options.spread_margins
    margin = torch.as_tensor(first + rise * targets.epoch, dtype=logits.dtype).clamp_max(last)
    return spread_loss(logits.sigmoid(), targets.labels, margin)
