"""Routing rules, and the named variants."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from capsulate.nn.routing.em import EMRouting
from capsulate.nn.routing.inverted_attention import InvertedAttention
from capsulate.nn.routing.rule import LayerSizes, Routing
from capsulate.nn.routing.self_routing import SelfRouting
from capsulate.nn.routing.variational import VariationalRouting
from capsulate.plugins import load_plugins
from capsulate.validation import from_mapping, require, unknown

_PUBLISHED = EMRouting(batch_norm="none", loss="spread", likelihood_weight=1.0)

VARIANTS: dict[str, Routing] = {
    "normalized": EMRouting(),
    # The authors' code rescales each child's weights to sum to 1, which cancels its activation.
    "hasani": replace(
        _PUBLISHED,
        weigh_children=False,
        variance_floor=1e-8,
        cost="mass",
        inverse_temperature=1e-3,
        initial_weight_std=1.0,
    ),
    "hinton": replace(
        _PUBLISHED,
        across_positions=True,
        variance_floor=5e-4,
        cost="scaled-mass",
        inverse_temperature=0.01,
        annealing=0.95,
        initial_weight_std=0.5,
    ),
    "variational": VariationalRouting(),
    "self-routing": SelfRouting(),
    "inverted-attention": InvertedAttention(),
}


def register_variant(name: str, routing: Routing) -> None:
    """Let `variant=name` mean this rule, in this process. Register it again before loading such a model."""
    known = VARIANTS.get(name.lower(), routing)
    is_free = known is routing or known == routing
    require(is_free, f"There is already a variant {name!r}. Choose a new name.")
    VARIANTS[name.lower()] = routing


def routing_for(variant: str | Routing, changes: Mapping[str, Any] | None = None) -> Routing:
    """Return a variant's rule, with some of its fields changed."""
    if isinstance(variant, str):
        if variant.lower() not in VARIANTS:
            load_plugins()
        if variant.lower() not in VARIANTS:
            raise unknown("variant", variant, VARIANTS)
        variant = VARIANTS[variant.lower()]
    return from_mapping(type(variant), {**asdict(variant), **changes}, "routing field") if changes else variant
