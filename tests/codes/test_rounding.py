import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxq.codes.rounding import absmax, divide, refine_quotient, round_magnitude


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_divide_is_correctly_rounded(self):
        x = np.random.default_rng(0).standard_normal((4, 1024), np.float32)
        divisor = np.float32([[7], [127], [0.1], [3]])
        np.testing.assert_array_equal(self.variant(divide)(x, divisor), x / divisor)
        np.testing.assert_array_equal(self.variant(lambda x: divide(x, 7))(x), x / np.float32(7))

    @chex.variants(with_jit=True, without_jit=True)
    def test_absmax_keeps_nan_in_a_large_array(self):
        x = np.full((128, 32), -2, np.float32)
        x[0, 5] = x[-1, -1] = np.nan
        actual = self.variant(lambda x: absmax(x, 1))(x)
        np.testing.assert_array_equal(actual, np.abs(x).max(1, keepdims=True))


@pytest.mark.parametrize("units", [-2, 0, 1])
def test_an_approximate_quotient_is_refined(units):
    x, divisor = np.random.default_rng(0).standard_normal((2, 4096), np.float32)
    approximate = ((x / divisor).view(np.int32) + units).view(np.float32)
    np.testing.assert_array_equal(refine_quotient(approximate, x, divisor), x / divisor)


def test_refining_leaves_the_gradient_of_a_division_by_infinity():
    gradient = jax.grad(lambda x: refine_quotient(x / jnp.inf, x, jnp.inf) + x)(jnp.float32(1))
    assert gradient == 1


def test_dividing_by_zero_gives_zero():
    assert divide(jnp.array([0.0, 3.0]), jnp.zeros(2)).tolist() == [0, 0]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_round_magnitude_finds_the_neighbours(dtype):
    infinity = np.array(np.inf, dtype).view(np.uint16)
    values = np.arange(1, infinity, dtype=np.uint16).view(dtype).astype(np.float32)
    values = values[values >= np.finfo(np.float32).tiny]
    below, above = values[:-1], values[1:]
    x = (0.75 * below.astype(np.float64) + 0.25 * above.astype(np.float64)).astype(np.float32)
    for up, expected in ((None, below), (False, below), (True, above)):
        np.testing.assert_array_equal(round_magnitude(-x, dtype, up), -expected)
    np.testing.assert_array_equal(round_magnitude(below, dtype, up=True), below)


def test_only_zero_rounds_to_zero():
    actual = round_magnitude(jnp.array([0, 1e-12, jnp.inf, jnp.nan]), np.float16)
    np.testing.assert_array_equal(actual, [0, 2.0**-24, np.inf, np.nan])
