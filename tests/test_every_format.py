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
