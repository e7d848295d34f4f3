"""`jnp.matmul`'s rules for vectors, batch axes and sharding, on top of the fused kernels."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jaxq.codes.rounding import at_least_float32
from jaxq.kernels.primitive import dequant_dot
from jaxq.kernels.strategy import Activations
from jaxq.kernels.tiles.across import across_stack
from jaxq.support.precision import exact_matmul
from jaxq.support.sharding import axis_names, leaf_specs, shard_count, spec_of, vary_alike
from jaxq.tensors.basis import Basis, pick
from jaxq.tensors.tensor import QuantizedTensor, per_column


def result_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of `a @ b`. Raises if there is none."""
    problem = f"cannot multiply a of shape {a} by b of shape {b}"
    if not a or not b:
        raise ValueError(f"{problem}: a scalar has no axis to contract; scale the result instead")
    if a[-1] != b[-2:][0]:
        raise ValueError(
            f"{problem}: the contracted lengths {a[-1]} and {b[-2:][0]} differ; "
            "for a weight stored [out, in], use x @ q.T"
        )
    if any(m != n and 1 not in (m, n) for m, n in zip(a[-3::-1], b[-3::-1], strict=False)):
        raise ValueError(f"{problem}: batch axes must be equal or 1; reshape the float operand")
    return (*jnp.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])


def result_spec(a: Any, b: Any) -> list[Any]:
    """Each axis of a product is split as in the operand that it comes from."""

    def operand_spec(x: Any) -> list[Any]:
        return spec_of(x.layout.swap(x.words) if isinstance(x, QuantizedTensor) else x)

    left, right = operand_spec(a), operand_spec(b)
    pairs = itertools.zip_longest(left[-3::-1], right[-3::-1])
    batch = [first or second for first, second in pairs][::-1]
    spec = [*batch, *left[-2:-1], *right[1:][-1:]]
    return [None if axes in spec[:index] else axes for index, axes in enumerate(spec)]


def is_explicit_matrix(q: Any) -> bool:
    """Whether `q` is a matrix on an explicit mesh, whose shards are tensors of their own."""
    if not isinstance(q, QuantizedTensor) or q.ndim != 2 or q.layout.axis != -2:
        return False
    mesh, layout = jax.typeof(q.words).sharding.mesh, q.layout
    if not mesh.explicit_axes or mesh.auto_axes:
        return False
    grouped, columns = (shard_count(mesh, axes) for axes in spec_of(q.words))
    whole_groups = (
        grouped == 1 or layout.length % (grouped * layout.group_size * q.scaling.run) == 0
    )
    in_step = all(spec_of(leaf)[0] == spec_of(q.words)[0] for leaf in jax.tree.leaves(q))
    in_step &= q.basis is None or grouped == 1
    return whole_groups and in_step and (columns == 1 or q.scaling.columns is None)


def matmul_by_shards(x: jax.Array, q: QuantizedTensor, activations: Activations) -> jax.Array:
    """`matmul` where `is_explicit_matrix(q)`. Each device runs a kernel on what it holds."""
    mesh = jax.typeof(q.words).sharding.mesh
    if jax.typeof(x).sharding.mesh == mesh and not any([*spec_of(x), *spec_of(q.words)]):
        return matmul(x, q, activations)  # `vmap` may have left `shard_map` no axis.
    depth, columns = spec_of(q.layout.swap(q.words))
    taken = {*axis_names(depth), *axis_names(columns)}
    rows = [None if taken & set(axis_names(axes)) else axes for axes in spec_of(x)[:-1]]

    def product(x: jax.Array, q: QuantizedTensor) -> jax.Array:
        if depth is None:
            return matmul(x, q, activations)
        wide = x.astype(at_least_float32(x.dtype))
        return lax.psum(matmul(wide, q, activations), depth).astype(x.dtype)

    specs = PartitionSpec(*rows, depth), leaf_specs(q, spec_of(q.words))
    with jax.sharding.use_abstract_mesh(mesh):
        by_shards = jax.shard_map(product, in_specs=specs, out_specs=PartitionSpec(*rows, columns))
        return by_shards(*jax.reshard((x, q), specs))


def turned(product: Any, a: Any, b: Any) -> jax.Array:
    """`a @ b`, as the transpose of `product(b.mT, a.mT)`."""
    result = product(b.mT if b.ndim > 1 else b, a.mT if a.ndim > 1 else a)
    return result.mT if a.ndim > 1 and b.ndim > 1 else result


def matmul(x: jax.Array, q: QuantizedTensor, activations: Activations = None) -> jax.Array:
    """`x @ q` for float x. int8 x multiplies the stored fields, as in `dequant_dot`."""
    if q.ndim == 1:
        column = jax.tree.map(lambda leaf: leaf[:, None], q)
        column = dataclasses.replace(column, layout=dataclasses.replace(q.layout, axis=-2))
        return matmul(x, column, activations)[..., 0]
    if q.layout.axis == -1:  # Stacked vectors, which a transpose brings into the usual form.
        q = q.transpose(range(q.ndim))
    if q.basis is not None:
        return _in_basis(x, q, q.basis, activations)
    if q.layout.axis < -2:
        return across_stack(vary_alike(x, q.words)[0], per_column(q))
    if q.ndim == 2:
        return dequant_dot(x, q, activations)
    if x.ndim == 1:
        return matmul(x[None], q, activations)[..., 0, :]

    # Batch axes that q lacks become rows, so that q is never broadcast.
    batch = jnp.broadcast_shapes(x.shape[:-2], q.shape[:-2])
    sizes = (1,) * (len(batch) + 2 - q.ndim) + q.shape[:-2]
    stack = [axis for axis, size in enumerate(sizes) if size != 1]
    q = jax.tree.map(lambda a: lax.reshape(a, (*(sizes[i] for i in stack), *a.shape[-2:])), q)
    x = jnp.moveaxis(jnp.broadcast_to(x, (*batch, *x.shape[-2:])), stack, range(len(stack)))
    return jnp.moveaxis(dequant_dot(x, q, activations), range(len(stack)), stack)


def _in_basis(
    x: jax.Array, q: QuantizedTensor, basis: Basis, activations: Activations
) -> jax.Array:
    """Change x on its way in, or the result on its way out if groups run along that."""
    vectors = jax.tree.leaves((basis.order, basis.scale, basis.outliers))
    if q.layout.axis < -2 or any(part.shape[-1] > 1 for part in vectors):
        raise TypeError(
            f"a tensor of shape {q.shape} that is stored reordered, scaled or rotated can be "
            "multiplied only as the matrices that it was made of; transpose it back, or quantize "
            "it with method='gptq'"
        )
    plain, turned = dataclasses.replace(q, basis=None), jax.tree.map(jnp.matrix_transpose, basis)
    rows = jnp.atleast_2d(x).astype(at_least_float32(x.dtype))
    if q.layout.swapped:
        apart = None if basis.outliers is None else exact_matmul(rows, turned.outlier_rows)
        product = turned.leave(matmul(rows, plain, activations), apart, -1)
    else:
        product = matmul(turned.enter(rows, -1), plain, activations)
        if basis.outliers is not None:
            product += exact_matmul(pick(rows, turned.outliers, -1), basis.outlier_rows)
    return (product[..., 0, :] if x.ndim == 1 else product).astype(x.dtype)
