"""The model file: weights, architecture, class names, preprocessing and calibration. See docs/formats.md."""

import copy
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from capsulate.data import Preprocessing
from capsulate.data.signatures import SeenImages
from capsulate.errors import CapsulateError
from capsulate.inference.cross_fitted import CrossFitted
from capsulate.inference.tensor_file import read_tensors, write_tensors
from capsulate.models import Model, build_model
from capsulate.models.hub import without_local_path
from capsulate.options.data import Reading
from capsulate.options.rules import PRESENT_FORMAT
from capsulate.tasks import Calibration
from capsulate.tasks.familiarity import Familiarity
from capsulate.upgrade import upgrade_model

MODEL_FILE = "model.safetensors"  # in a run folder

_FAMILIARITY = [f"familiarity/{name}" for name in Familiarity._fields]
_CROSS_FITTED = [f"cross_fitted/{name}" for name in CrossFitted._fields]
_SEEN = [f"seen/{name}" for name in SeenImages._fields]


class ModelFile(NamedTuple):
    model: Model
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    calibration: Calibration
    reading: dict[str, Any]  # the options by which its training data was read
    seen: SeenImages | None
    cross_fitted: CrossFitted | None = None


def write_model(path: Path, contents: ModelFile, weights: dict[str, Tensor]) -> None:
    description = {
        "format": PRESENT_FORMAT,
        "model": contents.model.name,
        "options": without_local_path(asdict(contents.model.options)),
        "classes": contents.classes,
        "preprocessing": contents.preprocessing.to_dict(),
        "trunk_precision": contents.model.trunk_precision,
        "reading": contents.reading,
        **contents.calibration.to_dict(),
    }
    tensors = dict(weights)
    if contents.calibration.familiarity is not None:
        parts = zip(_FAMILIARITY, contents.calibration.familiarity, strict=True)
        tensors |= {name: tensor for name, tensor in parts if tensor is not None}
    if contents.cross_fitted is not None:
        tensors |= zip(_CROSS_FITTED, contents.cross_fitted, strict=True)
    if contents.seen is not None:
        tensors |= zip(_SEEN, map(torch.from_numpy, contents.seen), strict=True)
    write_tensors(path, "model", description, tensors)


def read_model(path: Path, trunk: nn.Module | None = None) -> ModelFile:
    """Open a model file, or a run folder that holds one.

    A model that was trained on a user's backbone needs a module like it as `trunk`. It gets a copy of that module.
    """
    if path.is_dir():
        if not (path / MODEL_FILE).exists():
            raise CapsulateError(f"{path} holds no {MODEL_FILE}. Give a run that has finished at least one epoch.")
        path /= MODEL_FILE
    stored, tensors = read_tensors(path, "model", PRESENT_FORMAT)
    try:
        return _assemble(upgrade_model(stored), tensors, copy.deepcopy(trunk))
    except CapsulateError as error:
        raise CapsulateError(f"Cannot open {path}. {error}") from error
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        weights_differ = isinstance(error, RuntimeError) and trunk is not None
        cause = "was trained with another backbone" if weights_differ else "is damaged"
        raise CapsulateError(f"{path} {cause}: {' '.join(str(error).split()):.300}") from error


def _assemble(description: dict[str, Any], tensors: dict[str, Tensor], trunk: nn.Module | None) -> ModelFile:
    classes, options = tuple(description["classes"]), description["options"]
    if not all(isinstance(name, str) for name in classes) or not description["temperature"] > 0:
        raise TypeError("its classes or temperature")
    if "backbone" in options and not options["backbone_description"]:
        raise TypeError("its backbone")  # which would be fetched
    preprocessing = Preprocessing.from_dict(description["preprocessing"])
    reading = Reading(**description["reading"]).reading()
    fitted = [tensors.pop(name) for name in _FAMILIARITY if name in tensors]
    familiarity = Familiarity(*fitted) if fitted else None
    cross_fitted = CrossFitted(*map(tensors.pop, _CROSS_FITTED)) if _CROSS_FITTED[0] in tensors else None
    seen = SeenImages(*(tensors.pop(name).numpy() for name in _SEEN)) if _SEEN[0] in tensors else None
    calibration = Calibration.from_dict(description, familiarity)
    with torch.random.fork_rng(devices=[]):
        model = build_model(description["model"], preprocessing.input_shape, len(classes), options, trunk)
    model.load_state_dict(tensors)
    model.set_trunk_precision(description.get("trunk_precision", "float32"))
    return ModelFile(model.cpu().eval(), classes, preprocessing, calibration, reading, seen, cross_fitted)
