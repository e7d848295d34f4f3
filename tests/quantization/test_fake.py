import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq


@pytest.mark.parametrize(
    ("format", "options"),
    [
        *((format, {}) for format in ("int4", "uint3", "nf4", "mxfp4", "ternary")),
        ("int4", {"rounding": "stochastic", "key": jax.random.key(0)}),
        ("uint4", {"rounding": "away", "super_group_size": 64}),
        ("float8_e4m3fn", {"group_size": (16, 2), "axis": -1}),
    ],
)
def test_values_are_those_of_the_tensor_and_gradients_pass_straight_through(format, options):
    w = np.random.default_rng(0).integers(-30, 31, (70, 5)).astype(np.float32) / 4  # Many ties.
    fake = functools.partial(jaxq.fake_quantize, format=format, **options)
    value, tangent = jax.jit(functools.partial(jax.jvp, fake))((w,), (2 * w,))
    expected = jaxq.dequantize(jaxq.quantize(w, format, **options))
    np.testing.assert_array_equal(value, expected, strict=True)
    np.testing.assert_array_equal(tangent, 2 * w)


def test_given_scales_learn_as_in_lsq():
    w = jnp.array([-1e9, -1.0, 0.3, 1.2, 2.5, 4.0])

    def fake(w, scale, zero_point):
        return jaxq.fake_quantize(w, "uint3", scale=scale, zero_point=zero_point)

    np.testing.assert_array_equal(fake(w, 0.5, 2.0), [-1, -1, 0.5, 1, 2.5, 2.5])
    by_w, by_scale, by_zero_point = jax.jacrev(fake, (0, 1, 2))(w, 0.5, 2.0)
    np.testing.assert_array_equal(np.diag(by_w), [0, 1, 1, 1, 1, 0])
    np.testing.assert_allclose(by_scale, [-2, 0, 0.4, -0.4, 0, 5], atol=1e-6)
    np.testing.assert_allclose(by_zero_point, [-0.5, 0, 0, 0, 0, -0.5], atol=1e-6)


def test_stochastic_rounding_is_unbiased_and_zero_groups_have_finite_gradients():
    w = jnp.full((4096,), 0.3).at[:32].set(0)
    options = {"rounding": "stochastic", "key": jax.random.key(0), "group_size": 32}

    def mean(w, scale):
        return jaxq.fake_quantize(w, "int4", scale=scale, **options)[32:].mean()

    value, gradients = jax.value_and_grad(mean, (0, 1))(w, jnp.ones(128).at[0].set(0))
    assert value == pytest.approx(0.3, abs=0.03)
    assert all(jnp.isfinite(g).all() for g in gradients)
