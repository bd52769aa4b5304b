"""Running a model over many images, in batches that suit the backend."""

import math

import torch
from torch import Tensor, nn

from capsulate import console
from capsulate.data import Preprocessing
from capsulate.lowered import Program, lower, why_not_lowered
from capsulate.models import Model
from capsulate.models.vector import VectorModel
from capsulate.ops import backend_for, exact_float32

# Pixels in a batch. The reference stores every vote, so it takes fewer.
_BATCH_PIXELS = {"reference": 30_000, "cpu": 80_000, "triton": 800_000}
_CPU = torch.device("cpu")


def quick_program(model: Model) -> Program | None:
    """A lowered copy, where that is quicker. The vector models have little to fold, and a convolution of their own."""
    like = next(model.parameters())
    suits = like.is_cpu and like.dtype == torch.float32 and not isinstance(model, VectorModel)
    return lower(model) if suits and not why_not_lowered(model) else None


@torch.no_grad()
def infer_logits(model: Model, images: Tensor, preprocessing: Preprocessing, program: Program | None = None) -> Tensor:
    """[N, classes] on the CPU, for held bytes [N, *held_shape] or for the model's own floats.

    On the `cpu` backend the model's `program` runs in its place. Otherwise the model is set to evaluation mode.
    """
    if program and backend_for(_CPU) == "cpu":
        device, dtype, run = _CPU, torch.float32, lambda batch: program(batch)[0]
    else:
        if _trains(model):
            model.eval()
        like = next(model.parameters())
        device, dtype, run = like.device, like.dtype, model.logits
    size = _BATCH_PIXELS[backend_for(device, dtype)] // math.prod(images.shape[2:]) + 1

    def score(batch: Tensor) -> Tensor:
        batch = batch.to(device)
        return run((batch if batch.is_floating_point() else preprocessing.to_input(batch)).to(dtype))

    with exact_float32(device):
        if len(images) <= size:
            return score(images).float().cpu() if len(images) else torch.empty(0, model.classes)
        with console.progress("Scoring", len(images)) as advance:
            logits = []
            for batch in images.split(size):
                logits.append(score(batch))
                advance(len(batch))
    return torch.cat(logits).float().cpu()


def _trains(module: nn.Module | None) -> bool:
    """A tenth of the time of `eval()` or of `modules()`, which shows in one image's prediction."""
    return module is not None and (module.training or any(map(_trains, module._modules.values())))
