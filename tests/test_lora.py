import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxq
from jaxq import lora

IDS = jnp.arange(17) * 3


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
    return jaxq.quantize_model(apply, params, IDS, format="int4", rules={"float": None})


def test_adapters_start_as_no_change_and_act_as_their_merged_weights(qparams):
    adapters = lora.init(qparams, {"*": 2}, key=jax.random.key(0))
    wrapped = jaxq.wrap(apply)
    assert all(pair["a"].any() != pair["b"].any() for pair in adapters.values())

    adapters = jax.tree.map(lambda x: normal(*x.shape), adapters)
    merged, (a, b) = jax.jit(lora.merge)(qparams, adapters, 2), adapters["layers"].values()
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
    # A GPU's library would add 32 MB of workspace.
    on_cpu = step.lower(*jax.device_put((*state, q), jax.devices("cpu")[0])).compile()
    assert on_cpu.memory_analysis().temp_size_in_bytes < 1024 * 1024


@pytest.mark.parametrize("custom", [jax.custom_jvp, jax.custom_vjp])
def test_an_adapter_trains_by_a_custom_derivative(custom):
    product = custom(lambda x, w: x @ w)
    if custom is jax.custom_jvp:
        product.defjvp(lambda p, t: (product(*p), t[0] @ p[1] + 3 * p[0] @ t[1]))
    else:
        product.defvjp(lambda x, w: (x @ w, x), lambda x, g: (None, 3 * x.T @ g))
    q = {"w": jaxq.quantize(normal(8, 32), "int4", axis=-1)}
    adapters = {"w": {"a": normal(8, 2), "b": normal(2, 32)}}

    def loss(p):
        return jnp.sin(product(normal(17, 32), p["w"].T)).sum()

    packed = jax.jit(jax.grad(lambda a: jaxq.wrap(loss)(lora.attach(q, a))))
    plain = jax.jit(jax.grad(lambda a: loss(lora.merge(q, a))))
    chex.assert_trees_all_close(packed(adapters), plain(adapters), atol=1e-5)


def test_a_kernel_with_its_outputs_first_is_one_matrix():
    q, x = {"k": jaxq.quantize(normal(16, 32, 3), "int4", axis=1)}, normal(1, 32, 4)
    adapters = jax.eval_shape(lambda: lora.init(q, {"k": 2}, key=jax.random.key(0)))
    assert jax.tree.map(jnp.shape, adapters) == {"k": {"a": (16, 2), "b": (2, 32, 3)}}
    a, b = normal(16, 2), normal(2, 32, 3)

    def convolve(p):
        return lax.conv(x, p["k"], (1,), "SAME")

    expected = convolve({"k": jaxq.dequantize(q["k"]) + np.tensordot(a, b, 1)})
    result = jaxq.wrap(convolve)(lora.attach(q, {"k": {"a": a, "b": b}}))
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_a_shared_weight_has_one_adapter_and_stays_shared(qparams):
    tied = {"embed": qparams["embed"], "head": qparams["embed"]}
    adapters = lora.init(tied, {"head": 2}, key=jax.random.key(0))
    assert list(adapters) == ["embed|head"]
    adapters = jax.tree.map(lambda x: normal(*x.shape), adapters)
    merged = lora.merge(tied, adapters)
    assert merged["embed"] is merged["head"]
    for weight in jax.jit(lora.merge)(tied, adapters).values():  # Here they are two arguments.
        np.testing.assert_allclose(weight, merged["head"], atol=1e-6)


def test_the_report_and_errors_of_attached_adapters(qparams):
    q, a, b = {"w": qparams["embed"]}, normal(50, 2), normal(2, 64)
    attached, floats = lora.attach(q, {"w": {"a": a, "b": b}}), jaxq.dequantize(q["w"])
    (row,) = jaxq.report({"w": floats}, attached).rows
    assert row.nbytes == q["w"].nbytes + a.nbytes + b.nbytes
    assert row.error == pytest.approx(np.linalg.norm(a @ b) / np.linalg.norm(floats), rel=1e-4)
    assert "rank 2" in row.note
    with pytest.raises(TypeError, match=r"jaxq\.wrap"):
        normal(50) @ attached["w"]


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


def test_adapters_are_exact_on_a_gpu(qparams):
    adapters = lora.init(qparams, {"*": 2}, key=jax.random.key(0))

    def run(adapters):
        merged = lora.merge(qparams, adapters)
        return jaxq.wrap(apply)(lora.attach(qparams, adapters), IDS), merged

    text = jax.export.export(jax.jit(run), platforms=["cuda"])(adapters).mlir_module()
    dots = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert dots
    assert all("HIGHEST" in line for line in dots)
