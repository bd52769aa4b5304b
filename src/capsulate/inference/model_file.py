"""The model file: weights, architecture, class names, preprocessing and temperature. See docs/formats.md."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from capsulate.data import Preprocessing
from capsulate.errors import CapsulateError
from capsulate.inference.familiarity import Familiarity
from capsulate.inference.tasks import Task, stored_task
from capsulate.inference.tensor_file import read_tensors, write_tensors
from capsulate.models import Model, create_model
from capsulate.options.data import Reading

FORMAT = 2
MODEL_FILE = "model.safetensors"
RECIPE_FILE = "recipe.toml"  # beside it, in a run folder
_FAMILIARITY = [f"familiarity/{name}" for name in Familiarity._fields]


class Contents(NamedTuple):
    model: Model
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    temperature: float
    familiarity: Familiarity | None
    reading: dict[str, Any]  # the options by which its training data was read
    task: Task


def write_model(path: Path, contents: Contents, weights: dict[str, torch.Tensor]) -> None:
    model, classes, preprocessing, temperature, familiarity, reading, task = contents
    description = {
        "format": FORMAT,
        "model": model.name,
        "options": asdict(model.options),
        "classes": classes,
        "preprocessing": preprocessing.to_dict(),
        "temperature": temperature,
        "reading": reading,
        "task": asdict(task),
    }
    write_tensors(path, "model", description, weights | dict(zip(_FAMILIARITY, familiarity or (), strict=False)))


def read_model(path: Path) -> Contents:
    """`path` is a model file, or a run folder that holds one."""
    if path.is_dir():
        if not (path / MODEL_FILE).exists():
            raise CapsulateError(f"{path} holds no {MODEL_FILE}. Give a run that has finished at least one epoch.")
        path /= MODEL_FILE
    description, weights = read_tensors(path, "model", FORMAT)
    try:
        classes, temperature = tuple(description["classes"]), description["temperature"]
        if not all(isinstance(name, str) for name in classes) or not 0 < temperature < math.inf:
            raise TypeError("its classes or temperature")
        if "backbone" in description["options"] and not description["options"]["backbone_description"]:
            raise TypeError("its backbone")  # which would be fetched
        preprocessing = Preprocessing.from_dict(description["preprocessing"])
        reading = Reading(**description.get("reading", {})).reading()
        task = stored_task(description.get("task"))
        with torch.random.fork_rng(devices=[]):
            model = create_model(
                description["model"], preprocessing.input_shape, len(classes), **description["options"]
            )
        familiarity = Familiarity(*map(weights.pop, _FAMILIARITY)) if _FAMILIARITY[0] in weights else None
        model.load_state_dict(weights)
    except CapsulateError as error:
        raise CapsulateError(f"Cannot open {path}. {error}") from error
    except (KeyError, TypeError, RuntimeError) as error:
        is_own = isinstance(error, RuntimeError) and description["options"].get("trunk") == "backbone"
        cause = "was trained with another backbone" if is_own else "is damaged"
        raise CapsulateError(f"{path} {cause}: {' '.join(str(error).split()):.300}") from error
    return Contents(model.cpu().eval(), classes, preprocessing, temperature, familiarity, reading, task)
