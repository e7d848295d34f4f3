"""Every kind of format and of scaling, through each operation on a tensor."""

import jax
import numpy as np
import pytest

from jaxq import FloatFormat, TableFormat, dequantize, dot, from_codes, quantize

# A few float32 operations, each good to 2**-24, and sums of a few hundred terms.
FLOAT32_ROUNDING = 1e-5

# A format, options, and a bound on the relative error for Gaussian weights.
CASES = {
    "nf4": ("nf4", {}, 0.1),
    "iq4_nl": ("iq4_nl", {}, 0.09),
    "ternary": ("ternary", {}, 0.45),
    "binary": ("binary", {"axis": -1}, 0.61),
    "mxfp4": ("mxfp4", {}, 0.125),
    "mxint8": ("mxint8", {"axis": -1}, 0.01),
    "nvfp4": ("nvfp4", {}, 0.1),
    "own table": (TableFormat("five", [1, -2, 0, 2, -1]), {}, 0.36),
    "own float": (FloatFormat("e2m2", 2, 2, 1, "none"), {}, 0.06),
    "two levels": ("uint4", {"super_group_size": 128}, 0.085),
    "shared bytes": (
        "uint2",
        {"group_size": 16, "super_group_size": 64, "scale_format": "uint4"},
        0.37,
    ),
    "blocks": ("float8_e4m3fn", {"group_size": (128, 16)}, 0.03),
    "blocks of rows": ("uint4", {"group_size": (32, 16), "axis": -1}, 0.13),
}


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def assert_close(actual, expected):
    slack = FLOAT32_ROUNDING * np.abs(expected).max()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=slack)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_operations_agree_with_dequantize(case):
    format, options, bound = CASES[case]
    w = normal(300, 37)
    q = quantize(w, format, **options)
    values = np.asarray(dequantize(q), np.float64)
    assert np.linalg.norm(values - w) < bound * np.linalg.norm(w)
    assert_close(q[np.array([299, 0, 130])], values[[299, 0, 130]])
    assert_close(q.T[np.array([36, 1])], values.T[[36, 1]])
    for x in (normal(1, 300), normal(20, 300)):
        assert_close(dot(x, q), x @ values)
    assert_close(jax.grad(lambda x: dot(x, q).sum())(x), np.tile(values.sum(1), (20, 1)))
    rebuilt = from_codes(q.codes, format, q.scale, None, q.axis, q.group_size, offset=q.offset)
    assert_close(dequantize(rebuilt), values)


@pytest.mark.parametrize("case", CASES)
def test_zeros_are_exact_and_size_does_not_matter(case):
    format, options, _ = CASES[case]
    w = normal(300, 37)
    assert not np.asarray(dequantize(quantize(0 * w, format, **options))).any()
    at_one = dequantize(quantize(w, format, **options))
    for factor in (2.0**-60, 2.0**60):
        scaled = dequantize(quantize(w * factor, format, **options))
        np.testing.assert_array_equal(scaled, at_one * factor)


@pytest.mark.parametrize("case", ["mxfp4", "nvfp4", "own table"])
def test_a_search_lowers_the_error(case):
    format, options, _ = CASES[case]
    w = normal(300, 37)
    plain, searched = (
        np.linalg.norm(dequantize(quantize(w, format, fit=fit, **options)) - w)
        for fit in ("minmax", "mse")
    )
    assert searched < plain


@pytest.mark.parametrize("case", ["nvfp4", "shared bytes", "blocks of rows"])
def test_stacks_can_be_mapped_and_scanned(case):
    format, options, _ = CASES[case]
    layers = normal(2, 300, 37) * np.float32([1, 100])[:, None, None]
    stack = jax.vmap(lambda w: quantize(w, format, **options))(layers)
    expected = np.stack([dequantize(quantize(w, format, **options)) for w in layers])
    assert_close(dequantize(stack.T), expected.T)
    assert_close(jax.lax.scan(lambda _, q: (None, dequantize(q)), None, stack)[1], expected)


@pytest.mark.parametrize("bits", range(2, 9))
def test_integers_take_their_true_width(bits):
    w = jax.ShapeDtypeStruct((256, 8), np.float32)
    for name, scale_bits in ((f"int{bits}", 0.5), (f"uint{bits}", 1)):
        q = jax.eval_shape(lambda w, name=name: quantize(w, name, group_size=32), w)
        assert q.nbytes * 8 / q.size == bits + scale_bits
