"""Sharded weights give the unsharded result, and are never gathered."""

import functools
import re
import socket
import subprocess
import sys
import textwrap

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxq
from jaxq import lora

SPECS = {"up": P(None, "model"), "down": P("model", None)}


def mesh_of(axis_type, shape=(2, 4)):
    return jax.make_mesh(shape, ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu"))


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / 16


@functools.cache
def model(format="int4", turned=False):
    shapes = {"up": (256, 1024), "down": (1024, 256)}
    with jax.default_device(jax.devices("cpu")[0]):
        if turned:
            return {k: jaxq.quantize(normal(*s).T, format, axis=-1) for k, s in shapes.items()}
        return {k: jaxq.quantize(normal(*s), format) for k, s in shapes.items()}


def expected(params, x):
    up, down = (np.asarray(jaxq.dequantize(params[k]), np.float64) for k in ("up", "down"))
    return np.tanh(x @ up) @ down


def without_gathering(function, *args):
    """The result of `function`, whose compiled program must gather nothing."""
    compiled = jax.jit(function).lower(*args).compile()
    text = compiled.as_text()
    assert not re.search("all-gather|all-to-all|collective-permute", text)
    assert not re.search(r"= \(?u(8|16)\[.* all-reduce", text)
    return compiled(*args)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("format", "turned", "rows"),
    [("int4", False, 2), ("int8", True, 64), ("nvfp4", False, 64), ("uint3", True, 2)],
)
def test_column_and_row_parallel_products(axis_type, format, turned, rows):
    params, mesh, x = model(format, turned), mesh_of(axis_type), normal(rows, 256)
    specs = {k: P(*spec[::-1]) if turned else spec for k, spec in SPECS.items()}
    placed = jaxq.shard(params, {k: NamedSharding(mesh, spec) for k, spec in specs.items()})
    assert placed["down"].words.addressable_shards[0].data.nbytes == params["down"].words.nbytes / 4
    rows_split = jax.device_put(x, NamedSharding(mesh, P("data")))

    def apply(p, x):
        up, down = (p[k].T if turned else p[k] for k in ("up", "down"))
        return jnp.tanh(x @ up) @ down

    def with_gradient(p, x):
        return apply(p, x), jax.grad(lambda x: apply(p, x).sum())(x)

    up, down = (np.asarray(jaxq.dequantize(params[k]), np.float64) for k in ("up", "down"))
    up, down = (up.T, down.T) if turned else (up, down)
    with jax.set_mesh(mesh):
        result, gradient = without_gathering(with_gradient, placed, rows_split)
    hidden = np.tanh(x @ up)
    np.testing.assert_allclose(result, hidden @ down, atol=1e-5)
    np.testing.assert_allclose(gradient, (1 - hidden**2) * down.sum(1) @ up.T, atol=1e-4)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_wrapped_model_on_a_mesh(axis_type):
    params, mesh, x = model(), mesh_of(axis_type), normal(4, 256)
    placed = jaxq.shard(params, {k: NamedSharding(mesh, spec) for k, spec in SPECS.items()})
    out = {"out_sharding": P()} if axis_type == AxisType.Explicit else {}

    @jaxq.wrap
    def apply(p, x):
        heads = jnp.tanh(jnp.einsum("bd,dhk->bhk", x, p["up"].reshape(256, 8, 128)))
        return jnp.dot(heads.reshape(4, 1024), p["down"], **out)

    with jax.set_mesh(mesh):
        result = without_gathering(apply, placed, x)
    np.testing.assert_allclose(result, expected(params, x), atol=1e-5)


def test_a_stack_split_between_devices():
    q, x = jaxq.quantize(normal(4, 64, 32), "int4"), normal(4, 3, 64)
    placed = jaxq.shard((x, q), NamedSharding(mesh_of(AxisType.Auto), P("model")))
    result = without_gathering(jaxq.dot, *placed)
    np.testing.assert_allclose(result, x @ np.asarray(jaxq.dequantize(q)), atol=1e-5)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_stack_whose_matrices_are_split(axis_type):
    stack, mesh, x = jaxq.quantize(normal(2, 128, 128), "int4"), mesh_of(axis_type), normal(3, 128)
    out = {"out_sharding": P()} if axis_type == AxisType.Explicit else {}

    def apply(up, down, x):
        return jnp.einsum("bef,efd->bd", jnp.einsum("bd,edf->bef", x, up), down, **out)

    with jax.set_mesh(mesh):
        placed = jaxq.shard((stack, stack), (P(None, None, "model"), P(None, "model")))
        result = without_gathering(jaxq.wrap(apply), *placed, x)
    w = np.asarray(jaxq.dequantize(stack))
    np.testing.assert_allclose(result, (x @ w @ w).sum(0), atol=1e-5)


