"""Rows of a weight may become activations, and never a float matrix."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxq

TABLE = jax.ShapeDtypeStruct((256, 256), jnp.float32)
PACKED = jax.eval_shape(lambda w: jaxq.quantize(w, "int4", axis=-1), TABLE)
IDS = jax.ShapeDtypeStruct((256,), jnp.int32)


def in_calls(m, x):
    def step(h, _):
        return lax.cond(h[0, 0] > 0, jax.checkpoint(jnp.inner), lambda h, m: h, h, m), None

    return lax.scan(step, x, length=2)[0]


product = jax.custom_vjp(lambda x, w: x @ w.T)
product.defvjp(lambda x, w: (x @ w.T, w), lambda w, g: (g @ w, None))

AS_A_MATRIX = {
    "scaled": lambda w, x, ids: x @ (w[:250] / 8).T,
    "normalized": lambda w, x, ids: x @ (w[:9] / jnp.linalg.norm(w[:9], axis=1)[:, None]).T,
    "masked": lambda w, x, ids: x @ jnp.where(x[:250] > 0, w[:250], 0).T,
    "permuted": lambda w, x, ids: x[:, ids] @ w[ids],
    "taken": lambda w, x, ids: x @ jnp.take(w, ids, axis=0).T,
    "updated": lambda w, x, ids: x @ (w + x).T,
    "cut and updated": lambda w, x, ids: x @ (w[:250] + x[:250]).T,
    "in a custom derivative": lambda w, x, ids: product(x, w[:250] / 8),
    "looked up in": lambda w, x, ids: (w[:250] * 8)[ids],
    "in calls": lambda w, x, ids: in_calls(jnp.pad(w[:250], [(0, 6), (0, 0)]), x),
}
AS_ACTIVATIONS = {
    "positions": lambda w, x, ids: (x[:250] + w[:250] / 8) @ x,
    "positions on the right": lambda w, x, ids: x @ jax.nn.standardize(x[:250] + w[:250]).T,
    "all positions": lambda w, x, ids: jax.nn.standardize(x[None] + w[: len(x)]) @ w.T,
    "embedded": lambda w, x, ids: (w[ids] * 8) @ w.T,
    "a few embedded": lambda w, x, ids: w[ids[:99]] @ x,
    "prefix": lambda w, x, ids: jnp.tanh(jnp.concatenate([w[:4], x])) @ x,
}


def plan(function):
    def apply(p, x, ids):
        return x @ p["w"].T, function(p["w"], x, ids)

    return jaxq.plan_model(apply, {"w": TABLE}, TABLE, IDS)


@pytest.mark.parametrize("use", AS_A_MATRIX)
def test_rows_that_are_used_as_a_matrix_raise_or_stay_in_float(use):
    with pytest.raises(TypeError, match=r"rebuilt in floats .* takes the result as a matrix"):
        jax.eval_shape(jaxq.wrap(AS_A_MATRIX[use]), PACKED, TABLE, IDS)
    with pytest.warns(UserWarning, match="stay in float"):
        assert "as a matrix" in plan(AS_A_MATRIX[use]).reasons["w"]


@pytest.mark.parametrize("use", AS_ACTIVATIONS)
def test_rows_may_be_activations(use):
    function = AS_ACTIVATIONS[use]
    result = jax.eval_shape(jaxq.wrap(function), PACKED, TABLE, IDS)
    assert result.shape == jax.eval_shape(function, TABLE, TABLE, IDS).shape


def test_of_two_weights_in_a_product_the_larger_is_quantized():
    params = {"latents": jax.ShapeDtypeStruct((8, 256), jnp.float32), "w": TABLE}
    assert list(jaxq.plan_model(lambda p: p["latents"] @ p["w"], params).options) == ["w"]
