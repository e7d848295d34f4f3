"""Each kernel against the plain reference, and the reference against float64."""

import functools

import jax
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import jaxq
from jaxq.kernels.budget import Slab
from jaxq.kernels.reference import reference_dot
from jaxq.kernels.rows.blocks import in_half_blocks
from jaxq.kernels.rows.floats import float_rows
from jaxq.kernels.rows.integers import int32_rows, rounded_rows
from jaxq.kernels.rows.lookup import lookup_row
from jaxq.kernels.rows.strips import by_strips
from jaxq.kernels.sums import largest_divisor
from jaxq.kernels.tiles.across import across_groups
from jaxq.kernels.tiles.plain import Tiling, by_columns, by_depth

# Float32 sums of a few hundred terms err by a few times 2**-24 of the result's norm.
FLOAT32_ROUNDING = 2e-6
# Six bits leave the least room for x: its mean magnitude is 31 steps, which adds 0.75%.
LANE_ROUNDING = 1e-2
# Pieces that divide neither the rows nor the columns below.
TILING = Tiling(rows=2, size=64, parts=2, precision=lax.Precision.HIGHEST)

LADDER_CASES = [
    ("int4", 32, 256),
    ("int4", 16, 17 * 16),  # A prime number of blocks.
    ("int4", 128, 1000),
    ("int4", 20, 70),
    ("int4", "tensor", 64),
    ("int4", 8, 40),  # Words of one byte.
    ("int4", 32, 32 * 34),  # Partial sums that take two more steps to add up.
    ("uint4", 64, 200),
    ("int8", "channel", 301),
    ("uint8", 32, 96),
    ("int2", 32, 64),
    ("int3", 32, 96),
    ("int5", 8, 24),
    ("uint6", 16, 40),
    ("int7", 32, 64),
    ("ternary", 32, 64),
    ("binary", 64, 100),
    ("mxint8", None, 64),
    (jaxq.BlockFormat("q4_k", "uint4", 32, "uint6", 256), None, 600),
]
TABLE_CASES = [
    ("nf4", None, 200),
    ("iq4_nl", None, 64),
    (jaxq.TableFormat("three", [0.5, -1, 1.25]), 32, 64),
]
OTHER_CASES = [
    ("float8_e4m3fn", "channel", 96),
    ("float8_e5m2fnuz", 32, 70),  # Its top exponent is float16's Inf.
    ("mxfp6", None, 64),
    ("nvfp4", None, 80),
    (jaxq.TableFormat("powers", [-4, -2, -1, 0, 1, 2, 4.5]), 32, 64),
]


def operands(format, group_size, depth, rows=3, columns=75):
    rng = np.random.default_rng(depth)
    w = rng.standard_normal((depth, columns), np.float32) + 0.3
    x = rng.standard_normal((rows, depth), np.float32)
    return x, jaxq.quantize(w, format, group_size=group_size)


def name(case):
    return f"{jaxq.get_format(case[0]).name}-{case[1]}-{case[2]}"


def error(actual, expected):
    expected = np.asarray(expected, np.float64)
    return np.linalg.norm(np.asarray(actual, np.float64) - expected) / np.linalg.norm(expected)


def float64_weights(q):
    values, format = np.asarray(q.codes), q.layout.format
    if isinstance(format, jaxq.FloatFormat):
        values = values.view(getattr(ml_dtypes, format.name))
    elif isinstance(format, jaxq.TableFormat):
        values = np.array(format.values)[values]

    def each(part):
        return np.repeat(np.asarray(part, np.float64), q.group_size, 0)[: len(q)]

    return each(q.scale) * values.astype(np.float64) + (0 if q.offset is None else each(q.offset))


@pytest.mark.parametrize("case", LADDER_CASES + TABLE_CASES + OTHER_CASES, ids=name)
def test_float_kernels_match_the_reference(case):
    x, q = operands(*case)
    expected = jax.jit(reference_dot)(x, q)
    assert error(expected, x @ float64_weights(q)) < FLOAT32_ROUNDING
    assert error(jax.jit(float_rows)(x, q), expected) < FLOAT32_ROUNDING
    for kernel in (by_columns, by_depth):
        tiled = functools.partial(kernel, tiling=TILING)
        assert error(jax.jit(tiled)(x, q), expected) < FLOAT32_ROUNDING

    rows = 2 + case[2] % 3 % 2  # All three at once take another way.
    across = functools.partial(across_groups, tiling=TILING._replace(rows=rows))
    back = jax.jit(reference_dot)(expected, q.T)
    assert error(jax.jit(across)(expected, q.T), back) < FLOAT32_ROUNDING