@pytest.mark.parametrize("how", ["reshard", "all_gather"])
def test_an_adapted_weight_is_sharded_and_fetched_packed(how):
    q, x = {"w": jaxq.quantize(normal(2, 128, 128), "int4")}, normal(17, 128)
    adapters = {"w": {"a": normal(2, 128, 2), "b": normal(2, 2, 128)}}
    spec = P("data", "model")

    def layers(w):
        return lax.map(lambda layer: x @ layer, w)

    def gathered(w):
        return layers(lax.all_gather(lax.all_gather(w, "model", axis=1, tiled=True), "data")[:, 0])

    def apply(p):
        if how == "reshard":
            return layers(jax.reshard(p["w"], P()))
        return jax.shard_map(gathered, in_specs=spec, out_specs=P(), check_vma=False)(p["w"])

    attached = lora.attach(q, adapters)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        placed = jaxq.shard(attached, spec)
        result = jaxq.wrap(apply)(placed)
    assert placed["w"].a.addressable_shards[0].data.shape == (2, 1, 32, 1)
    w = np.asarray(jaxq.dequantize(q["w"])) + adapters["w"]["a"] @ adapters["w"]["b"]
    np.testing.assert_allclose(result, x @ w, atol=1e-5)


@pytest.mark.parametrize("spec", [P("model"), P(None, "model")])
def test_a_constraint_on_a_weight_moves_its_packed_arrays(spec):
    q, sharding = model("int4", True)["up"], NamedSharding(mesh_of(AxisType.Auto), spec)
    moved = jaxq.wrap(lambda w: lax.with_sharding_constraint(w, sharding))(q)
    assert moved.words.sharding.is_equivalent_to(jaxq.shard(q, sharding).words.sharding, 2)
    chex.assert_trees_all_equal(jaxq.dequantize(moved), jaxq.dequantize(q))


def test_in_shardings_alone_gather_nothing():
    q, mesh = model()["up"], mesh_of(AxisType.Auto, (1, 8))
    dot = jax.jit(
        jaxq.dot, in_shardings=(NamedSharding(mesh, P()), NamedSharding(mesh, SPECS["up"]))
    )
    assert "all-gather" not in dot.lower(normal(64, 256), q).compile().as_text()


@pytest.mark.parametrize(("format", "wraps"), [("int4", False), ("int4", True), ("int8", True)])
def test_shard_map_splits_either_axis(format, wraps):
    params, x = model(format), normal(4, 256)

    def local(p, x):
        return lax.psum(jnp.tanh(x @ p["up"]) @ p["down"], "model")

    specs = {"in_specs": (SPECS, P("data")), "out_specs": P("data")}
    apply = jax.shard_map(local, mesh=mesh_of(AxisType.Auto), **specs)
    result = (jaxq.wrap if wraps else jax.jit)(apply)(params, x)
    np.testing.assert_allclose(result, expected(params, x), atol=1e-5)


def test_a_shard_that_would_split_a_group():
    params = {"mlp": {"w": jaxq.quantize(normal(320, 8), "int4", group_size=64)}}
    mesh = mesh_of(AxisType.Auto)
    with pytest.raises(ValueError, match=r"mlp/w .* 4 devices.* group_size that divides 80"):
        jaxq.shard(params, NamedSharding(mesh, P("model")))
    # Halves of a group of 64 are whole blocks, and keep their scale.
    placed = jaxq.shard(params, NamedSharding(mesh, P("data")))
    chex.assert_trees_all_equal(*(jaxq.dequantize(tree["mlp"]["w"]) for tree in (placed, params)))


def test_orbax_restores_a_sharded_tree(tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint")
    mesh = mesh_of(AxisType.Auto)
    tree = jaxq.shard(
        {**model("nvfp4"), "bias": jnp.ones(8)},
        {k: NamedSharding(mesh, spec) for k, spec in {**SPECS, "bias": P()}.items()},
    )
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", tree)
        checkpointer.wait_until_finished()
        like = jax.tree.map(orbax.utils.to_shape_dtype_struct, tree)
        restored = checkpointer.restore(tmp_path / "model", like)
    chex.assert_trees_all_equal(restored, tree)
    assert restored["down"].words.sharding == tree["down"].words.sharding


def test_two_processes():
    script = """
        import sys
        import jax, numpy as np
        from jax.sharding import NamedSharding, PartitionSpec as P
        jax.config.update("jax_platforms", "cpu")
        address, rank = sys.argv[1], int(sys.argv[2])
        jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
        import jaxq

        w, x = np.random.default_rng(0).standard_normal((2, 128, 128), np.float32)
        q = jaxq.quantize(w, "int4")
        exact = np.asarray(jaxq.dequantize(q))
        mesh = jax.make_mesh((jax.device_count(),), ("model",))
        up, down = (jaxq.shard(q, NamedSharding(mesh, s)) for s in (P(None, "model"), P("model")))
        assert not down.words.is_fully_addressable
        result = jax.jit(lambda x, up, down: x @ up @ down)(x, up, down)
        np.testing.assert_allclose(result.addressable_data(0), x @ exact @ exact, atol=1e-3)
    """
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-c", textwrap.dedent(script), address]
    processes = [subprocess.Popen([*command, rank], stderr=subprocess.PIPE) for rank in "01"]
    try:
        errors = [process.communicate(timeout=300)[1].decode() for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], errors


def test_a_bare_spec_names_the_weights_own_axes_and_functions_stay():
    q, mesh = jaxq.quantize(normal(64, 128), "int8", axis=-1), mesh_of(AxisType.Auto)
    with jax.set_mesh(mesh):
        placed = jaxq.shard({"w": q, "activation": jax.nn.relu}, P("model", None))
    assert placed["activation"] is jax.nn.relu
    assert placed["w"].words.addressable_shards[0].data.shape == (q.words.shape[0], 16)
