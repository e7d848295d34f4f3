"""Rows of a weight may become activations, and never a float matrix."""

import types

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec

import jaxq

TABLE = jax.ShapeDtypeStruct((256, 256), jnp.float32)
PACKED = jax.eval_shape(lambda w: jaxq.quantize(w, "int4", axis=-1), TABLE)
# The model has `w` and a float matrix `v`. `x`, `given` and `ids` are other arguments.
OTHERS = TABLE, TABLE, jax.ShapeDtypeStruct((256,), jnp.int32)
norm = jax.nn.standardize


def in_calls(m, x):
    def step(h, _):
        return lax.cond(h[0, 0] > 0, jax.checkpoint(jnp.inner), lambda h, m: h, h, m), None

    return lax.scan(step, x, length=2)[0]


def on_each_device(function):
    mesh, whole = jax.sharding.Mesh(jax.devices()[:1], "x"), PartitionSpec()
    return jax.shard_map(function, mesh=mesh, in_specs=whole, out_specs=whole)


def attention(h, v):
    return jax.nn.softmax((h @ v) @ h.T) @ h


product = jax.custom_vjp(lambda x, w: x @ w.T)
product.defvjp(lambda x, w: (x @ w.T, w), lambda w, g: (g @ w, None))

AS_A_MATRIX = {
    "scaled": lambda a: a.x @ (a.w[:250] / 8).T,
    "normalized": lambda a: a.x @ (a.w[:9] / jnp.linalg.norm(a.w[:9], axis=1)[:, None]).T,
    "in halves": lambda a: a.x @ jnp.concatenate([a.w[:128] / 8, a.w[128:] / 4]),
    "in parts": lambda a: [part @ a.x for part in jnp.split(a.w[:240] / 8, 3)],
    "masked": lambda a: a.x @ jnp.where(a.x[:250] > 0, a.w[:250], 0).T,
    "permuted": lambda a: a.x[:, a.ids] @ a.w[a.ids],
    "taken": lambda a: a.x @ jnp.take(a.w, a.ids, axis=0).T,
    "updated": lambda a: a.x @ (a.w + a.x).T,
    "cut and updated": lambda a: a.x @ (a.w[:250] + a.x[:250]).T,
    "updated on the left": lambda a: (a.w[:250] + a.given[:250]) @ a.x,
    "updated by a parameter": lambda a: (a.w + a.v) @ a.x,
    "updated by a product": lambda a: (a.w + a.x[0, 0] * a.v @ a.v) @ (a.x @ a.w),
    "updated between parameters": lambda a: a.x @ (a.v @ (a.w + a.v)),
    "updated twice": lambda a: a.x @ (a.w + a.given + a.v),
    "updated and normalized": lambda a: a.x @ norm(a.w + a.given @ a.given.T),
    "updated for each example": lambda a: a.x[:4, None] @ (a.w + a.given[:4, None] * a.given),
    "updated and looked up in": lambda a: (a.w + a.given)[a.ids[:9]],
    "updated in a scan": lambda a: lax.scan(
        lambda h, delta: ((a.w + delta) @ h, None), a.v, jnp.stack([a.given] * 2)
    ),
    "in a custom derivative": lambda a: product(a.x, a.w[:250] / 8),
    "looked up in": lambda a: (a.w[:250] * 8)[a.ids],
    "in calls": lambda a: in_calls(jnp.pad(a.w[:250], [(0, 6), (0, 0)]), a.x),
    "in a shard_map": lambda a: on_each_device(jnp.inner)(a.x, a.w[:250] / 8),
    "from a checkpoint": lambda a: jax.checkpoint(lambda w: w[:250] / 8)(a.w) @ a.x,
    "from a cond": lambda a: lax.cond(a.ids[0] > 0, lambda: a.w[:9], lambda: a.w[9:18]) @ a.x,
    "from a scan": lambda a: lax.fori_loop(0, 2, lambda i, m: m / 2, a.w[:250]) @ a.x,
    "from a while": lambda a: lax.fori_loop(0, a.ids[0], lambda i, m: m / 2, a.w[:250]) @ a.x,
}
AS_ACTIVATIONS = {
    "positions": lambda a: (a.x[:250] + a.w[:250] / 8) @ a.v,
    "positions on the right": lambda a: jax.vmap(lambda h: a.v @ h)(a.x[:250] + a.w[:250]),
    "positions and their input": lambda a: a.x @ norm(a.x[:250] + a.w[:250]).T,
    "positions in attention": lambda a: attention(norm(a.x[:250] + a.w[:250]), a.v),
    "positions in a batch": lambda a: (jnp.stack([a.x, a.x]) + a.w)[:, jnp.arange(2)] @ a.v,
    "positions in a scan": lambda a: lax.scan(
        lambda h, v: (h @ v, None), a.x + a.w, jnp.stack([a.v] * 2)
    )[0],
    "positions and another model": lambda a: (a.v[a.ids] + a.w) @ a.given,
    "positions after a product": lambda a: norm(jnp.dot(a.x, a.v) + a.w) @ a.given,
    "positions and another table": lambda a: norm(a.x[a.ids] + a.w) @ a.given,
    "positions in a batch for an adapter": lambda a: norm(jnp.stack([a.x, a.x]) + a.w) @ a.given,
    "positions in a masked batch": lambda a: (jnp.stack([a.x, a.x]) + a.w)[:, a.ids[:9]],
    "positions in each layer": lambda a: lax.scan(
        lambda h, _: (norm(h + a.w) @ a.given, None), a.x @ a.v, length=2
    )[0],
    "positions and a constant": lambda a: jnp.tri(256) @ norm(a.x + a.w),
    "queries": lambda a: attention(norm(a.v + a.w[jnp.arange(256)]), a.v),
    "queries from zeros": lambda a: (jnp.zeros((256, 256)) + a.w[jnp.arange(256)]) @ a.v,
    "queries in a batch": lambda a: (jnp.stack([a.v, a.v]) + a.w) @ jnp.stack([a.x, a.x]),
    "all positions": lambda a: norm(a.x[None] + a.w[: len(a.x)]) @ a.w.T,
    "embedded": lambda a: (a.w[a.ids] * 8) @ a.w.T,
    "embedded for a float matrix": lambda a: a.w[a.ids] @ a.v,
    "embedded with positions": lambda a: norm(a.w[a.ids] + a.v) @ a.given,
    "a few embedded": lambda a: a.w[a.ids[:99]] @ a.x,
    "prefix": lambda a: jnp.tanh(jnp.concatenate([a.w[:4], a.x])) @ a.x,
}


