"""Quantized times quantized, against int64 and float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq

FLOAT32_ROUNDING = 2e-6

raw = functools.partial(jaxq.dot, preferred_element_type=jnp.int32)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def exact(q):
    return np.asarray(jaxq.dequantize(q, jnp.float32), np.float64)


def assert_close(actual, expected, tolerance=FLOAT32_ROUNDING):
    assert actual.shape == expected.shape
    difference = np.asarray(actual, np.float64) - expected
    assert np.linalg.norm(difference) <= tolerance * np.linalg.norm(expected)


def integers(shape, name, axis, zero_points):
    """A tensor with a scale for each channel, and its `codes - zero_point` in int64."""
    format, rng = jaxq.get_format(name), np.random.default_rng(shape)
    codes = rng.integers(format.min, format.max + 1, shape)
    channels = np.sum(codes, axis, keepdims=True).shape
    zero = rng.integers(format.min, format.max + 1, channels) if zero_points else None
    scale = rng.uniform(0.01, 1, channels).astype(np.float32)
    q = jaxq.from_codes(codes, name, scale, zero, axis, "channel")
    return q, codes - (0 if zero is None else zero)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(
    ("left", "right", "zero_points"),
    [
        ("int4", "int4", False),
        ("int8", "int8", False),
        ("uint8", "uint8", True),
        ("uint8", "int8", False),
        ("int4", "uint4", True),
        ("int8", "uint3", True),
        ("uint5", "ternary", False),
    ],
)
def test_raw_and_float_results(left, right, zero_points, rows):
    a, a_codes = integers((rows, 301), left, -1, zero_points)
    b, b_codes = integers((301, 45), right, -2, zero_points)
    bias = np.arange(-20, 25) * 1000
    expected = (a_codes @ b_codes + bias).astype(np.int32)
    np.testing.assert_array_equal(raw(a, b, bias=bias), expected, strict=True)
    scaled = (a_codes @ b_codes) * np.float64(a.scale) * np.float64(b.scale)
    assert_close(jaxq.dot(a, b, bias=bias / 8), scaled + bias / 8)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((40,), (40,)),
        ((40,), (40, 6)),
        ((6, 40), (40,)),
        ((50, 40), (40, 3)),
        ((2, 3, 40), (40, 9)),
        ((2, 1, 3, 40), (4, 40, 5)),
        ((0, 40), (40, 6)),
    ],
)
def test_shapes_follow_matmul(left, right):
    a, a_codes = integers(left, "uint8", -1, True)
    b, b_codes = integers(right, "int4", max(-2, -len(right)), True)
    np.testing.assert_array_equal(raw(a, b), (a_codes @ b_codes).astype(np.int32), strict=True)
    assert_close(a @ b, exact(a) @ exact(b))


@pytest.mark.parametrize("axes", [(-2, -2), (-1, -1), (0, 0)])
def test_one_scale_serves_whichever_axis_is_packed(axes):
    a, b = (
        jaxq.quantize(normal(*shape), "int8", axis=axis, group_size="tensor")
        for shape, axis in zip([(2, 5, 70), (2, 70, 33)], axes, strict=True)
    )
    np.testing.assert_array_equal(raw(a, b), np.int64(a.codes) @ np.int64(b.codes))
    assert_close(a @ b, exact(a) @ exact(b))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (("int4", 32), ("int4", 32)),
        (("int8", "tensor"), ("uint4", 32)),
        (("int8", 64), ("int3", 32)),
        (("ternary", "channel"), ("int8", 20)),
        (("int8", 32), ("int8", 32)),
        (("uint4", 32), ("int4", 48)),
        (("uint8", "channel"), ("uint8", "channel")),
        (("binary", "channel"), ("binary", "tensor")),
        (("float8_e4m3fn", "tensor"), ("float8_e5m2", "channel")),
        (("float8_e4m3fn", (1, 128)), ("float8_e4m3fn", (128, 128))),
        (("mxfp4", None), ("nf4", None)),
    ],
    ids=str,
)
def test_any_two_tensors(left, right):
    a = jaxq.quantize(np.maximum(normal(9, 200), -0.5), left[0], axis=-1, group_size=left[1])
    b = jaxq.quantize(normal(200, 150), right[0], group_size=right[1])
    assert_close(a @ b, exact(a) @ exact(b))


def test_offsets_cancel_nothing_when_most_codes_are_low():
    x, w = np.maximum(normal(3, 4096), 0), np.abs(normal(4096, 8))
    x[:, 5], w[9] = 100, 100
    a, b = jaxq.quantize(x, "uint8", axis=-1), jaxq.quantize(w, "uint8")
    assert_close(a @ b, exact(a) @ exact(b))


def test_a_nan_under_jit_marks_its_raw_row():
    x, w = normal(2, 512), jaxq.quantize(normal(512, 4), "int8")
    x[0, 3] = np.nan

    @jax.jit
    def layer(x):
        return raw(jaxq.quantize(x, "uint8", axis=-1, scale=[0.03] * 2, zero_point=128), w, bias=5)

    np.testing.assert_array_equal(layer(x) == -(2**31), [[True] * 4, [False] * 4])


def test_nothing_to_contract():
    a = jaxq.quantize(normal(3, 0), "int8", axis=-1)
    np.testing.assert_array_equal(a @ a.T, np.zeros((3, 3)))
    np.testing.assert_array_equal(raw(a, a.T, bias=2), np.full((3, 3), 2))


def test_the_lowest_codes_do_not_wrap_a_block():
    a = jaxq.from_codes(np.repeat([[-128], [127]], 64, 1), "int8", 1.0, axis=-1)
    b = jaxq.from_codes(np.tile([-8, 7], (64, 2)), "int4", np.ones((2, 4)), group_size=32)
    np.testing.assert_array_equal(a @ b, exact(a) @ exact(b))


@pytest.mark.parametrize(
    ("name", "code", "depth", "fits"),
    [
        ("int8", -128, 131_071, True),
        ("int8", -128, 131_072, False),
        ("int8", 127, 140_000, False),
        ("uint8", 255, 33_025, True),
        ("uint8", 255, 33_026, False),
    ],
)
def test_long_sums_never_wrap(name, code, depth, fits):
    a = jaxq.from_codes(np.full((1, depth), code), name, 1.0, axis=-1)
    b = jaxq.from_codes(np.full((depth, 2), code), name, 1.0)
    assert_close(a @ b, np.full((1, 2), depth * float(code) ** 2), 2e-7)
    if fits:
        np.testing.assert_array_equal(raw(a, b), [[depth * code**2] * 2])
    else:
        with pytest.raises(ValueError, match="overflows"):
            raw(a, b)


def test_a_zero_point_far_from_the_codes():
    a = jaxq.from_codes(np.ones((1, 64), int), "int8", 1.0, 10**6, axis=-1)
    assert_close(a @ a.T, np.full((1, 1), 64 * (10.0**6 - 1) ** 2))
    with pytest.raises(ValueError, match="overflows"):
        raw(a, a.T)


def test_a_bias_that_could_overflow_is_refused_or_saturates():
    a = jaxq.from_codes([[100, 100]], "int8", 1.0, axis=-1)
    with pytest.raises(ValueError, match="overflows"):
        raw(a, a.T, bias=2**31 - 10)
    assert jax.jit(lambda bias: raw(a, a.T, bias=bias))(2**31 - 10).tolist() == [[2**31 - 1]]


def test_a_requantized_result_saturates_and_feeds_the_next_product():
    a, a_codes = integers((7, 64), "uint8", -1, True)
    b, b_codes = integers((64, 32), "int8", -2, False)
    bias = normal(32) * 1000
    result = jaxq.dot(
        a, b, bias=bias, requantize={"format": "uint8", "scale": 99, "zero_point": 120}
    )
    steps = ((a_codes @ b_codes) * np.float64(a.scale) * np.float64(b.scale) + bias) / 99
    np.testing.assert_array_equal(result.codes, np.clip(np.rint(steps) + 120, 0, 255))
    assert {0, 255} <= set(np.ravel(result.codes).tolist())

    dynamic = jaxq.dot(a, b, requantize="int8")
    assert dynamic.scale.shape == (7, 1)
    np.testing.assert_array_equal(
        raw(dynamic, dynamic.T), np.int64(dynamic.codes) @ np.int64(dynamic.codes).T
    )


@pytest.mark.parametrize("group_size", ["channel", 32])
def test_calibrated_and_dynamic_scales_under_transformations(group_size):
    x, w = normal(3, 5, 64), jaxq.quantize(normal(64, 48), "int4", group_size=group_size)
    for scale in (None, 0.02):

        def layer(x, scale=scale):
            return jaxq.quantize(x, "int8", axis=-1, scale=scale) @ w

        expected = exact(jaxq.quantize(x, "int8", axis=-1, scale=scale)) @ exact(w)
        assert_close(jax.jit(jax.vmap(layer))(x), expected)


def test_traced_zero_points():
    a, a_codes = integers((3, 64), "uint8", -1, True)
    np.testing.assert_array_equal(jax.jit(raw)(a, a.T), a_codes @ a_codes.T)

    def wide(zero_point):
        q = jaxq.from_codes(a.codes, "uint8", 1.0, zero_point, -1)
        return raw(q, q.T)

    with pytest.raises(ValueError, match="zero points as int8 or uint8"):
        jax.jit(wide)(3)


def test_result_dtypes():
    a = jaxq.quantize(normal(2, 64).astype(jnp.bfloat16), "int8", axis=-1)
    assert (a @ a.T).dtype == jaxq.dot(a, a.T, requantize="int8").dtype == jnp.bfloat16
    assert_close(jaxq.dot(a, a.T, preferred_element_type=jnp.float32), exact(a) @ exact(a).T)


@pytest.mark.parametrize(
    ("format", "options", "error", "message"),
    [
        ("int4", {}, ValueError, "scales of a vary along the contracted axis.*axis=-1"),
        ("float8_e4m3fn", {}, ValueError, "a is float8_e4m3fn"),
        ("uint8", {}, ValueError, "a has an offset.*integer zero_point"),
        ("int8", {"bias": 0.5}, TypeError, "bias has dtype float64"),
        ("int8", {"bias": [1, 2, 3]}, ValueError, r"bias has shape \(3,\)"),
        ("int8", {"requantize": "int8"}, ValueError, "only one"),
    ],
)
def test_refusals(format, options, error, message):
    a = jaxq.quantize(normal(2, 64), format, axis=-1)
    with pytest.raises(error, match=message):
        raw(a, a.T, **options)
