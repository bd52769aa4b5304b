"""A run's predictions on its validation and test images, kept so that neither has to be scored again."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from capsulate.evaluation import Predictions
from capsulate.inference.tensor_file import read_tensors, write_tensors
from capsulate.options.rules import PRESENT_FORMAT

PREDICTIONS_FILE = "answers.safetensors"
SUSPECTS = "suspects"  # Under this name, beside the splits, it holds the most doubtful images.

# From the stored key to the field. Only predictions with uncertain labels have the last.
_ARRAYS = {"truth": "y_true", "decided": "y_pred", "probabilities": "probabilities", "known": "known"}


def write_predictions(folder: Path, splits: dict[str, Predictions]) -> None:
    descriptions, tensors = {}, {}
    for split, predictions in splits.items():
        descriptions[split] = {
            "classes": predictions.classes,
            "several": predictions.multilabel,
            "folds": predictions.folds,
            "names": predictions.names.tolist(),
            "groups": None if predictions.groups is None else predictions.groups.tolist(),
            "columns": {heading: cells.tolist() for heading, cells in predictions.columns.items()},
        }
        for key, field in _ARRAYS.items():
            array = getattr(predictions, field)
            if array is not None:
                tensors[f"{split}/{key}"] = torch.from_numpy(array)
    write_tensors(folder / PREDICTIONS_FILE, "answers", {"format": PRESENT_FORMAT, "splits": descriptions}, tensors)


def read_predictions(folder: Path) -> dict[str, Predictions]:
    """Return the predictions by split. A run of format 1 has none."""
    if not (folder / PREDICTIONS_FILE).exists():
        return {}
    description, tensors = read_tensors(folder / PREDICTIONS_FILE, "answers", PRESENT_FORMAT)
    return {split: _predictions(split, stored, tensors) for split, stored in description["splits"].items()}


def _predictions(split: str, stored: dict[str, Any], tensors: dict[str, Tensor]) -> Predictions:
    arrays = {field: tensors[f"{split}/{key}"].numpy() for key, field in _ARRAYS.items() if f"{split}/{key}" in tensors}
    return Predictions(
        classes=tuple(stored["classes"]),
        names=np.array(stored["names"], object),
        multilabel=stored["several"],
        folds=stored.get("folds", 0),
        groups=stored["groups"] and np.array(stored["groups"], object),
        columns={heading: np.array(cells, object) for heading, cells in stored["columns"].items()},
        **arrays,
    )
