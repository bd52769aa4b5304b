"""A trained model with everything that it needs to name an image."""

import math
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from torch import Tensor

from capsulate.data import Preprocessing
from capsulate.inference.model_file import read_model, write_model
from capsulate.inference.predictor import Outputs, Predictor
from capsulate.inference.scoring import infer_logits, quick_program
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

    def _logits(self, images: Tensor) -> Tensor:
        return infer_logits(self._model, images, self.preprocessing, self._program if self._is_private else None)

    def save(self, path: str | Path) -> None:
        model = self._model
        write_model(Path(path), model, self.classes, self.preprocessing, self.temperature, model.state_dict())

    def export(self, path: str | Path) -> float:
        """Write an ONNX file, once it is seen to agree with the model. Returns their largest difference."""
        from capsulate.inference.export import export_onnx

        return export_onnx(Path(path), self._model, self.classes, self.preprocessing, self.temperature)

    @property
    def _preprocessings(self) -> list[Preprocessing]:
        return [self.preprocessing]

    def _outputs(self, images: Mapping[Preprocessing, Tensor]) -> Outputs:
        logits = self._logits(images[self.preprocessing])
        require(logits.isfinite().all(), "The model's output is not finite. Its weights are damaged; train it again.")
        return Outputs(logits.argmax(1), self._model.scores(logits), (logits.double() / self.temperature).softmax(1))


def read_classifier(path: str | os.PathLike[str]) -> Classifier:
    """From a model file, or a run folder that holds one."""
    classifier = Classifier(*read_model(Path(path)))
    classifier._is_private = True
    return classifier
