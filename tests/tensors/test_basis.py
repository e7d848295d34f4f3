import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxq
from jaxq.tensors.basis import Basis

RNG = np.random.default_rng(0)
LENGTH = 64


def changed(stack=(), axis=-2):
    """A tensor under every change at once, and the weight that it stands for."""
    order = RNG.random((*stack, LENGTH, 1)).argsort(-2)
    scale = RNG.uniform(0.5, 2, order.shape).astype(np.float32)
    rows = RNG.normal(size=(*stack, 2, 8)).astype(np.float32)
    q = jaxq.quantize(RNG.normal(size=(*stack, LENGTH, 8)).astype(np.float32), "int4")
    hadamard = np.kron(np.eye(LENGTH // 4), np.kron([[1, 1], [1, -1]], [[1, 1], [1, -1]]) / 2)
    picks = np.arange(LENGTH)[:, None] == order.mT
    weight = (picks * scale.mT) @ hadamard @ np.asarray(jaxq.dequantize(q), np.float64)
    weight += picks[..., :2] @ rows
    basis = jax.tree.map(jnp.asarray, Basis(LENGTH, order, scale, 4, order[..., :2, :], rows))
    q = dataclasses.replace(q, basis=basis)
    return (q, weight) if axis == -2 else (q.mT, weight.mT)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.parametrize("stack", [(), (2,)])
@pytest.mark.parametrize("axis", [-2, -1])
def test_products_and_values_are_those_of_the_weight(stack, axis):
    q, weight = changed(stack, axis)
    x = RNG.normal(size=(3, q.shape[-2])).astype(np.float32)
    assert_close(jaxq.dequantize(q), weight)
    assert_close(x @ q, x @ weight)
    if stack or axis == -1:
        assert_close(q[np.array([1, 0, 1])], weight[[1, 0, 1]])


def test_wrap_scan_and_grad_see_the_weight():
    q, weight = changed((2,))
    x = RNG.normal(size=LENGTH).astype(np.float32)
    total = jaxq.wrap(lambda w, x: jax.lax.scan(lambda s, w: (s + (x @ w).sum(), None), 0.0, w)[0])
    assert_close(jax.grad(total, 1)(q, x), weight.sum((0, 2)))


def test_two_quantized_operands():
    q, weight = changed()
    x = jaxq.quantize(RNG.normal(size=(2, LENGTH)).astype(np.float32), "int8", axis=-1)
    assert_close(x @ q, np.asarray(jaxq.dequantize(x)) @ weight)


def test_what_would_cut_the_axis_is_refused():
    q, _ = changed()
    with pytest.raises(TypeError, match="reordered"):
        jaxq.wrap(lambda w, x: x @ w[:, :4][:32])(q, jnp.ones(32))
    with pytest.raises(TypeError, match="reordered"):
        q[0]


@pytest.mark.parametrize(("axis_type", "axis"), [(AxisType.Auto, -1), (AxisType.Explicit, -2)])
def test_the_grouped_axis_can_be_sharded(axis_type, axis):
    (q, weight), mesh = (
        changed(axis=axis),
        jax.make_mesh((2,), ("a",), (axis_type,), devices=jax.devices("cpu")),
    )
    placed = jaxq.shard(q, NamedSharding(mesh, PartitionSpec(*[None] * (axis + 2), "a")))
    assert placed.words.addressable_shards[0].data.nbytes == q.words.nbytes / 2
    x = RNG.normal(size=(3, q.shape[0])).astype(np.float32)
    assert_close(x @ placed, x @ weight)
    assert_close(jaxq.dequantize(placed), weight)


def test_from_codes_takes_an_order():
    codes, order = RNG.integers(-8, 8, (3, 64)), RNG.permutation(64)
    scale = RNG.uniform(1, 2, (3, 2)).astype(np.float32)
    q = jaxq.from_codes(codes, "int4", scale, axis=-1, group_size=32, order=order)
    assert_close(jaxq.dequantize(q)[:, order], codes * scale.repeat(32, -1))
    np.testing.assert_array_equal(q.order, order)
    with pytest.raises(ValueError, match="order"):
        jaxq.from_codes(codes, "int4", scale, axis=-1, group_size=32, order=order // 2)


def test_it_is_saved_whole_and_checked(tmp_path):
    q, weight = changed(axis=-1)
    jaxq.save(tmp_path / "q.safetensors", q)
    assert_close(jaxq.dequantize(jaxq.load(tmp_path / "q.safetensors")), weight)
    beyond = dataclasses.replace(q.basis, order=q.basis.order + 1)
    jaxq.save(tmp_path / "q.safetensors", dataclasses.replace(q, basis=beyond))
    with pytest.raises(ValueError, match="order"):
        jaxq.load(tmp_path / "q.safetensors")


def test_a_static_range_does_not_undo_the_evening_out_of_inputs():
    sizes = np.where(np.arange(LENGTH) == 3, 1e4, 1).astype(np.float32)
    x = RNG.normal(size=(2, LENGTH)).astype(np.float32)
    plain = jaxq.quantize(RNG.normal(size=(LENGTH, 8)).astype(np.float32), "int4")
    q = dataclasses.replace(plain, basis=Basis(LENGTH, scale=jnp.asarray(1 / sizes)[:, None]))
    product = jaxq.wrap(lambda p, x: x @ p["w"], activations={"w": (-3e4, 3e4)})
    np.testing.assert_allclose(product({"w": q}, x * sizes), x @ plain, atol=0.3)
