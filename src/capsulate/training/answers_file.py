"""A run's answers on its validation and test images, kept so that neither has to be scored again."""

from pathlib import Path

import numpy as np
import torch

from capsulate.evaluation import Answers
from capsulate.inference.tensor_file import read_tensors, write_tensors

ANSWERS_FILE = "answers.safetensors"

_FORMAT = 2
_ARRAYS = "truth", "decided", "probabilities"


def write_answers(folder: Path, splits: dict[str, Answers]) -> None:
    described = {
        split: {
            "classes": each.classes,
            "several": each.several,
            "names": each.names.tolist(),
            "groups": None if each.groups is None else each.groups.tolist(),
            "columns": {key: cells.tolist() for key, cells in each.columns.items()},
        }
        for split, each in splits.items()
    }
    tensors = {
        f"{split}/{key}": torch.from_numpy(getattr(each, key)) for split, each in splits.items() for key in _ARRAYS
    }
    write_tensors(folder / ANSWERS_FILE, "answers", {"format": _FORMAT, "splits": described}, tensors)


def read_answers(folder: Path) -> dict[str, Answers]:
    """By split. A run of format 1 has none."""
    if not (folder / ANSWERS_FILE).exists():
        return {}
    description, tensors = read_tensors(folder / ANSWERS_FILE, "answers", _FORMAT)
    return {
        split: Answers(
            tuple(each["classes"]),
            np.array(each["names"], object),
            **{key: tensors[f"{split}/{key}"].numpy() for key in _ARRAYS},
            several=each["several"],
            groups=each["groups"] and np.array(each["groups"], object),
            columns={key: np.array(cells, object) for key, cells in each["columns"].items()},
        )
        for split, each in description["splits"].items()
    }