def applying(function):
    def apply(p, x, given, ids):
        return x @ p["w"].T, function(types.SimpleNamespace(**p, x=x, given=given, ids=ids))

    return apply


def plan(apply):
    untied = {"w": TABLE, "v": TABLE.update()}
    return jaxq.plan_model(apply, untied, *OTHERS, rules={"v": None})


@pytest.mark.parametrize("use", AS_A_MATRIX)
def test_rows_that_are_used_as_a_matrix_raise_or_stay_in_float(use):
    apply = applying(AS_A_MATRIX[use])
    with pytest.raises(TypeError, match=r"^w would be .* test_rows.py:\d+.* result as a matrix"):
        jax.eval_shape(jaxq.wrap(apply), {"w": PACKED, "v": TABLE}, *OTHERS)
    with pytest.warns(UserWarning, match="stay in float"):
        assert "as a matrix" in plan(apply).reasons["w"]


@pytest.mark.parametrize("use", AS_ACTIVATIONS)
def test_rows_may_be_activations(use):
    apply = applying(AS_ACTIVATIONS[use])
    result = jax.eval_shape(jaxq.wrap(apply), {"w": PACKED, "v": TABLE}, *OTHERS)
    assert result == jax.eval_shape(apply, {"w": TABLE, "v": TABLE}, *OTHERS)
    assert "w" in plan(apply).options


def test_following_rows_leaks_no_tracer():
    apply = jaxq.wrap(applying(AS_ACTIVATIONS["positions in a scan"]))
    with jax.checking_leaks():
        assert jax.eval_shape(apply, {"w": PACKED, "v": TABLE}, *OTHERS)[1].shape == TABLE.shape


def test_of_two_weights_in_a_product_the_larger_is_quantized():
    params = {"latents": jax.ShapeDtypeStruct((8, 256), jnp.float32), "w": TABLE}
    assert list(jaxq.plan_model(lambda p: p["latents"] @ p["w"], params).options) == ["w"]
