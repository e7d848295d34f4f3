import dataclasses
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxq import QuantizedTensor, dequantize, from_codes, quantize


def example(shape, axis=-2, group_size=32, name="uint4", seed=0):
    """A tensor, and its values. Scales are powers of two, so that these are exact."""
    rng = np.random.default_rng(seed)
    count = 2 ** int(name[-1])
    codes = rng.integers(count, size=shape)
    if group_size == "tensor":
        return from_codes(codes, name, 0.5, 1, axis), (0.5 * (codes - 1)).astype(np.float32)
    groups = np.arange(shape[axis]) // group_size
    grid = list(shape)
    grid[axis] = groups[-1] + 1
    scale, zero_point = 2.0 ** rng.integers(-4, 4, grid), rng.integers(count, size=grid)
    values = scale.take(groups, axis) * (codes - zero_point.take(groups, axis))
    return from_codes(codes, name, scale, zero_point, axis, group_size), values.astype(np.float32)


def stack(tensors):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *tensors)


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_dequantize(self):
        q, values = example((70, 5))
        np.testing.assert_array_equal(self.variant(dequantize)(q), values, strict=True)

    @chex.variants(with_jit=True, without_jit=True)
    def test_rows_of_a_transpose(self):
        q, values = example((70, 5))
        rows = np.array([4, -5])
        np.testing.assert_array_equal(self.variant(lambda q, i: q.T[i])(q, rows), values.T[rows])


def test_a_second_tensor_of_one_kind_is_not_traced_again():
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def total(q):
        return dequantize(q).sum()

    for seed in (0, 1):
        q, values = example((70, 5), seed=seed)
        assert total(q) == values.sum()


@pytest.mark.parametrize(
    ("shape", "axis", "group_size", "name"),
    [
        ((70, 5), 0, 32, "uint4"),
        ((70, 5), 0, 20, "uint3"),
        ((6, 20), 1, 7, "uint8"),
        ((6, 20), 1, "tensor", "uint4"),
        ((9,), 0, 3, "uint5"),
        ((5, 2, 3), 0, 2, "uint4"),
        ((5, 2, 3), 1, "tensor", "uint4"),
        ((5, 2, 3), 2, 2, "uint4"),
    ],
)
def test_rows(shape, axis, group_size, name):
    q, values = example(shape, axis, group_size, name)
    rows = np.arange(-len(values), len(values)).reshape(2, -1)
    np.testing.assert_array_equal(q[rows], values[rows], strict=True)


@pytest.mark.parametrize("rows", [-1, slice(60, 3, -9), [2, 2], [], np.int8([-70, 69])])
def test_kinds_of_row_index(rows):
    q, values = example((70, 5))
    np.testing.assert_array_equal(q[rows], values[rows], strict=True)


@pytest.mark.parametrize("axis", [0, 1])
def test_rows_out_of_range_raise_or_are_nan(axis):
    q, values = example((70, 5), axis)
    for row in (70, -71, 2**32):
        with pytest.raises(IndexError, match=f"row {row} is out of range; use -70 to 69"):
            q[row]
    take = jax.jit(lambda rows: q[rows])
    np.testing.assert_array_equal(take(np.array([70, -71, 1])), [[np.nan] * 5] * 2 + [values[1]])
    assert np.isnan(take(np.uint32([2**32 - 1]))).all()


@pytest.mark.parametrize("rows", [(0, 1), 1.0, None, ..., np.ones(70, bool)])
def test_other_indices_point_to_dequantize(rows):
    with pytest.raises(TypeError, match=r"jaxq\.dequantize"):
        example((70, 5))[0][rows]


@pytest.mark.parametrize(("axis", "group_size"), [(0, 2), (2, 2), (1, "tensor")])
def test_every_transpose(axis, group_size):
    q, values = example((5, 2, 3), axis, group_size)
    for order in itertools.permutations(range(3)):
        moved = q.transpose(order)
        assert moved.axis == order.index(axis) - 3
        np.testing.assert_array_equal(dequantize(moved), values.transpose(order), strict=True)
    assert (q.T.shape, q.mT.shape) == ((3, 2, 5), (5, 3, 2))
    with pytest.raises(ValueError, match="must name each axis"):
        q.transpose([0, 0, 1])


def test_a_matrix_transpose_moves_no_data():
    q, _ = example((70, 5))
    assert q.T.words is q.words
    np.testing.assert_array_equal(q.T.scale, np.asarray(q.scale).T)
    chex.assert_trees_all_equal(q.T.T, q)


