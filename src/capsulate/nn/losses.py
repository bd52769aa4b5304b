"""Losses on class activations [N, classes] and labels [N], averaged over the batch."""

import torch
from torch import Tensor


def is_true_class(activations: Tensor, labels: Tensor) -> Tensor:
    return labels[:, None] == torch.arange(activations.shape[1], device=labels.device)


def spread_loss(activations: Tensor, labels: Tensor, margin: float | Tensor) -> Tensor:
    """Σ over wrong classes of max(0, margin − (a_true − a_wrong))²."""
    gaps = (margin - (activations.gather(1, labels[:, None]) - activations)).relu()
    return (gaps**2).masked_fill(is_true_class(activations, labels), 0).sum(1).mean()


def margin_loss(lengths: Tensor, labels: Tensor) -> Tensor:
    """max(0, 0.9 − |v|)² for the true class, plus half of max(0, |v| − 0.1)² for each other."""
    true = is_true_class(lengths, labels)
    return torch.where(true, (0.9 - lengths).relu() ** 2, 0.5 * (lengths - 0.1).relu() ** 2).sum(1).mean()
