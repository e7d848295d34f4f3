import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxq

# Float32 sums of a few hundred terms near 1.
ATOL = 2e-4
SPLITS = {
    "none": (P(), P(), P(None, None)),
    "rows": (P("a"), P(), P("a", None)),
    "columns": (P(), P(None, "a"), P(None, "a")),
    "depth": (P(None, "a"), P("a"), P(None, None)),
}


def mesh_of(axis_type):
    return jax.make_mesh((2,), ("a",), (axis_type,), devices=jax.devices("cpu")[:2])


def operands(rows):
    rng = np.random.default_rng(0)
    with jax.default_device(jax.devices("cpu")[0]):
        q = jaxq.quantize(rng.standard_normal((512, 256), np.float32), "int4")
        w = np.asarray(jaxq.dequantize(q), np.float64)
    return rng.standard_normal((rows, 512), np.float32), q, w


@pytest.mark.parametrize("rows", [2, 64])
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_operands_give_the_unsharded_result(axis_type, split, rows):
    x, q, w = operands(rows)
    x_spec, q_spec, out_spec = SPLITS[split]
    mesh = mesh_of(axis_type)
    placed = jax.device_put((x, q), (NamedSharding(mesh, x_spec), NamedSharding(mesh, q_spec)))
    product = jaxq.dot(*placed)
    np.testing.assert_allclose(product, x @ w, atol=ATOL)
    if axis_type == AxisType.Explicit:
        assert jax.typeof(product).sharding.spec == out_spec
    np.testing.assert_array_equal(jaxq.dequantize(placed[1]), w)
    np.testing.assert_array_equal(placed[1][np.array([3, 400])], w[[3, 400]])


@pytest.mark.parametrize("rows", [2, 64])
@pytest.mark.parametrize("split", ["rows", "columns"])
def test_shard_map_and_its_gradient(split, rows):
    x, q, w = operands(rows)
    *in_specs, out_specs = SPLITS[split]
    mesh = mesh_of(AxisType.Auto)
    q = jax.device_put(q, NamedSharding(mesh, in_specs[1]))
    dot = jax.jit(jax.shard_map(jaxq.dot, mesh=mesh, in_specs=tuple(in_specs), out_specs=out_specs))
    np.testing.assert_allclose(dot(x, q), x @ w, atol=ATOL)
    gradient = jax.jit(jax.grad(lambda x, q: dot(x, q).sum()))(x, q)
    np.testing.assert_allclose(gradient, np.tile(w.sum(1), (rows, 1)), atol=ATOL)


@pytest.mark.parametrize("split", ["rows", "columns"])
def test_rounded_and_quantized_activations_on_a_mesh(split):
    x, q, w = operands(400)
    *in_specs, out_specs = SPLITS[split]

    def products(x, q):
        return jaxq.dot(x, q, activations="int8"), jaxq.quantize(x, "int8", axis=-1) @ q

    mesh = mesh_of(AxisType.Auto)
    placed = jax.device_put((x, q), tuple(NamedSharding(mesh, spec) for spec in in_specs))
    by_hand = jax.shard_map(products, mesh=mesh, in_specs=tuple(in_specs), out_specs=out_specs)
    for result in (*jax.jit(products)(*placed), *jax.jit(by_hand)(*placed)):
        assert np.linalg.norm(result - x @ w) < 0.02 * np.linalg.norm(x @ w)


def test_few_rounded_rows_times_int8_under_shard_map():
    x, _, w = operands(2)
    *in_specs, out_specs = SPLITS["columns"]
    by_hand = jax.shard_map(
        lambda x, q: jaxq.dot(x, q, activations="int8"),
        mesh=mesh_of(AxisType.Auto),
        in_specs=tuple(in_specs),
        out_specs=out_specs,
    )
    result = jax.jit(by_hand)(x, jaxq.quantize(w, "int8", group_size=32))
    assert np.linalg.norm(result - x @ w) < 0.02 * np.linalg.norm(x @ w)


def test_vmap_over_a_batch_that_is_split():
    x, q, w = operands(4)
    mesh = mesh_of(AxisType.Explicit)
    placed = jax.device_put((x, q), (NamedSharding(mesh, P("a")), NamedSharding(mesh, P())))
    with jax.set_mesh(mesh):
        product = jax.jit(jax.vmap(jaxq.dot, (0, None)))(*placed)
    np.testing.assert_allclose(product, x @ w, atol=ATOL)
    assert product.sharding.spec == P("a", None)


def test_a_replicated_weight_takes_an_input_that_is_on_no_mesh():
    x, q, w = operands(2)
    placed = jax.device_put(q, NamedSharding(mesh_of(AxisType.Explicit), P()))
    np.testing.assert_allclose(x @ placed, x @ w, atol=ATOL)
