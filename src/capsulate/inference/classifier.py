"""A trained model with everything that it needs to name an image."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from capsulate import console
from capsulate.data import Preprocessing
from capsulate.inference.model_file import read_model, write_model
from capsulate.inference.predictor import Outputs, Predictor
from capsulate.models import Model
from capsulate.ops import backend_for, exact_float32
from capsulate.validation import require

# Pixels in a batch. The reference stores every vote, so it takes fewer.
_BATCH_PIXELS = {"reference": 30_000, "cpu": 80_000, "triton": 800_000}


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

    def save(self, path: str | Path) -> None:
        write_model(Path(path), self.model, self.classes, self.preprocessing, self.temperature, self.model.state_dict())

    def export(self, path: str | Path) -> float:
        """Write an ONNX file, once it is seen to agree with the model. Returns their largest difference."""
        from capsulate.inference.export import export_onnx

        return export_onnx(Path(path), self.model, self.classes, self.preprocessing, self.temperature)

    @property
    def _preprocessings(self) -> list[Preprocessing]:
        return [self.preprocessing]

    def _outputs(self, images: Mapping[Preprocessing, Tensor]) -> Outputs:
        logits = infer_logits(self.model, images[self.preprocessing], self.preprocessing)
        require(logits.isfinite().all(), "The model's output is not finite. Its weights are damaged; train it again.")
        return Outputs(logits.argmax(1), self.model.scores(logits), (logits.double() / self.temperature).softmax(1))


def read_classifier(path: str | os.PathLike[str]) -> Classifier:
    """From a model file, or a run folder that holds one."""
    return Classifier(*read_model(Path(path)))


@torch.no_grad()
def infer_logits(model: Model, images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """[N, classes] on the CPU, for held bytes [N, *held_shape] or for the model's own floats. Sets eval mode."""
    if _trains(model):
        model.eval()
    like = next(model.parameters())
    size = _BATCH_PIXELS[backend_for(like.device, like.dtype)] // math.prod(images.shape[2:]) + 1
    logits = [like.new_empty(0, model.classes)]
    with exact_float32(like.device), console.progress("Scoring", len(images)) as advance:
        for start in range(0, len(images), size):
            batch = images[start : start + size].to(like.device)
            batch = batch if batch.is_floating_point() else preprocessing.to_input(batch)
            logits.append(model.logits(batch.to(like.dtype)))
            advance(len(batch))
    return torch.cat(logits).float().cpu()


def _trains(module: nn.Module | None) -> bool:
    """A tenth of the time of `eval()` or of `modules()`, which shows in one image's prediction."""
    return module is not None and (module.training or any(map(_trains, module._modules.values())))
