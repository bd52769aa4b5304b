"""Capsule layers, routing rules, losses and decoders, for use behind any backbone."""

from capsulate.nn.capsules import Capsules
from capsulate.nn.decoders import Decoder
from capsulate.nn.losses import margin_loss, spread_loss
from capsulate.nn.matrix import ClassCapsules, ConvCapsules, PrimaryCapsules
from capsulate.nn.routing import EMRouting, Routing, VariationalRouting, register_variant
from capsulate.nn.vector import VectorClassCapsules, VectorPrimaryCapsules
from capsulate.ops import Gaussians, Moments, Votes, squash

__all__ = [
    "Capsules",
    "ClassCapsules",
    "ConvCapsules",
    "Decoder",
    "EMRouting",
    "Gaussians",
    "Moments",
    "PrimaryCapsules",
    "Routing",
    "VariationalRouting",
    "VectorClassCapsules",
    "VectorPrimaryCapsules",
    "Votes",
    "margin_loss",
    "register_variant",
    "spread_loss",
    "squash",
]
