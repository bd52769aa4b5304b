import pytest
import torch

from capsulate import CapsulateError, create_model
from capsulate.options.recipe import Recipe
from capsulate.training.muon import Muon, orthogonalize
from capsulate.training.optimizers import optimizers_for, set_rate


@pytest.mark.parametrize("shape", [(24, 216), (128, 64), (32, 32), (1, 40), (40, 7000)])
@pytest.mark.parametrize("rank", [2, 128])
def test_each_singular_value_follows_the_quintic(shape, rank):
    torch.manual_seed(0)
    matrix = 1e-4 * torch.randn(shape[0], rank) @ torch.randn(rank, shape[1])
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalize(matrix[None])[0].double(), left * values @ right, atol=2e-3, rtol=0)


def test_no_gradient_is_no_direction():
    assert not orthogonalize(torch.zeros(1, 4, 9)).any()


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


HIDDEN_FILTERS = {"trunk.6.weight", "primary.pose.weight", "primary.activation.weight"}


@pytest.mark.parametrize(
    ("optimizer", "for_muon"),
    [("muon", HIDDEN_FILTERS), ("muon-all", HIDDEN_FILTERS | {"trunk.0.weight"}), ("adamw", set()), ("adam", set())],
)
def test_every_parameter_that_learns_has_one_optimizer(optimizer, for_muon):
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
    assert {name for name, by_muon in owned if by_muon} == for_muon


@pytest.mark.parametrize(
    ("name", "options"),
    [("capsnet", {"types": (1,)}), ("matrix", {"trunk": "separable"}), ("equivariant-capsules", {})],
)
def test_muon_all_moves_the_filters_that_muon_leaves_out_evenly_in_all_directions(name, options):
    torch.manual_seed(0)
    model = create_model(name, (3, 28, 28), 3, **options)
    [_, of_hidden_filters] = optimizers_for(Recipe(optimizer="muon"), model)
    [_, of_all_filters] = optimizers_for(Recipe(optimizer="muon-all", weight_decay=0), model)
    left_out = parameters_of(of_all_filters) - parameters_of(of_hidden_filters)
    before = {weight: weight.detach().clone() for weight in left_out}
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight) + 1  # The shared part makes one direction much the strongest.

    set_rate(of_all_filters, 0.01)
    of_all_filters.step()

    assert left_out
    for weight in left_out:
        singular_values = torch.linalg.svdvals((weight.detach() - before[weight]).flatten(1))
        assert singular_values.max() < 2 * singular_values.median()


def parameters_of(optimizer):
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [("matrix", "adam"), ("cnn", "adamw"), ("residual-capsnet", "muon"), ("capsnet", "adamw"), ("dcnet++", "muon")],
)
def test_the_factor_scales_the_trunks_step_and_no_other(name, optimizer):
    small = {} if name in ("matrix", "cnn") else {"types": (2,), "decoder": "none"}

    def changes(factor):
        torch.manual_seed(0)
        model = create_model(name, (1, 28, 28), 3, **small).double()
        before = {key: each.detach().clone() for key, each in model.named_parameters()}
        for parameter in model.parameters():
            parameter.grad = torch.empty_like(parameter).normal_()
        for each in optimizers_for(Recipe(optimizer=optimizer, trunk_rate_factor=factor), model):
            set_rate(each, 0.01)
            each.step()
        return {key: each.detach() - before[key] for key, each in model.named_parameters()}

    plain, scaled = changes(1), changes(7)
    factors = {key: 7 if key.startswith("trunk.") or ".block." in key else 1 for key in plain}
    assert set(factors.values()) == {1, 7}
    assert all(change.any() for change in plain.values())
    torch.testing.assert_close(scaled, {key: factors[key] * change for key, change in plain.items()})


def test_a_negative_factor_is_refused():
    with pytest.raises(CapsulateError, match="trunk_rate_factor"):
        Recipe(trunk_rate_factor=-1)
