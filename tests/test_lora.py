import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxq
from jaxq import lora

IDS = jnp.array([3, 49, 0])


def normal(*shape):
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32) / 8)


def apply(p, ids):
    h = jnp.einsum("thk,hkd->td", jnp.einsum("td,dhk->thk", p["embed"][ids], p["in"]), p["out"])
    h, _ = lax.scan(lambda h, w: (jnp.tanh(w @ h.T).T, None), h, p["layers"])
    return (h @ p["float"][:, :64]) @ p["embed"].T


@pytest.fixture(scope="module")
def qparams():
    shapes = {
        "embed": (50, 64),
        "in": (64, 2, 32),
        "out": (2, 32, 64),
        "layers": (2, 64, 64),
        "float": (64, 70),
    }
    params = {name: normal(*shape) for name, shape in shapes.items()}
    return jaxq.quantize_model(apply, params, IDS, rules={"float": None})


def test_adapters_start_as_no_change_and_act_as_their_merged_weights(qparams):
    adapters = lora.init(qparams, {"*": 2}, key=jax.random.key(0))
    wrapped = jaxq.wrap(apply)
    np.testing.assert_allclose(
        wrapped(lora.attach(qparams, adapters), IDS), wrapped(qparams, IDS), atol=1e-6
    )

    adapters = jax.tree.map(lambda x: normal(*x.shape), adapters)
    merged, (a, b) = lora.merge(qparams, adapters, scale=2), adapters["layers"].values()
    np.testing.assert_allclose(
        merged["layers"], jaxq.dequantize(qparams["layers"]) + 2 * a @ b, atol=1e-6
    )
    packed = jax.value_and_grad(lambda a: jnp.sin(wrapped(lora.attach(qparams, a, 2), IDS)).sum())
    plain = jax.value_and_grad(lambda a: jnp.sin(apply(lora.merge(qparams, a, 2), IDS)).sum())
    chex.assert_trees_all_close(jax.jit(packed)(adapters), jax.jit(plain)(adapters), atol=1e-4)


def test_training_with_optax_forms_no_float_matrix():
    optax = pytest.importorskip("optax")
    q, x = {"w": jaxq.quantize(normal(1024, 1024), "int4")}, normal(4, 1024)
    adapters, optimizer = lora.init(q, {"w": 4}, key=jax.random.key(0)), optax.adam(1e-2)
    layer = jaxq.wrap(lambda p, x: jnp.dot(x, p["w"]))

    @jax.jit
    def step(adapters, state, q):
        loss, gradient = jax.value_and_grad(
            lambda a: jnp.square(layer(lora.attach(q, a), x)).mean()
        )(adapters)
        updates, state = optimizer.update(gradient, state)
        return loss, optax.apply_updates(adapters, updates), state

    first, *state = step(adapters, optimizer.init(adapters), q)
    for _ in range(30):
        last, *state = step(*state, q)
    assert last < first / 2
    assert step.lower(*state, q).compile().memory_analysis().temp_size_in_bytes < 1024 * 1024


def test_an_adapter_inside_a_custom_derivative_is_refused():
    product = jax.custom_vjp(jnp.dot)
    product.defvjp(lambda x, w: (x @ w, w), lambda w, g: (g @ w.T, None))
    q = {"w": jaxq.quantize(normal(32, 8), "int4")}
    adapters = lora.init(q, {"w": 1}, key=jax.random.key(0))
    layer = jaxq.wrap(lambda p: product(normal(32), p["w"]).sum())
    with pytest.raises(TypeError, match="w passes through custom_vjp_call"):
        jax.grad(lambda a: layer(lora.attach(q, a)))(adapters)


def test_a_rule_that_matches_nothing(qparams):
    with pytest.raises(ValueError, match="matches no weight"):
        lora.init(qparams, {"*query*": 4}, key=jax.random.key(0))


@pytest.mark.parametrize("axis", [-2, -1])
def test_an_adapter_for_floats_means_the_same_on_a_quantized_matrix(axis):
    q = jaxq.quantize(normal(32, 32), "int8", axis=axis)
    floats = {"w": jaxq.dequantize(q)}
    adapters = lora.init(floats, {"w": 2}, key=jax.random.key(0))
    adapters["w"]["b"] += normal(2, 32)
    expected = floats["w"] + adapters["w"]["a"] @ adapters["w"]["b"]
    np.testing.assert_allclose(lora.merge({"w": q}, adapters)["w"], expected, atol=1e-6)
