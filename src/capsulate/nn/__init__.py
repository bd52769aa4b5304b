"""Capsule layers, routing rules, losses and decoders, for use behind any backbone."""

from capsulate.nn.capsules import Capsules
from capsulate.nn.decoders import Decoder
from capsulate.nn.losses import class_loss, margin_loss, spread_loss
from capsulate.nn.matrix import ClassCapsules, ConvCapsules, PrimaryCapsules
from capsulate.nn.norm import BatchNorm
from capsulate.nn.routing import (
    EMRouting,
    InvertedAttention,
    LayerSizes,
    Routing,
    SelfRouting,
    VariationalRouting,
    register_variant,
)
from capsulate.nn.vector import VectorClassCapsules, VectorPrimaryCapsules
from capsulate.ops import Gaussians, Moments, Votes, squash

__all__ = [
    "BatchNorm",
    "Capsules",
    "ClassCapsules",
    "ConvCapsules",
    "Decoder",
    "EMRouting",
    "Gaussians",
    "InvertedAttention",
    "LayerSizes",
    "Moments",
    "PrimaryCapsules",
    "Routing",
    "SelfRouting",
    "VariationalRouting",
    "VectorClassCapsules",
    "VectorPrimaryCapsules",
    "Votes",
    "class_loss",
    "margin_loss",
    "register_variant",
    "spread_loss",
    "squash",
]
