"""Losses on class activations [N, classes], averaged over the batch.

Labels are class numbers [N], or rows [N, classes] with 1 for a class that is present and 0 for one that is absent.
A cell of -1 is uncertain, and adds nothing to a loss.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from capsulate.errors import CapsulateError
from capsulate.ops.backend import is_transformed
from capsulate.validation import require


def is_true_class(activations: Tensor, labels: Tensor) -> Tensor:
    """Return [N, classes]: whether the labels say that the image has the class."""
    shape = activations.shape
    if activations.ndim != 2 or labels.shape not in (shape[:1], shape):
        raise CapsulateError(
            "Activations [N, classes] take class numbers [N] or rows of 0 and 1 [N, classes] as labels. "
            f"These are {list(activations.shape)} and {list(labels.shape)}."
        )
    true = labels == 1 if labels.ndim == 2 else labels[:, None] == torch.arange(shape[1], device=labels.device)
    # Reading values would make a GPU wait, and stop a compiler or a transform.
    if labels.is_cpu and not torch.compiler.is_compiling() and not is_transformed():
        valid = true | (labels == 0) | (labels == -1) if labels.ndim == 2 else true.any(1)
        require(valid.all(), f"Labels must be class numbers from 0 to {shape[1] - 1}, or rows of 0 and 1 (or -1).")
    return true


def is_known(labels: Tensor) -> Tensor:
    """Return for each label, or each cell of a row, whether it is other than uncertain."""
    return labels >= 0


def spread_loss(activations: Tensor, labels: Tensor, margin: float | Tensor) -> Tensor:
    """Return Σ over wrong classes of max(0, margin − (a_true − a_wrong))², for each true class."""
    true = is_true_class(activations, labels)
    of_true = activations if labels.ndim == 2 else activations.gather(1, labels[:, None])
    gaps = (margin - (of_true[:, :, None] - activations[:, None])).relu()
    counted = (labels == 0)[:, None] & true[:, :, None] if labels.ndim == 2 else ~true[:, None]
    return (gaps**2).masked_fill(~counted, 0).sum((1, 2)).mean()


def margin_loss(lengths: Tensor, labels: Tensor) -> Tensor:
    """Return max(0, 0.9 − |v|)² for each true class, plus half of max(0, |v| − 0.1)² for each other."""
    true = is_true_class(lengths, labels)
    terms = torch.where(true, (0.9 - lengths).relu() ** 2, 0.5 * (lengths - 0.1).relu() ** 2)
    if labels.ndim == 2:
        terms = terms * is_known(labels)
    return terms.sum(1).mean()


def class_loss(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """Return the cross-entropy: over the classes for class numbers, and for rows summed over each yes or no."""
    return each_class_loss(logits, labels, smoothing).mean()


def each_class_loss(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """Return `class_loss` for each image, as [N]."""
    if labels.ndim == 1:
        return F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
    targets = (1 - smoothing) * is_true_class(logits, labels) + smoothing / logits.shape[1]
    terms = F.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="none")
    return (terms * is_known(labels)).sum(1)
