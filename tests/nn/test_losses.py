import pytest
import torch
from torch.nn import functional as F

from capsulate import CapsulateError, nn

ACTIVATIONS = torch.rand(4, 4, generator=torch.Generator().manual_seed(0))  # square, so that a mistake broadcasts
NUMBERS = torch.tensor([2, 0, 3, 3])
SEVERAL = torch.tensor([[1, 1, 0, 0], [0, 1, 0, 1], [0, 0, 0, 0], [0, 0, 1, 0]])


def margin_by_hand(row, true):
    return sum(max(0, 0.9 - a) ** 2 if t else 0.5 * max(0, a - 0.1) ** 2 for a, t in zip(row, true, strict=True))


def spread_by_hand(row, true):
    pairs = ((row[t], row[i]) for t in range(4) for i in range(4) if true[t] and not true[i])
    return sum(max(0, 0.4 - (right - wrong)) ** 2 for right, wrong in pairs)


LOSSES = [(nn.margin_loss, margin_by_hand), (lambda *given: nn.spread_loss(*given, 0.4), spread_by_hand)]


@pytest.mark.parametrize(("loss", "by_hand"), LOSSES)
@pytest.mark.parametrize("labels", [NUMBERS, F.one_hot(NUMBERS), SEVERAL, SEVERAL.float(), SEVERAL.bool()])
def test_numbers_and_rows_give_the_papers_loss(loss, by_hand, labels):
    rows = F.one_hot(labels) if labels.ndim == 1 else labels
    expected = sum(map(by_hand, ACTIVATIONS.tolist(), rows.tolist())) / 4
    assert loss(ACTIVATIONS, labels).item() == pytest.approx(expected)


@pytest.mark.parametrize(("loss", "_"), LOSSES)
@pytest.mark.parametrize("labels", [NUMBERS[:, None], NUMBERS[:1], NUMBERS + 1, NUMBERS - 1, 2 * SEVERAL, SEVERAL / 2])
def test_other_labels_are_refused(loss, _, labels):
    with pytest.raises(CapsulateError, match="abels"):
        loss(ACTIVATIONS, labels)
