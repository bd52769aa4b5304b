"""Running a model over many images, in batches that suit the backend."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from capsulate import console
from capsulate.data import Preprocessing, Split
from capsulate.lowered import Program, lower, why_not_lowered
from capsulate.models import Model
from capsulate.models.vector import VectorModel
from capsulate.ops import backend_for, exact_float32

# Pixels in a batch. The reference stores every vote, so it takes fewer.
_BATCH_PIXELS = {"reference": 30_000, "cpu": 80_000, "triton": 800_000}
_CPU = torch.device("cpu")


class ModelOutput(NamedTuple):
    logits: Tensor  # [N, classes]
    features: Tensor  # [N, width]

    @classmethod
    def joined(cls, parts: Iterable[tuple[Tensor, Tensor]]) -> Self:
        return cls(*(torch.cat(each) for each in zip(*parts, strict=True)))


def quick_program(model: Model) -> Program | None:
    """A lowered copy, where that is quicker. The vector models have little to fold, and a convolution of their own."""
    like = next(model.parameters())
    suits = like.is_cpu and like.dtype == torch.float32 and not isinstance(model, VectorModel)
    return lower(model) if suits and not why_not_lowered(model) else None


def infer_logits(model: Model, images: Tensor | Split, preprocessing: Preprocessing) -> Tensor:
    return infer(model, images, preprocessing).logits


@torch.no_grad()
def infer(
    model: Model, images: Tensor | Split, preprocessing: Preprocessing, program: Program | None = None
) -> ModelOutput:
    """In float32 on the CPU, for held bytes [N, *held_shape] or for the model's own floats.

    On the `cpu` backend the model's `program` runs in its place. Otherwise the model is set to evaluation mode.
    """
    run: Callable[[Tensor], tuple[Tensor, Tensor]]
    if program and backend_for(_CPU) == "cpu":
        device, dtype, run = _CPU, torch.float32, program
    else:
        if _trains(model):
            model.eval()
        like = next(model.parameters())
        device, dtype, run = like.device, like.dtype, model._evidence
    size = _BATCH_PIXELS[backend_for(device, dtype)] // math.prod(images.shape[2:]) + 1

    def score(batch: Tensor) -> ModelOutput:
        batch = batch.to(device)
        logits, features = run((batch if batch.is_floating_point() else preprocessing.to_input(batch)).to(dtype))
        return ModelOutput(logits.float(), features.float())

    with exact_float32(device):
        if len(images) <= size and device == _CPU:
            return score(images[:])
        with console.progress("Scoring", len(images)) as advance:
            parts = []
            for start in range(0, max(len(images), 1), size):
                parts.append(score(batch := images[start : start + size]))
                advance(len(batch))
    return ModelOutput(*(each.cpu() for each in ModelOutput.joined(parts)))


def _trains(module: nn.Module | None) -> bool:
    """A tenth of the time of `eval()` or of `modules()`, which shows in one image's prediction."""
    return module is not None and (module.training or any(map(_trains, module._modules.values())))
