"""The int8 tiles stay within 2%, whatever the weights and activations."""

import functools

import jax
import numpy as np
import pytest
from jax import lax

import jaxq
from jaxq.kernels.reference import reference_dot
from jaxq.kernels.tiles.int8 import int8_tiles
from jaxq.kernels.tiles.outliers import round_rows
from jaxq.kernels.tiles.plain import Tiling

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU runs them")

TILING = Tiling(rows=40, size=64, parts=1, precision=lax.Precision.HIGHEST)
product = jax.jit(functools.partial(int8_tiles, tiling=TILING, fallback=TILING._replace(size=32)))


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def with_outliers(x):
    x[:, [3, 40, 41, x.shape[1] - 1]] *= 100
    return x


def row_errors(x, q):
    expected = np.asarray(jax.jit(reference_dot)(x, q), np.float64)
    difference = np.asarray(product(x, q), np.float64) - expected
    return np.linalg.norm(difference, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.mark.parametrize(
    ("format", "group_size", "depth"),
    [
        ("int4", 32, 576),
        ("uint4", 100, 4100),
        ("int8", "channel", 301),
        ("uint8", "tensor", 200),
        ("binary", 32, 256),
        ("nf4", None, 256),
        ("nvfp4", None, 256),
    ],
)
def test_rows_with_outliers_are_rounded_and_accurate(format, group_size, depth):
    q = jaxq.quantize(normal(depth, 150) + 0.2, format, group_size=group_size)
    errors = row_errors(with_outliers(normal(70, depth)), q)
    assert errors.max() < 0.02
    assert np.median(errors) > 1e-4  # The float kernel did not do the work.


def test_hard_operands():
    rng, w, x = np.random.default_rng(0), normal(576, 150), normal(70, 576)
    quiet = np.where(np.arange(576) < 128, 1e-3, 1).astype(np.float32)
    crowded = np.where(np.arange(576) % 29 == 0, 100, x)
    for weights, rows in [
        (rng.standard_t(2, w.shape).astype(np.float32), x),
        (w * quiet[:, None], x / quiet),
        (w, crowded),
        (w, x * np.float32(10) ** rng.uniform(-25, 25, (70, 1)).astype(np.float32)),
    ]:
        assert row_errors(rows, jaxq.quantize(weights, "int4")).max() < 0.02


@pytest.mark.parametrize(
    ("format", "group_size"), [("nf4", "channel"), ("uint2", 128), ("int4", 128), ("binary", 512)]
)
@pytest.mark.slow
def test_errors_do_not_add_up_where_x_has_a_mean(format, group_size):
    w = normal(2048, 150) * (normal(2048, 1) > 0)
    q = jaxq.quantize(w - w.mean(0), format, group_size=group_size)
    assert row_errors(np.abs(normal(70, 2048)) + 1, q).mean() < 0.02


def test_a_row_does_not_depend_on_the_others():
    x, q = normal(70, 576), jaxq.quantize(normal(576, 150), "int4")
    x[30, ::29] = 100  # A row that is done again in float32.
    clean = product(x, q)
    x[0, 7], x[1], x[2, ::29], x[3, 5] = np.nan, 0, 100, 1e30
    changed = product(x, q)
    np.testing.assert_array_equal(changed[4:], clean[4:])
    assert np.isnan(changed[0]).all()
    assert not changed[1].any()


def test_zero_and_nan_weights_stay_in_their_columns():
    w = normal(576, 150)
    w[:, 70], w[3, 2], w[64:96] = 0, np.nan, 0
    result = product(normal(70, 576), jax.jit(lambda w: jaxq.quantize(w, "int4"))(w))
    np.testing.assert_array_equal(np.isnan(result).any(0), np.arange(150) == 2)
    assert not result[:, 70].any()


@pytest.mark.parametrize("depth", [5, 16, 64, 301, 4096])
def test_rounded_rows_are_within_half_a_step(depth):
    x = normal(6, depth) ** 3
    rounded = jax.jit(round_rows)(x)
    restored = np.array(rounded.codes * rounded.step)
    np.add.at(restored, (np.arange(6)[:, None], rounded.places), rounded.outliers)
    assert (np.abs(restored - x) <= 0.501 * rounded.step + 1e-6 * np.abs(x)).all()
    assert (127 * rounded.step[:, 0] <= 1.001 * np.sort(np.abs(x))[:, -2]).all()
