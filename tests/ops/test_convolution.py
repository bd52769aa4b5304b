"""The Toom-Cook convolution against conv2d."""

from unittest import mock

import pytest
import torch
from torch.nn import functional as F

from capsulate.ops import convolution, convolve, internals, use_backend


def results(function, features, weight, bias, stride):
    leaves = [tensor.detach().requires_grad_() for tensor in (features, weight, bias)]
    output = function(*leaves, stride)
    gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    return output, *torch.autograd.grad(output, leaves, gradient)


@pytest.mark.parametrize(("window", "stride"), [(9, 2), (5, 2), (5, 1), (7, 1), (8, 2), (10, 3), (13, 2)])
@pytest.mark.parametrize(("height", "width"), [(20, 20), (32, 32), (28, 15), (13, 24), (41, 13)])
def test_outputs_and_gradients(height, width, window, stride):
    torch.manual_seed(0)
    inputs = torch.randn(2, 5, height, width).relu(), torch.randn(3, 5, window, window), torch.randn(3)
    exact = results(F.conv2d, *(tensor.double() for tensor in inputs), stride)
    for actual, expected in zip(results(convolution.toom_cook, *inputs, stride), exact, strict=True):
        assert actual.shape == expected.shape
        assert (actual - expected).norm() <= 3e-5 * expected.norm()


def test_a_bright_image_does_not_disturb_the_others_in_its_batch():
    torch.manual_seed(0)
    features, weight = torch.rand(3, 5, 32, 28), torch.randn(4, 5, 9, 9)
    with_a_bright_one = features * torch.tensor([1, 1e30, 1]).view(3, 1, 1, 1)
    outputs = convolution.toom_cook(with_a_bright_one, weight, None, 2)
    torch.testing.assert_close(outputs[::2], F.conv2d(features[::2], weight, None, 2), rtol=0, atol=0.01)


def test_only_large_batches_on_the_cpu_backend_take_it(monkeypatch):
    features, weight = torch.zeros(32, 1, 20, 20), torch.zeros(1, 1, 9, 9)
    with mock.patch.object(convolution, "toom_cook", wraps=convolution.toom_cook) as fast:
        convolve(features[:1], weight, None, 2)
        convolve(features.double(), weight.double(), None, 2)
        convolve(features, weight[..., :3, :3], None, 2)
        with use_backend("reference"):
            convolve(features, weight, None, 2)
        monkeypatch.setattr(convolution, "has_matrix_instructions", lambda: True)
        with torch.autocast("cpu", torch.bfloat16):
            convolve(features, weight, None, 2)
        assert not fast.called
        assert convolve(features, weight, None, 2).shape == (32, 1, 6, 6)
        assert fast.called


def test_without_matrix_instructions_it_stays_in_float32_under_autocast(monkeypatch):
    monkeypatch.setattr(convolution, "has_matrix_instructions", lambda: False)
    torch.manual_seed(0)
    features, weight = torch.randn(32, 2, 20, 20).bfloat16(), torch.randn(3, 2, 9, 9)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = convolve(features, weight, None, 2)
    torch.testing.assert_close(outputs, F.conv2d(features.float(), weight, None, 2), rtol=0, atol=2e-3)


def test_onednn_gets_no_weight_with_gaps_which_would_slow_it_a_thousandfold(monkeypatch):
    monkeypatch.setattr(internals, "prefers_onednn", lambda: True)
    inputs = torch.randn(2, 5, 20, 20), torch.randn(3, 5, 9, 9), torch.randn(3)
    with mock.patch.object(torch.ops.mkldnn, "_linear_pointwise", wraps=torch.ops.mkldnn._linear_pointwise) as product:
        results(convolution.toom_cook, *inputs, 2)
    weights = [call.args[1] for call in product.call_args_list]
    assert weights and all(weight.is_contiguous() or weight.T.is_contiguous() for weight in weights)


def test_the_product_for_amd_processors_gives_the_same():
    torch.manual_seed(0)
    inputs = torch.randn(2, 5, 20, 20), torch.randn(3, 5, 9, 9), torch.randn(3)
    found = []
    for is_amd in False, True:
        with mock.patch.object(internals, "prefers_onednn", return_value=is_amd):
            found.append(results(convolution.toom_cook, *inputs, 2))
    torch.testing.assert_close(*found, rtol=1e-3, atol=2e-3)
