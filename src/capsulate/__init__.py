"""Capsule networks that train fast, on a laptop too. Names load on first use, so that `--help` needs no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from capsulate.errors import CapsulateError

if TYPE_CHECKING:
    from capsulate import nn
    from capsulate.api import resume, sweep, train
    from capsulate.inference import Classifier, Ensemble, Evaluation, Prediction
    from capsulate.inference.opening import load
    from capsulate.models import Model, create_model
    from capsulate.ops import use_backend
    from capsulate.study.diagnostics import inspect_routing, robustness
    from capsulate.study.sweep import Sweep
    from capsulate.training.run import Run

_HOMES = {
    "api": ("resume", "sweep", "train"),
    "inference": ("Classifier", "Ensemble", "Evaluation", "Prediction"),
    "inference.opening": ("load",),
    "models": ("Model", "create_model"),
    "ops": ("use_backend",),
    "study.diagnostics": ("inspect_routing", "robustness"),
    "study.sweep": ("Sweep",),
    "training.run": ("Run",),
}

__all__ = [
    "CapsulateError",
    "Classifier",
    "Ensemble",
    "Evaluation",
    "Model",
    "Prediction",
    "Run",
    "Sweep",
    "create_model",
    "inspect_routing",
    "load",
    "nn",
    "resume",
    "robustness",
    "sweep",
    "train",
    "use_backend",
]


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module("capsulate.nn")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"capsulate.{module}"), name)
    raise AttributeError(f"module 'capsulate' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
