"""The architectures, and one call from a name to a model."""

from capsulate.models.base import Model, ModelOutput, Shape, Targets
from capsulate.models.own_networks import register_model
from capsulate.models.registry import build_model, create_model, model_options
