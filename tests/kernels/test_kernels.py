"""Each kernel against the plain reference, and the reference against float64."""

import functools

import jax
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import jaxq
from jaxq.kernels.reference import reference_dot
from jaxq.kernels.rows import float_rows, int8_rows
from jaxq.kernels.tiles import Tiling, across_groups, by_columns, by_depth

# Float32 sums of a few hundred terms err by a few times 2**-24 of the result's norm.
FLOAT32_ROUNDING = 2e-6
# Pieces that divide neither the rows nor the columns below.
TILING = Tiling(rows=2, size=64, parts=2, precision=lax.Precision.HIGHEST)

INTEGER_CASES = [
    ("int4", 32, 256),
    ("int4", 16, 17 * 16),  # A prime number of blocks.
    ("int4", 128, 1000),
    ("int4", 20, 70),
    ("int4", "tensor", 64),
    ("int4", 32, 32 * 34),  # Partial sums that take two more steps to add up.
    ("uint4", 64, 200),
    ("int8", "channel", 301),
    ("uint8", 32, 96),
    ("int2", 32, 64),
    ("int3", 32, 96),
    ("uint6", 16, 40),
]
FLOAT_CASES = [("float8_e4m3fn", "channel", 96), ("float8_e5m2", 32, 70), ("float4_e2m1fn", 32, 64)]


def operands(format, group_size, depth, rows=3, columns=75):
    rng = np.random.default_rng(depth)
    w = rng.standard_normal((depth, columns), np.float32) + 0.3
    x = rng.standard_normal((rows, depth), np.float32)
    return x, jaxq.quantize(w, format, group_size=group_size)


def error(actual, expected):
    expected = np.asarray(expected, np.float64)
    return np.linalg.norm(np.asarray(actual, np.float64) - expected) / np.linalg.norm(expected)


def float64_weights(q):
    values = np.asarray(q.codes)
    if isinstance(q.format, jaxq.FloatFormat):
        values = values.view(getattr(ml_dtypes, q.format.name))

    def each(part):
        return np.repeat(np.asarray(part, np.float64), q.group_size, 0)[: len(q)]

    return each(q.scale) * values.astype(np.float64) + (0 if q.offset is None else each(q.offset))


def rounded_to_int8(x, q):
    """Blocks restart at each group, and the last one may be short."""
    position = np.arange(x.shape[1])
    blocks = position // q.group_size * 1000 + position % q.group_size // q.layout.block_size
    result = np.empty_like(x)
    for block in np.unique(blocks):
        part = x[:, blocks == block]
        step = np.abs(part).max(1, keepdims=True) * np.float32(1 / 127)
        result[:, blocks == block] = np.rint(part / step) * step
    return result


@pytest.mark.parametrize("case", INTEGER_CASES + FLOAT_CASES, ids=str)
def test_float_kernels_match_the_reference(case):
    x, q = operands(*case)
    expected = jax.jit(reference_dot)(x, q)
    assert error(expected, x @ float64_weights(q)) < FLOAT32_ROUNDING
    assert error(jax.jit(float_rows)(x, q), expected) < FLOAT32_ROUNDING
    for kernel in (by_columns, by_depth):
        tiled = functools.partial(kernel, tiling=TILING, int8=False)
        assert error(jax.jit(tiled)(x, q), expected) < FLOAT32_ROUNDING

    across = jax.jit(functools.partial(across_groups, tiling=TILING))(expected, q.T)
    assert error(across, jax.jit(reference_dot)(expected, q.T)) < FLOAT32_ROUNDING


@pytest.mark.parametrize("case", INTEGER_CASES, ids=str)
def test_int8_kernels_match_the_reference_on_rounded_activations(case):
    x, q = operands(*case)
    expected = jax.jit(reference_dot)(rounded_to_int8(x, q), q)
    assert error(jax.jit(int8_rows)(x, q), expected) < FLOAT32_ROUNDING
    for kernel in (by_columns, by_depth):
        tiled = functools.partial(kernel, tiling=TILING, int8=True)
        assert error(jax.jit(tiled)(x, q), expected) < FLOAT32_ROUNDING


@pytest.mark.parametrize("kernel", [float_rows, int8_rows])
@pytest.mark.parametrize("name", ["int4", "uint4", "int8", "uint8"])
def test_extreme_codes_and_zero_points_do_not_overflow(kernel, name):
    format = jaxq.get_format(name)
    codes = np.tile([format.min, format.max] * 2, (64, 1))
    zero_point = np.tile([0, 0, format.max, format.min], (2, 1))
    q = jaxq.from_codes(codes, format, 1.0, zero_point, group_size=32)
    x = np.repeat(np.float32([[127], [-127]]), 64, 1)
    np.testing.assert_allclose(jax.jit(kernel)(x, q), x @ (codes - zero_point[0]), rtol=1e-6)
