import gguf
import jax.numpy as jnp
import numpy as np
import pytest

from jaxq import dequantize, quantize

# A few float32 operations, each good to 2**-24, lie between the data and a float32 scale.
FLOAT32_ROUNDING = 1e-6
# The search compares float32 sums of squares, so it may misjudge a near tie.
SEARCH_ROUNDING = 1e-5
# A scale is rounded up to bfloat16, whose values are at most this far apart.
BFLOAT16_SPACING = 2.0**-7

FORMATS = ["int4", "uint4", "int8", "uint8", "float8_e4m3fn", "float8_e5m2"]


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def error(w, q):
    return np.asarray(dequantize(q, jnp.float32), np.float64) - w.astype(np.float64)


def relative_error(w, difference):
    return np.linalg.norm(difference) / np.linalg.norm(w.astype(np.float64))


def step(q):
    return np.abs(np.asarray(q.scale, np.float64))


def test_default_int4_is_as_small_and_as_accurate_as_q4_0():
    w, q4_0 = normal(512, 1024), gguf.GGMLQuantizationType.Q4_0
    theirs = gguf.quants.dequantize(gguf.quants.quantize(w, q4_0), q4_0)
    q = quantize(w.T, "int4")
    assert q.nbytes * 8 / w.size <= 4.5
    assert relative_error(w, error(w.T, q)) <= relative_error(w, theirs - w)


@pytest.mark.parametrize("name", FORMATS)
class TestOneGroup:
    """Vectors of 32, so that each format is compiled once."""

    def test_zeros_come_back_exactly(self, name):
        q = quantize(np.zeros(32, np.float32), name)
        assert np.isfinite(step(q)).all()
        assert dequantize(q).tolist() == [0] * 32

    @pytest.mark.parametrize("size", [1e-30, 1e-6, 1e6, 1e30])
    def test_relative_error_does_not_depend_on_size(self, name, size):
        w, factor = normal(32), np.float32(2) ** np.round(np.log2(np.float32(size)))
        at_one = error(w, quantize(w, name))
        np.testing.assert_array_equal(
            error(w * factor, quantize(w * factor, name)), at_one * factor
        )

    def test_a_scale_below_float32s_range_is_raised_to_it(self, name):
        w = np.full(32, 1e-37, np.float32)
        q = quantize(w, name)
        assert step(q) == np.finfo(np.float32).tiny or name == "int4"
        assert np.abs(error(w, q)).max() <= np.finfo(np.float32).tiny


@pytest.mark.parametrize("name", ["int4", "uint4", "int8", "uint8"])
@pytest.mark.parametrize(
    "ends", [(5, 5), (-5, -5), (0.3, 0.3), (10, 11), (-11, -10), (0.1, 0.9), (-1, 1), (999, 999.1)]
)
def test_one_sided_and_constant_groups_are_within_half_a_step(name, ends):
    w = np.linspace(*ends, 32, dtype=np.float32)
    q = quantize(w, name)
    assert (np.abs(error(w, q)) <= step(q) / 2 + FLOAT32_ROUNDING * np.abs(w)).all()


@pytest.mark.parametrize("ends", [(10, 11), (-11, -10)])
def test_an_asymmetric_grid_need_not_reach_zero(ends):
    q = quantize(np.linspace(*ends, 32, dtype=np.float32), "uint4")
    assert step(q) == pytest.approx(1 / 15, rel=BFLOAT16_SPACING)


def test_a_short_last_group_is_fitted_to_its_real_values():
    w = np.concatenate([100 * normal(64), np.linspace(10, 11, 6, dtype=np.float32)])
    q = quantize(w, "uint4", group_size=64)
    assert float(q.offset[1]) == 10
    assert step(q)[1] == pytest.approx(1 / 15, rel=BFLOAT16_SPACING)


@pytest.mark.parametrize("name", ["int3", "int4", "uint4", "int8", "float8_e4m3fn"])
def test_mse_is_never_worse_than_minmax(name):
    w = np.random.default_rng(0).standard_t(3, (64, 96)).astype(np.float32)
    w *= np.float32(10) ** np.linspace(-25, 25, 96, dtype=np.float32)
    w[:, 0] = 0
    searched, plain = (
        np.square(error(w, quantize(w, name, group_size=32, fit=fit))).reshape(2, 32, 96).sum(1)
        for fit in ("mse", "minmax")
    )
    assert (searched <= plain * (1 + SEARCH_ROUNDING)).all()
    assert (searched < plain).mean() > 0.5


def test_mse_tries_only_scales_that_can_be_stored():
    w = np.float32([5.2e5, 1e5, -3e5, 2.2e5])
    searched, plain = (
        np.square(error(w, quantize(w, "int4", fit=fit, scale_dtype=jnp.float16))).sum()
        for fit in ("mse", "minmax")
    )
    assert searched <= plain


def test_mse_handles_rank_7():
    # A fused multiply and sum of this shape crashes JAX 0.10.2.
    w = normal(3, 1, 2, 2, 8, 8, 8)
    q = quantize(w, "int4", axis=3, fit="mse")
    assert relative_error(w, error(w, q)) < 1 / 16  # Half a step, were every value the largest.


@pytest.mark.parametrize(
    ("rows", "group_size", "axis", "percentile"),
    [(301, "channel", 0, 90), (301, "tensor", None, 99.9), (2**17, "tensor", None, 70)],
)
def test_percentile_matches_numpy(rows, group_size, axis, percentile):
    w = normal(rows, 5)
    options = {"group_size": group_size, "percentile": percentile, "scale_dtype": jnp.float32}
    symmetric = quantize(w, "int8", fit="percentile", **options)
    asymmetric = quantize(w, "uint8", fit="percentile", **options)
    w = w.astype(np.float64)
    limit = np.percentile(np.abs(w), percentile, axis, keepdims=True)
    low, high = np.percentile(w, [100 - percentile, percentile], axis, keepdims=True)
    np.testing.assert_allclose(symmetric.scale, limit / 127, FLOAT32_ROUNDING)
    np.testing.assert_allclose(asymmetric.offset, low, FLOAT32_ROUNDING)
    np.testing.assert_allclose(asymmetric.scale, (high - low) / 255, FLOAT32_ROUNDING)


def test_percentile_100_is_the_largest_magnitude_even_in_a_group_of_one():
    options = {"fit": "percentile", "percentile": 100, "scale_dtype": jnp.float32}
    q = quantize(np.float32([1, -254, 3, 127]), "int8", group_size=3, **options)
    assert q.scale.tolist() == [2, 1]


def test_a_scale_is_fitted_around_a_given_zero_point():
    q = quantize(np.float32([[-6, -1], [1, 3]]), "uint4", zero_point=3)
    assert float(q.scale[0, 0]) == 2
    assert float(q.scale[0, 1]) == pytest.approx(1 / 3, rel=BFLOAT16_SPACING)
    assert (q.zero_point.tolist(), q.codes.tolist()) == ([[3, 3]], [[0, 0], [3, 12]])


@pytest.mark.parametrize("name", ["int4", "uint4"])
def test_float16_scales_neither_overflow_nor_vanish(name):
    w = np.linspace(0.1, 1, 32, dtype=np.float32)
    with pytest.raises(ValueError, match=r"x reaches 2e\+06.*scale_dtype=float16"):
        quantize(w * 2e6, name, scale_dtype=jnp.float16)
    q = quantize(w * 1e-7, name, scale_dtype=jnp.float16)
    assert (q.scale.dtype, step(q).tolist()) == (np.float16, [2.0**-24])
    assert np.abs(error(w * 1e-7, q)).max() <= 2.0**-25