@pytest.mark.parametrize(
    ("shape", "axis", "group_size"),
    [((70, 5), -2, 32), ((6, 20), -1, 7), ((6, 20), -1, "tensor"), ((9,), -1, 3)],
)
def test_stacked_tensors_can_be_mapped_and_scanned(shape, axis, group_size):
    tensors, values = zip(*(example(shape, axis, group_size, seed=i) for i in (0, 1)), strict=True)
    stacked, values = stack(tensors), np.stack(values)
    np.testing.assert_array_equal(dequantize(stacked), values)
    np.testing.assert_array_equal(jax.vmap(dequantize)(stacked), values)
    _, scanned = jax.lax.scan(lambda _, q: (None, dequantize(q)), None, stacked)
    np.testing.assert_array_equal(scanned, values)
    np.testing.assert_array_equal(stacked[1], values[1])


def test_a_stack_with_one_scale_can_be_mapped():
    q, values = example((5, 2, 3), 1, "tensor")
    np.testing.assert_array_equal(jax.vmap(dequantize)(q), values)


def test_vmap_over_inputs_fits_each_one_alone():
    w = np.float32([[[-8], [3]], [[1], [-0.25]]])
    q = jax.vmap(lambda w: quantize(w, "int4", group_size="tensor"))(w)
    assert (q.shape, q.scale.ravel().tolist()) == ((2, 2, 1), [1, -0.125])
    np.testing.assert_array_equal(dequantize(q), w)
    shared = jax.vmap(lambda w: quantize(w, "int8", scale=0.25))(w)
    np.testing.assert_array_equal(dequantize(shared), w)


@pytest.mark.parametrize(
    ("shape", "axis", "group_size", "mapped"),
    [
        ((70, 5), 0, 32, 0),
        ((70, 5), 0, 32, 1),
        ((6, 20), 1, 7, 0),
        ((6, 20), 1, 7, 1),
        ((9,), 0, 3, 0),
        ((4, 4, 4), 1, 1, 1),
        ((4, 4, 4), 1, 1, 2),
    ],
)
def test_mapping_over_the_packed_axis_or_a_later_one_raises(shape, axis, group_size, mapped):
    q, _ = example(shape, axis, group_size)
    with pytest.raises(ValueError, match=r"inconsistent sizes|no longer fit"):
        jax.vmap(dequantize, mapped)(q)


def test_eval_shape_knows_the_size():
    q = jax.eval_shape(lambda w: quantize(w, "int4"), jax.ShapeDtypeStruct((4096, 512), "float16"))
    assert (q.shape, q.dtype, q.nbytes) == ((4096, 512), np.float16, 4096 * 512 * 4.5 / 8)


def test_nbytes_is_what_a_compiled_function_receives():
    q, _ = example((64, 8))
    memory = jax.jit(dequantize).lower(q).compile().memory_analysis()
    assert q.nbytes == memory.argument_size_in_bytes == 64 * 8 // 2 + 2 * 8 * (4 + 1)


def test_a_closed_over_tensor_is_not_folded_into_floats():
    q, _ = example((64, 8))
    text = jax.jit(lambda x: x * dequantize(q)).lower(2.0).compile().as_text()
    constants = [line for line in text.splitlines() if " constant(" in line]
    assert any("u16[16,8]" in line for line in constants)
    assert not any("f32[64,8]" in line for line in constants)


def test_tree_operations():
    q, values = example((70, 5))
    for copy in (jax.device_put(q), jax.device_get(q), jax.tree.map(jnp.copy, q)):
        assert isinstance(copy, QuantizedTensor)
        np.testing.assert_array_equal(dequantize(copy), values)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path({"w": q})]
    assert paths == ["['w'].words", "['w'].grid.scale", "['w'].grid.zero_point"]


def test_casting_the_leaves_is_caught():
    cast = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), example((70, 5))[0])
    with pytest.raises(TypeError, match=r"cast to bfloat16.*is_leaf"):
        dequantize(cast)


def test_repr():
    q, _ = example((70, 5))
    assert repr(q) == (
        "QuantizedTensor(uint4, shape=(70, 5), dtype=float32, axis=-2, group_size=32, nbytes=315)"
    )
    assert "group_size='tensor'" in repr(example((6, 20), 1, "tensor")[0])
    assert "group_size='channel'" in repr(example((70, 5), 1)[0])
    assert repr(jax.tree.map(lambda _: 0, q)) == "QuantizedTensor(uint4, leaves=[0, 0, 0])"


def test_a_tensor_is_immutable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        example((70, 5))[0].dtype = np.dtype(np.float16)


@pytest.mark.parametrize(
    "operation",
    [np.asarray, list, abs, lambda q: q + 1, lambda q: np.ones(5) * q, lambda q: q.reshape(-1)],
)
def test_nothing_dequantizes_silently(operation):
    with pytest.raises(TypeError, match=r"jaxq\.dequantize"):
        operation(example((70, 5))[0])


def test_dequantize_refuses_bad_input():
    with pytest.raises(TypeError, match="not a QuantizedTensor"):
        dequantize(np.ones(3))
    with pytest.raises(TypeError, match="dtype=int32 is not a float type"):
        dequantize(example((70, 5))[0], jnp.int32)
