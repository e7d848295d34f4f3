"""From a `QuantizedTensor` back to floats: `dequantize` and `q[rows]`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxq.codes import checks
from jaxq.codes.rounding import largest_value
from jaxq.support.sharding import compiler_sharded, spec_of
from jaxq.tensors.grid import apply_grid, field_values
from jaxq.tensors.tensor import QuantizedTensor, per_column, plain_grid, stored_order


def dequantize(q: QuantizedTensor, dtype: DTypeLike | None = None) -> jax.Array:
    """Return the floats that `q` stands for, in `dtype` or else the dtype that was quantized."""
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"q is a {type(q).__name__}, not a QuantizedTensor; use jaxq.quantize")
    q.check_leaves()
    return _dequantize(q, q.dtype if dtype is None else checks.float_dtype(dtype, "dtype"))


def grouped_values(q: QuantizedTensor) -> jax.Array:
    """`q` as float32, in the stored orientation and split into groups."""
    values = field_values(q.layout.unpack(q.words), q.layout.format)
    return _scaled(values, q, lambda part: jnp.expand_dims(part, q.layout.axis))


def values_of_fields(fields: jax.Array, q: QuantizedTensor, dtype: np.dtype[Any]) -> jax.Array:
    """What `fields` mean under `q`'s scales. Both are in its orientation, and split into groups."""

    def arrange(part: jax.Array) -> jax.Array:
        return lax.optimization_barrier(jnp.expand_dims(q.layout.swap(part), q.axis))

    return _cast(_scaled(field_values(fields, q.layout.format), q, arrange), dtype)


def _values(q: QuantizedTensor) -> jax.Array:
    """`q` as float32."""
    values = q.layout.merge(grouped_values(q))
    if q.basis is not None:
        values = q.basis.leave(values, q.basis.outlier_rows, q.layout.axis)
    return q.layout.swap(values)


def _look_up(q: QuantizedTensor, rows: ArrayLike | Sequence[int] | slice) -> jax.Array:
    """Look up entries of the first axis as floats, without dequantizing the others.

    A row out of range raises `IndexError`, or under `jit` gives NaN.
    """
    return _take_rows(q, _row_indices(rows, len(q)))


def _scaled(
    values: jax.Array, q: QuantizedTensor, arrange: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """Apply `q`'s grid, whose parts `arrange` makes broadcast against `values`."""
    q = per_column(q)
    grid, factor = q.scaling.lift_tiny(q.grid)
    values = apply_grid(
        values, jax.tree.map(arrange, plain_grid(dataclasses.replace(q, grid=grid)))
    )
    return values if factor is None else values * arrange(factor)


def _cast(values: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    """Cast without overflow: a value at the edge of `dtype` may have been rounded past it."""
    largest = largest_value(dtype)
    return jnp.clip(values, -largest, largest).astype(dtype)


@functools.partial(jax.jit, static_argnums=1)
def _dequantize(q: QuantizedTensor, dtype: np.dtype[Any]) -> jax.Array:
    # The barrier keeps JAX 0.10 from folding a closed-over tensor into a float constant.
    q, layout = lax.optimization_barrier(q), q.layout
    if q.basis is not None:
        return _cast(_values(q), dtype)
    values = values_of_fields(layout.unpack_oriented(q.words), q, dtype)
    return layout.merge(lax.optimization_barrier(values), q.axis)


def _row_indices(rows: Any, count: int) -> checks.AnyArray:
    if isinstance(rows, slice):
        return np.arange(*rows.indices(count), dtype=np.int32)
    indices = None if isinstance(rows, tuple) else checks.as_array(rows)
    if indices is None or (indices.size and not jnp.issubdtype(indices.dtype, jnp.integer)):
        raise TypeError(
            "q[rows] takes an integer, a slice or an integer array for the first axis; for any "
            "other index, call jaxq.dequantize(q) first"
        )
    if checks.is_concrete(indices):
        known = np.asarray(indices)
        if (outside := known[(known < -count) | (known >= count)]).size:
            raise IndexError(f"row {outside[0]} is out of range; use {-count} to {count - 1}")
    # `astype` copies, and JAX may read host memory after the call returns.
    return indices.astype(np.int32) if isinstance(indices, np.ndarray) else indices


@jax.jit
def _take_rows(q: QuantizedTensor, rows: jax.Array) -> jax.Array:
    return compiler_sharded(_gather, spec_of(rows), q, rows)


def _gather(q: QuantizedTensor, rows: jax.Array) -> jax.Array:
    q, layout, count = per_column(q), q.layout, len(q)
    flat = rows.ravel().astype(jax.dtypes.canonicalize_dtype(np.int64))
    valid = (flat >= (0 if rows.dtype.kind == "u" else -count)) & (flat < count)
    flat = jnp.where(flat < 0, flat + count, flat)
    axis = stored_order(q.ndim, layout)[0]

    def take(indices: jax.Array, leaf: jax.Array) -> jax.Array:
        return jnp.take(leaf, indices, axis, mode="clip")

    if axis == q.ndim + layout.axis:
        if q.basis is not None:
            raise TypeError(
                "q[rows] cannot pick along an axis that is stored reordered, scaled or rotated; "
                "quantize an embedding with axis=-1, or call jaxq.dequantize(q) first"
            )
        groups = flat // layout.group_size
        chosen = dataclasses.replace(
            q,
            grid=jax.tree.map(functools.partial(take, groups), q.grid),
            super_grid=jax.tree.map(functools.partial(take, groups // q.scaling.run), q.super_grid),
            scaling=dataclasses.replace(q.scaling, run=1),
        )
        values = field_values(layout.take(q.words, *divmod(flat, layout.group_size)), layout.format)
        values = _scaled(values, chosen, lambda part: part)
    else:
        chosen = jax.tree.map(lambda a: take(flat, a) if a.shape[axis] > 1 else a, q)
        chosen = dataclasses.replace(chosen, words=take(flat, q.words))
        values = _values(chosen)
    values = jnp.where(valid.reshape(-1, *[1] * (q.ndim - 1)), _cast(values, q.dtype), jnp.nan)
    return values.reshape(*rows.shape, *q.shape[1:])


QuantizedTensor.__getitem__ = _look_up
