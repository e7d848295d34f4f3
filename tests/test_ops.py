import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxq

# Float32 sums of a few hundred terms err by a few times 2**-24 of the result's norm.
FLOAT32_ROUNDING = 2e-6
# Rounding Gaussian activations adds up to 0.9% of the result's norm at these sizes.
INT8_ROUNDING = 1e-2


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def exact(q):
    return np.asarray(jaxq.dequantize(q, jnp.float32), np.float64)


def assert_close(actual, expected, tolerance=FLOAT32_ROUNDING):
    assert actual.shape == expected.shape
    difference = np.asarray(actual, np.float64) - expected
    assert np.linalg.norm(difference) <= tolerance * np.linalg.norm(expected)


@pytest.fixture(scope="module")
def q():
    return jaxq.quantize(normal(96, 40), "int4")


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_both_weight_orientations(self):
        w, x = normal(96, 40), normal(7, 96)
        in_out, out_in = jaxq.quantize(w, "int4"), jaxq.quantize(w.T, "int4", axis=-1)
        assert_close(self.variant(lambda x, q: x @ q)(x, in_out), x @ exact(in_out))
        assert_close(self.variant(lambda x, q: x @ q.T)(x, out_in), x @ exact(in_out))

    @chex.variants(with_jit=True, without_jit=True)
    def test_int8_activations_are_rounded(self):
        q = jaxq.quantize(normal(96, 40), "uint4")
        for x in (normal(96), normal(40, 96)):
            product = self.variant(functools.partial(jaxq.dot, activations="int8"))(x, q)
            assert_close(product, x @ exact(q), INT8_ROUNDING)
            is_rounded = np.abs(product - x @ exact(q)).max() > 1e-4
            assert is_rounded == (jax.default_backend() == "cpu")


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "axis"),
    [
        ((40,), (40, 6), -2),
        ((2, 3, 40), (40, 6), -2),
        ((2, 3, 40), (40, 6), -1),
        ((40,), (40,), -1),
        ((3, 40), (40,), -1),
        ((40,), (2, 40, 6), -2),
        ((2, 3, 40), (2, 40, 6), -1),
        ((4, 1, 3, 40), (2, 40, 6), -2),
        ((5, 3, 40), (2, 1, 40, 6), -2),
        ((3, 40), (2, 40, 35), 0),
        ((40,), (2, 40, 35), 0),
    ],
    ids=str,
)
def test_shapes_follow_matmul_on_either_side(x_shape, w_shape, axis):
    x, q = normal(*x_shape), jaxq.quantize(normal(*w_shape, seed=1), "uint4", axis=axis)
    assert_close(x @ q, np.asarray(x @ exact(q)))
    x, q = (x.mT if x.ndim > 1 else x), (q.mT if q.ndim > 1 else q)
    assert_close(q @ x, np.asarray(exact(q) @ x))


@pytest.mark.parametrize("seed", range(12))
def test_random_products(seed):
    rng = np.random.default_rng(seed)
    rows, (depth, columns) = rng.choice([1, 2, 4, 9, 70]), rng.integers(1, 700, 2)
    format = str(rng.choice(["int4", "uint4", "int8", "uint8", "float8_e4m3fn", "float8_e5m2"]))
    group_size = [1, 5, 16, 48, 128, 300, "channel", "tensor"][rng.integers(8)]
    q = jaxq.quantize(normal(depth, columns), format, axis=rng.integers(2), group_size=group_size)
    x = normal(rows, depth, seed=1)
    assert_close(x @ q, x @ exact(q))
    assert_close(jaxq.dot(x, q, activations="int8"), x @ exact(q), INT8_ROUNDING)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("rows", [1, 20])
def test_narrow_activations_are_rounded_only_in_the_result(q, dtype, rows):
    x = normal(rows, 96).astype(dtype)
    product = x @ q
    assert product.dtype == dtype
    one_rounding = float(jnp.finfo(dtype).eps) / 2
    expected = x.astype(np.float64) @ exact(q)
    np.testing.assert_allclose(np.asarray(product, np.float64), expected, one_rounding, 1e-5)


@pytest.mark.parametrize("shape", [(600, 500), (5000, 20), (20, 5000)])
@pytest.mark.parametrize("rows", [1, 300])
def test_small_narrow_and_shallow_matrices(shape, rows):
    x, q = normal(rows, shape[0]), jaxq.quantize(normal(*shape), "uint4")
    assert_close(x @ q, x @ exact(q))


def test_integer_activations_give_float32(q):
    x = np.arange(96)
    assert (x @ q).dtype == jnp.float32
    assert_close(x @ q, x @ exact(q))


