"""The fused BatchNorm, ReLU and 3×3 convolution against the layers of PyTorch."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

from capsulate.models import blocks
from capsulate.ops import use_backend
from capsulate.ops.winograd import activate_and_convolve


def assert_near(actual, expected, tolerance=3e-5):
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("images", "height", "width", "channels", "outputs"),
    [(1, 1, 1, [1], 1), (3, 9, 14, [1, 40, 32], 40), (5, 16, 12, [32], 32), (2, 3, 27, [96, 17], 64)],
)
def test_outputs_and_gradients(images, height, width, channels, outputs, threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    pieces = [torch.randn(images, count, height, width) for count in channels]
    inputs = [torch.randn(sum(channels)), torch.randn(sum(channels)) + 1, torch.randn(outputs, sum(channels), 3, 3)]
    gradient = torch.randn(images, outputs, height, width)

    def plain(pieces, scale, shift, weight):
        return F.conv2d((torch.cat(pieces, 1) * scale[:, None, None] + shift[:, None, None]).relu(), weight, padding=1)

    def results(function, dtype):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in (*inputs, *pieces)]
        output = function(leaves[3:], *leaves[:3])
        return output, *torch.autograd.grad(output, leaves, gradient.to(dtype))

    for pair in zip(results(activate_and_convolve, torch.float32), results(plain, torch.float64), strict=True):
        assert_near(*pair)


def test_a_diverged_input_is_not_hidden_by_relu():
    features = torch.full((1, 2, 4, 4), torch.nan)
    assert activate_and_convolve([features], torch.ones(2), torch.ones(2), torch.ones(1, 2, 3, 3)).isnan().all()


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("build", [lambda: blocks.DenseBlock(24, 32, 3), lambda: blocks.residual_layers(24, 2, 2)[0]])
def test_blocks_learn_and_keep_statistics_as_their_layers_do(build, is_training):
    torch.manual_seed(0)
    fused, features = build().train(is_training), 2 * torch.randn(6, 24, 10, 11) + 1
    plain = copy.deepcopy(fused).double()

    def results(block, features):
        output = block(features.requires_grad_())
        gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
        return output, *torch.autograd.grad(output, [features, *block.parameters()], gradient), *block.buffers()

    with mock.patch.object(blocks, "activate_and_convolve", wraps=activate_and_convolve) as kernel:
        expected = results(plain, features.double())
        assert not kernel.called
        for actual, exact in zip(results(fused, features), expected, strict=True):
            assert_near(actual.double(), exact.double(), 1e-4)
        assert kernel.called


def test_the_reference_backend_and_a_hook_get_the_layers_themselves():
    layer, features, seen = blocks.preactivated(32, 32), torch.randn(6, 32, 10, 10), []
    with mock.patch.object(blocks, "activate_and_convolve") as kernel:
        with use_backend("reference"):
            layer(features)
        layer[2].register_forward_hook(lambda *_: seen.append(1))
        layer(features)
    assert seen and not kernel.called


def test_autocast_does_not_narrow_it():
    layer, features = blocks.preactivated(32, 32).eval(), torch.randn(6, 32, 10, 10)
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = layer(features)
    assert torch.equal(under_autocast, layer(features))
