"""Models as each framework's users write them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from jaxq.tracing.mixed import jit_arrays

IDS = jnp.arange(18).reshape(2, 9)
importorskip = functools.partial(pytest.importorskip, exc_type=ImportError)


def is_tensor(x):
    return isinstance(x, jaxq.QuantizedTensor)


def check(apply, params, x, count):
    qparams = jaxq.quantize_model(apply, params, x, format="int4")
    assert sum(map(is_tensor, jax.tree.leaves(qparams, is_tensor))) == count
    floats = jax.tree.map(
        lambda x: jaxq.dequantize(x) if is_tensor(x) else x, qparams, is_leaf=is_tensor
    )
    result, expected = jaxq.wrap(apply)(qparams, x), jit_arrays(apply)(floats, x)
    np.testing.assert_allclose(*(jax.tree.leaves(y)[0] for y in (result, expected)), atol=1e-4)
    return qparams, result


def test_linen():
    nn = importorskip("flax.linen")

    class Block(nn.Module):
        @nn.compact
        def __call__(self, h, _):
            return h + nn.MultiHeadAttention(4)(nn.LayerNorm()(h)), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, ids):
            embed = nn.Embed(50, 64)
            blocks = nn.scan(
                nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
            )
            h, _ = blocks()(nn.Conv(64, (3,))(embed(ids)), None)
            return embed.attend(nn.Dense(64)(h))

    rng, shapes = np.random.default_rng(0), jax.eval_shape(Model().init, jax.random.key(0), IDS)
    variables = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32) / 8, shapes)
    check(Model().apply, variables, IDS, count=7)


def test_nnx_with_state():
    nnx = importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    layers = (
        nnx.Embed(50, 64, rngs=rngs),
        nnx.Linear(64, 32, rngs=rngs),
        nnx.BatchNorm(32, rngs=rngs),
    )
    graph, state = nnx.split(nnx.Sequential(*layers))

    def apply(state, x):
        model = nnx.merge(graph, state, copy=True)
        return model(x), nnx.state(model)

    qstate, (_, updated) = check(apply, state, IDS, count=2)
    assert "layers/1/kernel" in [row.path for row in jaxq.report(state, qstate).rows]
    assert jax.tree.structure(updated) == jax.tree.structure(qstate)
    assert jnp.abs(updated["layers"][2]["mean"][...]).max() > 0
    assert jaxq.wrap(apply)(updated, IDS)[0].shape == (2, 9, 32)


def test_an_nnx_module_is_updated_in_place():
    nnx = importorskip("flax.nnx")
    rngs, x = nnx.Rngs(0), jnp.arange(17 * 64.0).reshape(17, 64) / 999
    model = nnx.List([nnx.Linear(64, 64, rngs=rngs), nnx.BatchNorm(64, rngs=rngs)])
    model.append(nnx.Dropout(0.5, rngs=rngs))

    def apply(model, x):
        return model[2](model[1](nnx.remat(nnx.jit(nnx.Linear.__call__))(model[0], x)))

    qmodel, wrapped = jaxq.quantize_model(apply, model, x), jaxq.wrap(apply)
    kernel = qmodel[0].kernel.get_raw_value()
    model = nnx.clone(qmodel)
    model[0].kernel.set_raw_value(jaxq.dequantize(kernel))
    for _ in range(2):
        np.testing.assert_allclose(wrapped(qmodel, x), nnx.jit(apply)(model, x), atol=1e-3)
    np.testing.assert_allclose(qmodel[1].mean[...], model[1].mean[...], atol=1e-5)
    assert qmodel[0].kernel.get_raw_value() is kernel


def test_nnx_layers_that_share_a_random_stream_draw_in_turn():
    nnx = importorskip("flax.nnx")
    model = nnx.List([nnx.Dropout(0.5, rngs=nnx.Rngs(0)), nnx.Dropout(0.5)])
    model[1].rngs = nnx.data(model[0].rngs)

    def apply(model):
        return [layer(jnp.ones(32)) for layer in model]

    expected = nnx.jit(apply)(nnx.clone(model))
    copy = jaxq.quantize_model(apply, nnx.clone(model))
    np.testing.assert_array_equal(jaxq.wrap(apply)(copy), expected)
    np.testing.assert_array_equal(jaxq.wrap(apply)(model), expected)
    assert model[1].rngs.count[...] == 2


def test_equinox_under_vmap_reaches_the_batched_kernel():
    eqx = importorskip("equinox")
    keys = jax.random.split(jax.random.key(0), 3)
    model = {
        "embed": eqx.nn.Embedding(50, 64, key=keys[0]),
        "conv": eqx.nn.Conv1d(64, 64, 3, key=keys[1]),
        "mlp": eqx.nn.MLP(64, 8, 96, 1, key=keys[2]),
    }

    def one(model, ids):
        return model["mlp"](model["conv"](jax.vmap(model["embed"])(ids).T).mean(1))

    def apply(model, ids):
        return jax.vmap(functools.partial(one, model))(ids)

    qmodel, result = check(apply, model, IDS, count=4)
    mapped = jax.vmap(functools.partial(jaxq.wrap(one), qmodel))
    np.testing.assert_allclose(mapped(IDS), result, atol=1e-5)
    assert "f32[2,96] = dequant_dot" in str(jax.make_jaxpr(mapped)(IDS)).replace(":", " ")
