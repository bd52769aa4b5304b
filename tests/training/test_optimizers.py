import pytest
import torch

from capsulate import create_model
from capsulate.training.optimizers import Muon, optimizers_for, orthogonalize
from capsulate.training.recipe import Recipe


@pytest.mark.parametrize("shape", [(24, 216), (128, 64), (32, 32), (1, 40)])
@pytest.mark.parametrize("rank", [2, 128])
def test_each_singular_value_follows_the_quintic(shape, rank):
    torch.manual_seed(0)
    matrix = 1e-4 * torch.randn(shape[0], rank) @ torch.randn(rank, shape[1])
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalize(matrix).double(), left * values @ right, atol=2e-3, rtol=0)


def test_no_gradient_is_no_direction():
    assert not orthogonalize(torch.zeros(4, 9)).any()


def test_filters_move_as_their_matrices_do_under_pytorchs_muon():
    torch.manual_seed(0)
    start = torch.randn(8, 5, 3, 3)
    filters, matrix = start.clone(memory_format=torch.channels_last), start.flatten(1).clone()
    ours = Muon([filters], weight_decay=0.3)
    ours.param_groups[0]["lr"] = 0.1
    theirs = torch.optim.Muon([matrix], 0.1, weight_decay=0.3, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for gradient in torch.randn(6, *start.shape):
        filters.grad, matrix.grad = gradient, gradient.flatten(1)
        ours.step()
        theirs.step()
    # PyTorch's works in bfloat16.
    assert (filters.flatten(1) - matrix).norm() < 0.02 * (start.flatten(1) - matrix).norm()


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "adam"])
def test_every_parameter_that_learns_has_one_optimizer(optimizer):
    model = create_model("matrix", (3, 20, 20), 3, trunk="plain")
    model.trunk[3].requires_grad_(False)
    names = {parameter: name for name, parameter in model.named_parameters() if parameter.requires_grad}
    owned = [
        (names[parameter], isinstance(each, Muon))
        for each in optimizers_for(Recipe(optimizer=optimizer), model)
        for group in each.param_groups
        for parameter in group["params"]
    ]
    assert sorted(name for name, _ in owned) == sorted(names.values())
    hidden_filters = {"trunk.6.weight", "primary.pose.weight", "primary.activation.weight"}
    assert {name for name, by_muon in owned if by_muon} == (hidden_filters if optimizer == "muon" else set())