def test_x64_mode(q):
    with jax.enable_x64(True):
        for x in (normal(96), normal(300, 96)):
            x = x.astype(np.float64)
            assert (x @ q).dtype == jnp.float64
            assert_close(x @ q, x @ exact(q))
            assert_close(jaxq.dot(x, q, activations="int8"), x @ exact(q), INT8_ROUNDING)


@pytest.mark.parametrize("magnitude", [1e-34, 1e30])
@pytest.mark.parametrize("activations", [None, "int8"])
def test_very_small_and_large_activations(q, magnitude, activations):
    x = normal(96) * np.float32(magnitude)
    tolerance = INT8_ROUNDING if activations else FLOAT32_ROUNDING
    assert_close(jaxq.dot(x, q, activations=activations), x @ exact(q), tolerance)


@pytest.mark.parametrize("format", ["int8", "uint8"])
def test_an_outlier_weight_costs_no_precision(format):
    w, x = normal(512, 8), normal(512)
    w[0], x[0] = 100, 0
    q = jaxq.quantize(w, format)
    assert_close(x @ q, x @ exact(q))


def test_large_constant_activations_times_asymmetric_weights():
    q, x = jaxq.quantize(normal(32, 8) + 2, "uint4"), np.full(32, 3000, np.float32)
    assert_close(jaxq.dot(x, q, activations="int8"), x @ exact(q), 1e-5)


@pytest.mark.parametrize("format", ["int4", "int6", "int8"])
def test_activation_outliers_cost_little_precision(format):
    w, x = normal(576, 64), normal(4, 576)
    w[[3, 200]] /= 100  # As in real models, the outliers meet small weights.
    x[:, [3, 200]] = 100
    q = jaxq.quantize(w, format)
    assert_close(jaxq.dot(x, q, activations="int8"), x @ exact(q), 0.02)


def test_bias_and_result_dtype_with_a_float_operand(q):
    x, bias = normal(3, 96).astype(jnp.bfloat16), normal(40)
    expected = np.float64(x) @ exact(q) + bias
    assert_close(jaxq.dot(x, q, bias=bias, preferred_element_type=jnp.float32), expected)
    assert jaxq.dot(x, q, bias=bias).dtype == jnp.bfloat16
    np.testing.assert_array_equal(jax.grad(lambda b: jaxq.dot(x, q, bias=b).sum())(bias), 3)


def test_small_codes_under_a_shared_scale_lose_nothing_to_int8_activations():
    q, x = jaxq.quantize(normal(1024, 256), "int8", scale=1.0), normal(1024)
    assert_close(jaxq.dot(x, q, activations="int8"), x @ exact(q), INT8_ROUNDING)


def test_a_format_with_a_wide_range_does_not_overflow_its_sums():
    q = jaxq.quantize(normal(256, 256), jaxq.FloatFormat("e6m1", 6, 1, 31, "ieee"))
    x = normal(256) * np.float32(1e29)
    assert_close(x @ q, x @ exact(q))


def test_float8_activations_take_a_bias(q):
    x = normal(96).astype(jnp.float8_e4m3fn)
    product = jaxq.dot(x, q, bias=1.0, preferred_element_type=jnp.float32)
    assert_close(product, np.float64(x) @ exact(q) + 1)


def test_long_int8_sums_do_not_wrap():
    q = jaxq.from_codes(np.full((140_000, 2), 127), "int8", 1.0)
    product = jaxq.dot(np.full(140_000, 127, np.float32), q, activations="int8")
    assert_close(product, np.full(2, 140_000 * 127.0**2), 1e-4)  # A long float32 sum.


@pytest.mark.parametrize("rows", [1, 7])
def test_fp8_subnormals(rows):
    q = jaxq.from_codes(np.tile(np.arange(1, 8), (32, 1)), "float8_e4m3fn", 1.0)
    np.testing.assert_array_equal(np.eye(rows, 32) @ q, np.tile(np.arange(1, 8) / 512, (rows, 1)))


@pytest.mark.parametrize("activations", [None, "int8"])
@pytest.mark.parametrize("rows", [2, 200])
def test_a_nan_spoils_its_own_row_and_no_other(q, activations, rows):
    x = normal(rows, 96)
    clean = jaxq.dot(x, q, activations=activations)
    x[0, 5] = np.nan
    product = jaxq.dot(x, q, activations=activations)
    assert np.isnan(product[0]).all()
    np.testing.assert_array_equal(product[1:], clean[1:])


@pytest.mark.parametrize("activations", [None, "int8"])
def test_a_weight_that_was_nan_under_jit_gives_nan(activations):
    w = normal(64, 8)
    w[3, 2] = np.nan
    product = jax.jit(
        lambda w: jaxq.dot(normal(64), jaxq.quantize(w, "int4"), activations=activations)
    )
    np.testing.assert_array_equal(np.isnan(product(w)), np.arange(8) == 2)


