"""Capsulate as a scikit-learn estimator."""

import math
import os
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from capsulate import api, console
from capsulate.data.pixels import as_array, channels_last
from capsulate.inference import Classifier, Prediction
from capsulate.inference.model_file import MODEL_FILE
from capsulate.inference.opening import load
from capsulate.validation import require

__all__ = ["CapsuleClassifier"]


class CapsuleClassifier(ClassifierMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """`capsulate.train` behind `fit`. Any of its settings is a parameter, such as `epochs` or `iterations`.

    `X` is an array [N, H, W], [N, H, W, C] or [N, C, H, W], rows of pixels [N, H * W * C], or a list of paths or
    pictures. Colours are RGB. Numbers other than bytes share one range, which `fit` measures unless `range` gives it.
    `y` has a label for each image, or rows of 0 and 1 for several.

    Args:
        image_shape: Of rows of pixels: (H, W) or (H, W, C). By default a grey square.
        random_state: Another name for `seed`.
        verbose: Whether to show progress and warnings.
    """

    def __init__(
        self,
        *,
        image_shape: tuple[int, ...] | None = None,
        random_state: int | None = None,
        verbose: bool = False,
        **settings: Any,
    ) -> None:
        self.image_shape, self.random_state, self.verbose, self._settings = image_shape, random_state, verbose, settings

    def __getattr__(self, name: str) -> Any:
        with suppress(KeyError):
            return vars(self)["_settings"][name]
        raise AttributeError(f"{type(self).__name__} has no {name}")

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return dict(super().get_params(deep)) | {name: getattr(self, name) for name in self._settings}

    def set_params(self, **params: Any) -> Self:
        own = self._get_param_names()
        self._settings = self._settings | {name: value for name, value in params.items() if name not in own}
        self.__dict__.update(params)
        return self

    def fit(self, X: Any, y: Any) -> Self:
        labels = np.asarray(y)
        labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
        check_classification_targets(labels)
        settings: dict[str, Any] = {"seed": self.random_state, **{name: getattr(self, name) for name in self._settings}}
        if labels.ndim == 2:
            self.classes_, settings["multi_label"] = np.arange(labels.shape[1]), True
        else:
            self.classes_, labels = np.unique(labels, return_inverse=True)
        self.__dict__.pop("_range", None)
        data = self._images(X, fitting=True), labels
        with TemporaryDirectory() as folder, console.silenced(not self.verbose):
            run = api.train(data, out=Path(folder, "run"), report=False, **settings)
            self.history_, self._model_file = run.history, (run.path / MODEL_FILE).read_bytes()
        self._opened: Classifier | None = None
        return self

    @property
    def classifier_(self) -> Classifier:
        """To save, export or explain. Its classes are the places in `classes_`."""
        check_is_fitted(self, "_model_file")
        if self._opened is None:
            module = self._settings.get("backbone")
            with TemporaryDirectory() as folder:
                (file := Path(folder, MODEL_FILE)).write_bytes(self._model_file)
                self._opened = load(file, backbone=module if isinstance(module, torch.nn.Module) else None)
        return self._opened

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        names = list(map(str, range(len(self._fitted_classes()))))
        return np.array([[each.probabilities.get(name, 0.0) for name in names] for each in self._predictions(X)])

    def predict(self, X: Any) -> NDArray[Any]:
        classes, predictions = self._fitted_classes(), self._predictions(X)
        if self.classifier_.thresholds:
            return np.array([[int(str(label) in each.labels) for label in classes] for each in predictions])
        return np.asarray(classes[[int(each.labels[0]) for each in predictions]])

    def transform(self, X: Any) -> NDArray[np.float32]:
        """The features of `Classifier.embed`."""
        with console.silenced(not self.verbose):
            return self.classifier_.embed(list(self._images(X)))

    def _fitted_classes(self) -> NDArray[Any]:
        check_is_fitted(self, "_model_file")
        return self.classes_

    def _predictions(self, X: Any) -> list[Prediction]:
        with console.silenced(not self.verbose):
            return self.classifier_.predict(list(self._images(X)))

    def _images(self, X: Any, fitting: bool = False) -> Any:
        """Return a list of files or pictures, or an array [N, H, W, C]."""
        is_tensor, X = isinstance(X, torch.Tensor), X.to_numpy() if hasattr(X, "to_numpy") else X
        X = X.toarray() if hasattr(X, "toarray") else X
        require(len(X), "X has no images.")
        if isinstance(X[0], str | os.PathLike | Image.Image) or len({np.shape(each) for each in X}) > 1:
            return list(X)
        values = as_array(X if is_tensor else np.asarray(X))
        if values.ndim == 2:
            shape = self.image_shape or (math.isqrt(values.shape[1]),) * 2
            require(
                math.prod(shape) == (count := values.shape[1]), f"{count} pixels are not {shape}. Give image_shape."
            )
            self.__dict__.update({"n_features_in_": count} if fitting else {})
            require(count == vars(self).get("n_features_in_", count), f"X has {count} pixels, unlike in fit.")
            values = values.reshape(-1, *shape)
        require(np.isfinite(values).all(), "X has values that are not finite.")
        # An estimator that version 0.1 pickled brought arrays to bytes itself, by their range in `fit`.
        low, high = vars(self).get("_range", (None, None))
        if low is not None and ((low, high) != (0, 255) or values.dtype != np.uint8):
            scaled = (values.astype(np.float32) - low) * (255 / ((high - low) or 1))
            values = scaled.round().clip(0, 255).astype(np.uint8)
        return channels_last(values, is_tensor)

    def __getstate__(self) -> dict[str, Any]:
        """The model travels as its file, which later releases open."""
        return dict(super().__getstate__()) | {"_opened": None}

    def __sklearn_is_fitted__(self) -> bool:
        return "_model_file" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.classifier_tags.multi_label = True
        return tags
