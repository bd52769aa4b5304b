"""Predicting and evaluating, alike for one model and for an ensemble."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from capsulate import console
from capsulate.data import (
    Data,
    ImageSource,
    Preprocessing,
    Skipped,
    Split,
    decode_images,
    find_images,
    load_split,
    on_disk,
)
from capsulate.data.catalog import SplitName
from capsulate.errors import CapsulateError
from capsulate.evaluation import Evaluation, Predictions
from capsulate.inference.familiarity import THRESHOLD
from capsulate.inference.tasks import Multilabel, Task
from capsulate.ops import use_backend
from capsulate.options.data import Reading
from capsulate.validation import from_mapping, require

CHUNK = 256
_PIXELS_WORTH_A_KERNEL = 20_000
_CHANNEL_COUNTS = range(1, 5)


@dataclass(frozen=True)
class Prediction:
    path: str | None
    """None for an image that came from memory."""
    label: str | None
    """None only for an image that was rejected."""
    scores: dict[str, float]
    """Class activations or capsule lengths. They need not sum to 1."""
    probabilities: dict[str, float]
    familiarity: float = 1.0
    """From 0 to 1: the higher, the more like the training images. `reject` draws its line at 0.5."""
    labels: tuple[str, ...] = field(default=(), compare=False)
    """From a model of several labels, all that pass their thresholds; `label` is then the likeliest class."""


class Outputs(NamedTuple):
    labels: Tensor  # as its task decides: [N] or [N, classes]
    scores: Tensor  # [N, classes]
    probabilities: Tensor  # [N, classes]
    familiarity: Tensor  # [N]


class Predictor(ABC):
    classes: tuple[str, ...]
    _remembered: dict[str, Any]  # how its training data was read
    _task: Task

    @property
    def thresholds(self) -> dict[str, float] | None:
        """For a model of several labels, the probability from which each class is given."""
        return (
            dict(zip(self.classes, self._task.thresholds, strict=True)) if isinstance(self._task, Multilabel) else None
        )

    @property
    @abstractmethod
    def _preprocessings(self) -> list[Preprocessing]:
        """Each way in which it reads an image, once."""

    @abstractmethod
    def _outputs(self, images: Mapping[Preprocessing, Tensor | Split]) -> Outputs:
        """For the same images, as uint8 [N, *held_shape] under each of `_preprocessings`."""

    @abstractmethod
    def _require_threshold(self) -> None:
        """Refuse, unless its familiarity is known to keep 95% of validation images above the threshold."""

    def predict(
        self,
        images: ImageSource | Iterable[ImageSource],
        *,
        on_unreadable: Callable[[Skipped], None] | None = None,
        reject: bool = False,
    ) -> list[Prediction]:
        """A prediction for each image, in order. A folder stands for all the images under it.

        Args:
            images: A path, a PIL image or an array, or several. An array is [H, W], [H, W, C] or [C, H, W], or a
                stack of such, in bytes or in floats from 0 to 1.
            on_unreadable: Takes the name and reason of each image that cannot be read, which is then left out.
                Without it such an image is an error.
            reject: Whether an unfamiliar image gets the label None.
        """
        return list(self._answers([images], on_unreadable, reject))

    def iter_predictions(
        self,
        images: ImageSource | Iterable[ImageSource],
        *,
        on_unreadable: Callable[[Skipped], None] | None = None,
        reject: bool = False,
    ) -> Iterator[Prediction]:
        """As `predict`, with each prediction as soon as it is known. A generator's images are answered one by one."""
        is_stream = isinstance(images, Iterable) and not isinstance(images, Sequence | np.ndarray | Tensor)
        stream: Any = images
        return self._answers(([image] for image in stream) if is_stream else [images], on_unreadable, reject)

    def _answers(
        self, arrivals: Iterable[Any], on_unreadable: Callable[[Skipped], None] | None, reject: bool
    ) -> Iterator[Prediction]:
        predictions = self._predictions(arrivals, on_unreadable)
        if not reject:
            return predictions
        self._require_threshold()
        return (replace(each, label=None, labels=()) if each.familiarity < THRESHOLD else each for each in predictions)

    def _quickest_start(self, paths: Sequence[Path]) -> AbstractContextManager[None]:
        """For a process that predicts only these: the reference is done with a few before Numba has started."""
        pixels = len(paths) * sum(each.height * each.width for each in self._preprocessings)
        is_little = pixels < _PIXELS_WORTH_A_KERNEL and not any(map(os.path.isdir, paths))
        return use_backend("reference") if is_little else nullcontext()

    def _predictions(
        self, arrivals: Iterable[Any], on_unreadable: Callable[[Skipped], None] | None
    ) -> Iterator[Prediction]:
        seen = 0
        for arrival in arrivals:
            sources = list(self._sources(arrival))
            with console.progress("Predicting", len(sources)) as advance:
                for start in range(0, len(sources), CHUNK):
                    chunk = sources[start : start + CHUNK]
                    yield from self._predict_chunk(chunk, seen + start, on_unreadable)
                    advance(len(chunk))
            seen += len(sources)

    def _decoded(
        self, chunk: list[Any], first: int, on_unreadable: Callable[[Skipped], None] | None
    ) -> tuple[dict[Preprocessing, Tensor], list[int]]:
        """The images that can be read, and their places in the chunk."""
        with console.silenced():
            decoded = {each: decode_images(chunk, each) for each in self._preprocessings}
        _, kept, skipped = next(iter(decoded.values()))
        for index, (_, reason) in zip(sorted(set(range(len(chunk))) - set(kept)), skipped, strict=True):
            name = _path(chunk[index]) or f"image {first + index}"
            if on_unreadable is None:
                raise CapsulateError(f"Cannot read {name}: {reason}.")
            on_unreadable(Skipped(name, reason))
        return {key: value.images for key, value in decoded.items()}, kept

    def _predict_chunk(
        self, chunk: list[Any], first: int, on_unreadable: Callable[[Skipped], None] | None
    ) -> Iterator[Prediction]:
        images, kept = self._decoded(chunk, first, on_unreadable)
        if kept:
            with console.silenced():
                outputs = self._outputs(images)
            for index, decided, *values, familiarity in zip(kept, *(each.tolist() for each in outputs), strict=True):
                scores, probabilities = (dict(zip(self.classes, each, strict=True)) for each in values)
                if self._task.multilabel:
                    label, labels = (
                        max(probabilities, key=probabilities.__getitem__),
                        tuple(compress(self.classes, decided)),
                    )
                else:
                    label, labels = self.classes[decided], (self.classes[decided],)
                yield Prediction(_path(chunk[index]), label, scores, probabilities, familiarity, labels)

    def evaluate(self, data: Data, split: SplitName | None = None, **reading: Any) -> Evaluation:
        """Score one of the data's own splits: by default test, else val, else all of its images.

        Args:
            data: As for `train`.
            reading: `path_column`, `label_column`, `split_column`, `group` or `as_is`. By default those of its run.
        """
        first, *others = self._preprocessings
        with on_disk(data) as source:
            splits = {first: self._load(source, first, split, reading)}
            with console.silenced():  # the same warnings again
                splits |= {each: self._load(source, each, split, reading) for each in others}
        outputs = self._outputs(splits)
        return Evaluation(Predictions.of(splits[first], self.classes, outputs.labels, outputs.probabilities))

    def _load(
        self, data: Data, preprocessing: Preprocessing, split: SplitName | None, reading: dict[str, Any]
    ) -> Split:
        given = {name: value for name, value in reading.items() if value is not None}
        from_mapping(Reading, given, "option")
        given["multi_label"] = self._task.multilabel
        with on_disk(data) as source:
            return load_split(source, preprocessing, self.classes, split, given, self._remembered)

    def _sources(self, images: Any) -> Iterator[Any]:
        if isinstance(images, str | os.PathLike):
            found = find_images([os.fspath(images)])
            require(found, f"There is no image in {images}. Give image files, or a folder that holds some.")
            yield from found
        elif isinstance(images, np.ndarray | Tensor):
            yield from images if self._is_stack(tuple(images.shape)) else [images]
        elif isinstance(images, Image.Image):
            yield images
        elif isinstance(images, Iterable) and not isinstance(images, bytes):
            for image in images:
                yield from (
                    [image] if isinstance(image, np.ndarray | Tensor) and image.ndim < 4 else self._sources(image)
                )
        else:
            raise CapsulateError(f"An image is a path, a PIL image or an array, not {type(images).__name__}.")

    def _is_stack(self, shape: tuple[int, ...]) -> bool:
        if len(shape) != 3 or shape[2] in _CHANNEL_COUNTS or self._preprocessings[0].color == "auto":
            return len(shape) > 3
        require(
            shape[0] not in (3, 4) or self._preprocessings[0].channels == 3,
            f"An array of shape {list(shape)} may be one colour image or {shape[0]} grey ones. "
            "Pass [array] for one, or list(array) for several.",
        )
        return shape[0] not in (3, 4)


def _path(source: object) -> str | None:
    return str(source) if isinstance(source, Path) else None