@pytest.mark.parametrize("activations", [None, "int8"])
@pytest.mark.parametrize("shape", [(0, 64, 8), (3, 0, 8), (3, 64, 0)])
def test_empty_operands(activations, shape):
    rows, depth, columns = shape
    q = jaxq.quantize(normal(depth, columns), "int4")
    product = jaxq.dot(normal(rows, depth), q, activations=activations)
    np.testing.assert_array_equal(product, np.zeros((rows, columns), np.float32), strict=True)


def test_vmap_over_rows_weights_and_both():
    stack, x = jaxq.quantize(normal(3, 64, 10), "int4"), normal(3, 64)
    w, first = exact(stack), jax.tree.map(lambda leaf: leaf[0], stack)
    assert_close(jax.vmap(jaxq.dot, (1, None))(x.T, first), x @ w[0])
    assert_close(jax.vmap(jaxq.dot, (None, 0))(x, stack), x @ w)
    assert_close(jax.vmap(jaxq.dot)(x, stack), np.einsum("lk,lkn->ln", x, w))
    nested = jax.vmap(jax.vmap(jaxq.dot, (None, 0)), (0, None))(x, stack)
    assert_close(nested, np.einsum("mk,lkn->mln", x, w))


def test_stacked_vectors_are_a_matrix():
    q, x = jax.vmap(lambda row: jaxq.quantize(row, "int4"))(normal(5, 64)), normal(64)
    assert_close(q @ x, exact(q) @ x)
    assert_close(normal(5) @ q, normal(5) @ exact(q))


def test_scan_over_stacked_weights():
    stack, x = jaxq.quantize(normal(3, 64, 64), "int4", group_size="tensor"), normal(64)
    product, _ = lax.scan(lambda h, q: (h @ q, None), x, stack)
    assert_close(product, functools.reduce(np.matmul, exact(stack), x))


@pytest.mark.parametrize("activations", [None, "int8"])
def test_derivatives_with_respect_to_x(q, activations):
    x, cotangent, w = normal(3, 96), normal(3, 40), exact(q)
    dot = functools.partial(jaxq.dot, b=q, activations=activations)
    assert_close(jax.grad(lambda x: (dot(x) * cotangent).sum())(x), cotangent @ w.T)
    assert_close(jax.jvp(dot, (x,), (2 * x,))[1], 2 * x @ w)
    assert_close(jax.hessian(lambda row: jnp.square(dot(row)).sum())(x[0]), 2 * w @ w.T)


def test_the_backward_pass_keeps_only_the_packed_weight(q):
    _, backward = jax.vjp(lambda x: x @ q, normal(3, 96))
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(backward)) <= q.nbytes


@pytest.mark.parametrize("axis", [-2, -1])
def test_gradient_with_respect_to_scales(axis):
    q = jaxq.quantize(normal(256, 320), "int4", axis=axis, scale_dtype=jnp.float32)
    x = normal(3, 256)
    gradient = jax.grad(lambda q: (x @ q).sum(), allow_int=True)(q)
    by_weight = np.moveaxis(x.sum(0, np.float64)[:, None] * np.asarray(q.codes), axis, 0)
    expected = by_weight.reshape(-1, 32, by_weight.shape[1]).sum(1)
    assert_close(gradient.grid.scale, expected)


def test_a_second_call_does_not_trace_again(q):
    chex.clear_trace_counter()
    apply = jax.jit(chex.assert_max_traces(lambda x, q: x @ q, n=1))
    other = jaxq.quantize(normal(96, 40, seed=1), "int4")
    apply(normal(96), q)
    assert_close(apply(normal(96), other), normal(96) @ exact(other))


@pytest.mark.parametrize("rows", [1, 8])
def test_with_rank_promotion_disabled(rows):
    with jax.numpy_rank_promotion("raise"):
        x, q = normal(rows, 33), jaxq.quantize(normal(33, 9), "int4")
        assert_close(x @ q, x @ np.asarray(q[:], np.float64))


def test_with_jit_disabled(q):
    with jax.disable_jit():
        assert_close(normal(96) @ q, normal(96) @ exact(q))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda q: normal(40) @ q, ValueError, r"40 and 96 differ.*x @ q\.T"),
        (lambda q: jaxq.dot(2.0, q), ValueError, "scalar"),
        (lambda q: normal(96) * 1j @ q, TypeError, "a has dtype complex"),
        (lambda q: jaxq.dot(normal(96), q, activations="int4"), ValueError, "activations='int4'"),
        (lambda q: jaxq.dot(normal(2), normal(2), activations="int8"), ValueError, "quantized"),
        (
            lambda q: normal(3, 1, 8) @ jaxq.quantize(normal(2, 8, 8), "int4"),
            ValueError,
            "batch axes",
        ),
    ],
)
def test_bad_input(q, call, error, message):
    with pytest.raises(error, match=message):
        call(q)
