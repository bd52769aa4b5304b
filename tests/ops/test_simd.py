"""The vector operations under the CPU kernels, against NumPy."""

import ast
import shutil
from importlib import import_module
from inspect import ismodule
from pathlib import Path

import numpy as np
import pytest
from numba import njit
from scipy.special import softmax

from capsulate import ops
from capsulate.ops.simd.grids import lanes_below, span, vectors
from capsulate.ops.simd.packs import exp, fold, lane_max, lane_sum, log, maximum, outer, sum_each, transpose, zeros


@njit
def compute(left, right, results):
    a, b, out = vectors(left, ()), vectors(right, ()), vectors(results, (8,))
    x, y, whole = a[span(0, 8)], b[span(0, 8)], span(0, 8)
    out[0, whole] = (x + 2.0) * y - x / (y * y + 1.0) + zeros(8)
    out[1, whole] = maximum(x, b[3])
    out[2, whole] = transpose(x)
    out[3, whole] = outer(a[span(0, 2)], b[span(0, 4)])
    odds = exp(x - lane_max(x))
    out[4, whole] = odds / lane_sum(odds)
    out[5, 0] = fold(x)
    out[5, 1] = sum_each(x)
    out[6, whole] = exp(-20.0 * y * y)
    out[7, lanes_below(0, 3)] = x


@pytest.fixture(scope="module")
def computed():
    x, y = np.random.default_rng(0).normal(size=(2, 8, 8)).astype(np.float32)
    compute(x.ravel(), y.ravel(), (results := np.zeros((8, 8, 8), np.float32)).ravel())
    return x, y, results


def test_arithmetic_broadcasts_numbers_and_single_vectors(computed):
    x, y, results = computed
    np.testing.assert_allclose(results[0], (x + 2) * y - x / (y * y + 1), atol=1e-6)
    np.testing.assert_array_equal(results[1], np.maximum(x, y[3]))
    np.testing.assert_array_equal(results[3], (x[:2, None] * y[:4]).reshape(8, 8))


def test_lanes_are_moved_and_summed(computed):
    x, _, results = computed
    np.testing.assert_array_equal(results[2], x.T)
    np.testing.assert_allclose(results[4], softmax(x, 1), rtol=1e-5)
    np.testing.assert_allclose(results[5, :2], [x.sum(0), x.sum(1)], atol=1e-6)


def test_the_exponential_is_exact_and_then_zero(computed):
    _, y, results = computed
    power = -20 * y.astype(float) ** 2
    assert (power < -50).any()
    np.testing.assert_allclose(results[6], np.exp(power) * (power >= -50), rtol=2e-5)


def test_the_logarithm_is_exact_at_every_scale():
    @njit
    def logarithms(values, results):
        for row in range(len(values) // 8):
            vectors(results, ())[row] = log(vectors(values, ())[row])

    values = np.concatenate([np.geomspace(1e-30, 1e30, 800), np.linspace(0.5, 2, 792), [np.nan] * 8]).astype("f4")
    logarithms(values, results := np.empty_like(values))
    np.testing.assert_allclose(results, np.log(values.astype(float)), rtol=1e-6, atol=2e-7)


def test_a_partial_store_leaves_the_rest_alone(computed):
    x, _, results = computed
    np.testing.assert_array_equal(results[7], x * (np.arange(8) < 3)[:, None])


def test_every_source_of_an_operator_renews_its_cached_kernels():
    from capsulate.ops.simd.compiler import source_digest

    copy = shutil.copytree(Path(ops.__file__).parent, Path("ops"), ignore=shutil.ignore_patterns("__pycache__"))
    before, step = source_digest(copy), copy / "em_routing/step.py"
    step.write_text(step.read_text().replace("1e-8", "1e-6"))
    assert source_digest(copy) != before


def test_the_kernels_import_only_from_sources_that_renew_them():
    from capsulate.ops.simd.compiler import COMPILED_SOURCES

    folder = Path(ops.__file__).parent
    watched = {path for pattern in COMPILED_SOURCES for path in folder.glob(pattern)}
    imported = set()
    for path in watched:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("capsulate.ops"):
                module = import_module(node.module)
                values = [getattr(module, alias.name, None) for alias in node.names]
                if hasattr(module, "__path__") and all(value is None or ismodule(value) for value in values):
                    imported |= {Path(module.__file__).with_name(f"{alias.name}.py") for alias in node.names}
                else:
                    imported.add(Path(module.__file__))
    assert folder / "em_routing/step.py" in imported
    assert imported <= watched