@pytest.mark.parametrize("case", LADDER_CASES + TABLE_CASES + OTHER_CASES, ids=name)
def test_strips_match_float64(case):
    x, q = operands(*case)
    # The last slab overlaps another along both axes, unless the blocks happen to divide.
    slab = Slab(
        span=largest_divisor(q.layout.blocks, 32 // q.layout.block_size), runs=2, columns=48
    )
    product = jax.jit(functools.partial(by_strips, slab=slab))(x, q)
    assert error(product, x @ float64_weights(q)) < FLOAT32_ROUNDING


@pytest.mark.parametrize("scale_dtype", [np.float32, np.float16])
def test_strips_read_scales_and_zero_points_of_any_width(scale_dtype):
    rng = np.random.default_rng(0)
    codes, x = rng.integers(0, 256, (96, 20)), rng.standard_normal((3, 96), np.float32)
    scale, zero_point = rng.normal(size=(3, 20)).astype(scale_dtype), rng.integers(-9, 300, (3, 20))
    q = jaxq.from_codes(codes, "uint8", scale, zero_point, group_size=32)
    weights = np.repeat(np.float64(scale), 32, 0) * (codes - np.repeat(zero_point, 32, 0))
    product = jax.jit(functools.partial(by_strips, slab=Slab(1, 8, 64)))(x, q)
    assert error(product, x @ weights) < FLOAT32_ROUNDING


@pytest.mark.parametrize("case", TABLE_CASES, ids=name)
def test_the_lookup_kernel_matches_the_reference(case):
    x, q = operands(*case, rows=1)
    assert error(jax.jit(lookup_row)(x, q), jax.jit(reference_dot)(x, q)) < FLOAT32_ROUNDING


@pytest.mark.parametrize("case", LADDER_CASES, ids=name)
def test_integer_kernels(case):
    x, q = operands(*case)
    assert error(jax.jit(rounded_rows)(x, q), jax.jit(reference_dot)(x, q)) < LANE_ROUNDING

    format, codes = q.layout.format, (40 * x).clip(-128, 127).astype(np.int8)
    first, rung = format.ladder
    expected = codes @ ((np.int64(q.codes) - first) // rung - 2 ** (format.bits - 1))
    for kernel in (int32_rows, functools.partial(by_columns, tiling=TILING)):
        np.testing.assert_array_equal(jax.jit(kernel)(codes, q), expected)


@pytest.mark.parametrize("format", ["float8_e4m3fn", "float8_e5m2", "float8_e3m4", "float6_e3m2fn"])
def test_every_finite_code_goes_through_float16_exactly(format):
    values = np.arange(1 << jaxq.get_format(format).bits, dtype=np.uint8).view(format)
    values = values[np.isfinite(values)]
    q = jaxq.from_codes(np.tile(values, (32, 1)), format, 1.0)
    x = np.eye(32, dtype=np.float32)[[2, 21]]
    for kernel in (float_rows, functools.partial(by_columns, tiling=TILING)):
        np.testing.assert_array_equal(jax.jit(kernel)(x, q), np.tile(np.float32(values), (2, 1)))


@pytest.mark.parametrize("group_size", [32, "channel"])
def test_half_blocks_give_the_same_product(group_size):
    x, q = operands("uint8", group_size, 301, rows=1)
    for kernel, tolerance in ((float_rows, FLOAT32_ROUNDING), (rounded_rows, LANE_ROUNDING)):
        halved = jax.jit(lambda x, q, kernel=kernel: kernel(*in_half_blocks(x, q)))
        assert error(halved(x, q), x @ float64_weights(q)) < tolerance


@pytest.mark.parametrize("name", ["int2", "uint4", "int5", "int6", "uint7", "int8", "uint8"])
def test_extreme_codes_and_zero_points_do_not_overflow(name):
    format = jaxq.get_format(name)
    codes = np.tile([format.min, format.max] * 2, (64, 1))
    zero_point = np.tile([0, 0, format.max, format.min], (2, 1))
    q = jaxq.from_codes(codes, format, 1.0, zero_point, group_size=32)
    # Rows that are level, that have one value, and whose codes mostly round up.
    x = np.float32([np.ones(64), np.eye(64)[3], *(1 - 0.9 * np.eye(64)[:1]), [1, 1.004] * 32])
    x = np.concatenate([x, -x])
    expected = x @ (codes - zero_point[0])
    np.testing.assert_allclose(jax.jit(float_rows)(x, q), expected, rtol=1e-6, atol=1e-3)
    largest = np.abs(expected).max(1, keepdims=True)
    assert (np.abs(jax.jit(rounded_rows)(x, q) - expected) <= 0.02 * largest).all()


@pytest.mark.parametrize("format", ["int4", "int6", "int8"])
def test_a_large_activation_on_zero_weights_costs_no_precision(format):
    x, q = operands(format, 32, 64, rows=32)
    codes = np.array(q.codes)
    codes[:32:5] = 0
    x[np.arange(0, 32, 5), np.arange(0, 32, 5)] = 1e3
    q = jaxq.from_codes(codes, format, q.scale, group_size=32)
    assert error(jax.jit(float_rows)(x, q), x @ float64_weights(q)) < 1e-5


@pytest.mark.parametrize(("columns", "size"), [(3, 2), (40, 20), (70, 64)])
def test_a_matrix_of_two_tiles(columns, size):
    rng = np.random.default_rng(columns)
    x, w = (rng.standard_normal(shape, np.float32) for shape in [(5, 70), (70, columns)])
    q, tiling = jaxq.quantize(w, "uint4"), Tiling(2, size, 1, lax.Precision.HIGHEST)
    result = jax.jit(lambda x, q: by_columns(x, q, tiling))(x, q)
    assert error(result, jax.jit(reference_dot)(x, q)) < FLOAT32_ROUNDING
