"""Running a model over many images, in batches that suit the backend."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from capsulate import console
from capsulate.data import Preprocessing, Split
from capsulate.lowered import Program
from capsulate.models import Model, ModelOutput
from capsulate.ops import backend_for, exact_float32

# Pixels in a batch. The reference stores every vote, so it takes fewer.
_BATCH_PIXELS = {"reference": 30_000, "cpu": 80_000, "triton": 800_000}
_CPU = torch.device("cpu")


@torch.no_grad()
def infer(
    model: Model, images: Tensor | Split, preprocessing: Preprocessing | None, program: Program | None = None
) -> ModelOutput:
    """Return the logits and embeddings in float32 on the CPU, for images that `preprocessing` has decoded.

    Without a preprocessing, the images are the model's own input: floats [N, *input_shape] in [0, 1].

    On the `cpu` backend the model's `program` runs in its place. Otherwise the model is set to evaluation mode.
    """
    forward: Callable[[Tensor], ModelOutput]
    if program and backend_for(_CPU) == "cpu":
        device, dtype = _CPU, torch.float32

        def forward(inputs: Tensor) -> ModelOutput:
            return ModelOutput(*program(inputs))
    else:
        device, dtype = _ready(model)

        def forward(inputs: Tensor) -> ModelOutput:
            return model.forward_head(model.forward_features(inputs))

    def score(batch: Tensor) -> ModelOutput:
        batch = batch.to(device)
        inputs = preprocessing.to_input(batch) if preprocessing else batch
        return _in_float32(forward(inputs.to(dtype)))

    size = _BATCH_PIXELS[backend_for(device, dtype)] // math.prod(images.shape[2:]) + 1
    with exact_float32(device):
        if len(images) <= size and device == _CPU:
            return score(images[:])
        parts = []
        with console.progress("Scoring", len(images)) as advance:
            for start in range(0, max(len(images), 1), size):
                batch = images[start : start + size]
                parts.append(score(batch))
                advance(len(batch))
    return _joined(parts)


@torch.no_grad()
def infer_from_features(model: Model, batches: Iterable[Tensor]) -> ModelOutput:
    """Return the same as `infer`, for batches of what `forward_features` gave."""
    device, dtype = _ready(model)
    with exact_float32(device):
        return _joined([_in_float32(model.forward_head(batch.to(device, dtype))) for batch in batches])


def _ready(model: Model) -> tuple[torch.device, torch.dtype]:
    """Set the model to evaluation mode, and return where and in what type it computes."""
    if _is_training(model):
        model.eval()
    like = next(model.parameters())
    return like.device, like.dtype


def _is_training(module: nn.Module | None) -> bool:
    """This takes a tenth of the time of `eval()` or of `modules()`, which shows in one image's prediction."""
    return module is not None and (module.training or any(map(_is_training, module._modules.values())))  # noqa: SLF001


def _in_float32(output: ModelOutput) -> ModelOutput:
    return ModelOutput(output.logits.float(), output.embeddings.float())


def _joined(parts: list[ModelOutput]) -> ModelOutput:
    logits = torch.cat([part.logits for part in parts])
    embeddings = torch.cat([part.embeddings for part in parts])
    return ModelOutput(logits.cpu(), embeddings.cpu())
