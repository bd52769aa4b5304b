"""A trained model with everything that it needs to name an image."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from capsulate import console
from capsulate.data import ImageSource, Preprocessing, Split
from capsulate.files import PathLike
from capsulate.inference.familiarity import Familiarity
from capsulate.inference.model_file import Contents, read_model, write_model
from capsulate.inference.predictor import CHUNK, Outputs, Predictor
from capsulate.inference.scoring import ModelOutput, infer, quick_program
from capsulate.inference.tasks import Multiclass
from capsulate.lowered import Program
from capsulate.models import Model
from capsulate.validation import require


class Classifier(Predictor):
    """What `capsulate.load` returns. Build one yourself to save or export a model from a loop of your own."""

    def __init__(
        self,
        model: Model,
        classes: Sequence[str],
        preprocessing: Preprocessing | None = None,
        temperature: float = 1.0,
    ) -> None:
        channels, height, width = model.input_shape
        self.model, self.classes, self.temperature = model, tuple(map(str, classes)), float(temperature)
        self.preprocessing = preprocessing or Preprocessing(height, width, channels)
        distinct = len(set(self.classes)) == len(self.classes) == model.classes
        require(distinct, f"The model has {model.classes} classes. Give each a name of its own.")
        require(self.preprocessing.input_shape == model.input_shape, "The preprocessing must give the model's input.")
        require(0 < self.temperature < math.inf, f"temperature must be above 0, not {temperature}.")
        self._familiarity: Familiarity | None = None
        self._source: Path | None = None
        self._remembered, self._task = {}, Multiclass()

    @property
    def model(self) -> Model:
        """Whoever has it may change it, so from then on predictions run through it and not through a lowered copy."""
        self._is_private = False
        return self._model

    @model.setter
    def model(self, model: Model) -> None:
        self._model, self._is_private = model, False

    @cached_property
    def _program(self) -> Program | None:
        return quick_program(self._model)

    def _infer(self, images: Tensor | Split) -> ModelOutput:
        return infer(self._model, images, self.preprocessing, self._program if self._is_private else None)

    def _decided(self, logits: Tensor) -> Tensor:
        return self._task.decide(self._task.probabilities(logits.double(), self.temperature))

    def save(self, path: str | Path) -> None:
        fitted = self.temperature, self._familiarity, self._remembered, self._task
        write_model(
            Path(path), Contents(self._model, self.classes, self.preprocessing, *fitted), self._model.state_dict()
        )

    def embed(self, images: ImageSource | Iterable[ImageSource]) -> NDArray[np.float32]:
        """[N, features], for the images that `predict` takes. docs/deploying.md says what each model's features are."""
        sources, parts = list(self._sources(images)), []
        require(sources, "Give at least one image.")
        with console.progress("Embedding", len(sources)) as advance:
            for start in range(0, len(sources), CHUNK):
                with console.silenced():
                    held, _ = self._decoded(sources[start : start + CHUNK], start, None)
                    parts.append(self._infer(held[self.preprocessing]).features.numpy())
                advance(len(parts[-1]))
        return np.concatenate(parts)

    def export(
        self, path: str | Path, *, int8: bool = False, data: PathLike | None = None, reject: bool = False
    ) -> float:
        """Write NAME.onnx, or NAME.c and its header, and check it against the model.

        Returns their largest difference, which is NaN if there is no C compiler to check with.

        Args:
            int8: Whether the C computes on bytes, calibrated on the run's training images or on `data`.
            reject: Whether it answers -1 for an unfamiliar image.
        """
        from capsulate.inference.export import export

        exported = export(self, Path(path), int8=int8, data=data, reject=reject)
        if Path(path).suffix.lower() == ".c":
            console.notify("\n".join(exported.lines))
        return exported.difference

    def _require_threshold(self) -> None:
        require(not self._task.multilabel, "A model of several labels cannot reject. It may give an image no label.")
        require(
            self._familiarity is not None,
            "This model has no threshold to reject by: a run finds one as it ends. Finish its run or, if it is "
            "from an earlier version, train it for one more epoch with --from.",
        )

    @property
    def _preprocessings(self) -> list[Preprocessing]:
        return [self.preprocessing]

    def _outputs(self, images: Mapping[Preprocessing, Tensor | Split]) -> Outputs:
        logits, features = self._infer(images[self.preprocessing])
        probabilities = self._task.probabilities(logits.double(), self.temperature)
        require(
            math.isfinite(logits.sum()), "The model's output is not finite. Its weights are damaged; train it again."
        )
        if (known := self._familiarity) and known.means.shape == (logits.shape[1], features.shape[1]):
            familiarity = known(probabilities, features)
        else:
            familiarity = probabilities.amax(1)
        return Outputs(
            self._task.decide(probabilities), self._task.scores(self._model, logits), probabilities, familiarity
        )


def read_classifier(path: str | os.PathLike[str]) -> Classifier:
    """From a model file, or a run folder that holds one."""
    model, classes, preprocessing, temperature, familiarity, reading, task = read_model(Path(path))
    classifier = Classifier(model, classes, preprocessing, temperature)
    classifier._familiarity, classifier._source, classifier._is_private = familiarity, Path(path).absolute(), True
    classifier._remembered, classifier._task = reading, task
    return classifier
