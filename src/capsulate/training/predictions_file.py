"""A run's answers on its validation and test images, kept so that neither has to be scored again."""

from pathlib import Path

import numpy as np
import torch

from capsulate.evaluation import Predictions
from capsulate.inference.tensor_file import read_tensors, write_tensors

PREDICTIONS_FILE = "answers.safetensors"

_FORMAT = 2
_ARRAYS = {"truth": "y_true", "decided": "y_pred", "probabilities": "probabilities"}  # stored key: field


def write_predictions(folder: Path, splits: dict[str, Predictions]) -> None:
    described = {
        split: {
            "classes": each.classes,
            "several": each.multilabel,
            "names": each.names.tolist(),
            "groups": None if each.groups is None else each.groups.tolist(),
            "columns": {key: cells.tolist() for key, cells in each.columns.items()},
        }
        for split, each in splits.items()
    }
    tensors = {
        f"{split}/{key}": torch.from_numpy(getattr(each, name))
        for split, each in splits.items()
        for key, name in _ARRAYS.items()
    }
    write_tensors(folder / PREDICTIONS_FILE, "answers", {"format": _FORMAT, "splits": described}, tensors)


def read_predictions(folder: Path) -> dict[str, Predictions]:
    """By split. A run of format 1 has none."""
    if not (folder / PREDICTIONS_FILE).exists():
        return {}
    description, tensors = read_tensors(folder / PREDICTIONS_FILE, "answers", _FORMAT)
    return {
        split: Predictions(
            tuple(each["classes"]),
            np.array(each["names"], object),
            **{name: tensors[f"{split}/{key}"].numpy() for key, name in _ARRAYS.items()},
            multilabel=each["several"],
            groups=each["groups"] and np.array(each["groups"], object),
            columns={key: np.array(cells, object) for key, cells in each["columns"].items()},
        )
        for split, each in description["splits"].items()
    }
