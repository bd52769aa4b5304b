"""The linear layer on bytes: its kernels against its reference, and that against a product of floats."""

import pytest
import torch
from scipy.linalg import hadamard
from torch.nn import functional as F

from capsulate.ops.int8_linear import Int8Linear, add_to, cpu, reference, values


@pytest.fixture
def rows():
    """One channel is a hundred times the others, as in a transformer."""
    torch.manual_seed(0)
    rows = torch.randn(37, 192) + 0.5
    rows[:, 5] *= 100
    rows[3] = 0
    return rows


def assert_same_codes(actual, expected):
    torch.testing.assert_close(actual.scales, expected.scales, rtol=1e-4, atol=1e-12)
    differences = (actual.codes.int() - expected.codes).abs()
    assert differences.max() <= 1 and differences.float().mean() < 0.01


def test_the_reference_rounds_the_rows_after_a_hadamard_matrix(rows):
    codes, scales = reference.quantize(rows, torch.ones(192), None)
    mixed = rows @ torch.block_diag(*[torch.tensor(hadamard(64) / 8).float()] * 3)
    assert ((codes * scales[:, None] - mixed).abs() <= 0.501 * scales[:, None]).all()


@pytest.mark.parametrize("epsilon", [None, 1e-6])
def test_the_kernel_rounds_as_the_reference_does(rows, epsilon):
    gains = torch.rand(192) + 0.5
    assert_same_codes(cpu.quantize(rows, gains, epsilon), reference.quantize(rows, gains, epsilon))


def test_the_kernels_read_sums_as_the_reference_does():
    torch.manual_seed(0)
    sums = reference.Sums(
        torch.randint(-9000, 9000, (9, 128), dtype=torch.int32), torch.rand(9), *torch.rand(2, 128) / 500
    )
    gains, total = torch.rand(128), torch.ones(9, 128)
    assert_same_codes(cpu.quantize_after_gelu(sums, gains), reference.quantize_after_gelu(sums, gains))
    expected = reference.values(sums)
    cpu.add_to(total, sums)
    torch.testing.assert_close(total, expected + 1)
    torch.testing.assert_close(cpu.values(sums), expected)


def test_two_layers_are_within_a_few_percent_of_floats(rows):
    first, second = (torch.randn(128, 192) / 14, torch.randn(128)), (torch.randn(64, 128), torch.randn(64))
    hidden = F.linear(F.layer_norm(rows, [192], eps=1e-6), *first)
    assert (values(Int8Linear.of(*first)(rows, 1e-6)) - hidden).norm() < 0.015 * hidden.norm()
    total, expected = torch.zeros(37, 64), F.linear(F.gelu(hidden), *second)
    add_to(total, Int8Linear.of(*second)(Int8Linear.of(*first)(rows, 1e-6)))
    assert (total - expected).norm() < 0.02 * expected.norm()
