"""`dynamic_slice` and `dynamic_update_slice` for quantized tensors, as a KV cache needs them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxq.codes import checks
from jaxq.quantization.from_floats import quantize
from jaxq.tensors.tensor import QuantizedTensor, stored_order


def dynamic_slice(
    q: QuantizedTensor, start_indices: Sequence[ArrayLike], slice_sizes: Sequence[int]
) -> QuantizedTensor:
    """`lax.dynamic_slice`, with the codes and scales as they are.

    As in JAX, a negative start counts from the end, and a traced one that is out of range is
    clamped. A known one that is out of range raises `IndexError`.
    Along the grouped axis, take all of it, or whole groups from a start that is not traced.
    """
    return _cut(q, _checked_starts(q, start_indices, slice_sizes), tuple(slice_sizes))


def dynamic_update_slice(
    q: QuantizedTensor, update: ArrayLike | QuantizedTensor, start_indices: Sequence[ArrayLike]
) -> QuantizedTensor:
    """`lax.dynamic_update_slice`. Under `jit`, with `q` donated or in a loop, it works in place.

    Floats are quantized as `q` is, with new scales for their groups. Under one scale for the whole
    tensor they take that, and saturate. Starts follow the rules of `dynamic_slice`.

    Args:
        update: Floats, or a tensor that is quantized with the same arguments as `q`.

    >>> cache = quantize(jnp.zeros((3, 2)), "int8", axis=-1)
    >>> dynamic_update_slice(cache, jnp.array([[127.0, -3.0]]), (1, 0))[:].tolist()
    [[0.0, 0.0], [127.0, -3.0], [0.0, 0.0]]
    """
    new: Any = update if isinstance(update, QuantizedTensor) else checks.as_array(update)
    starts = _checked_starts(q, start_indices, new.shape)
    if _has_shared_scale(q):
        if isinstance(new, QuantizedTensor) or q.super_grid or q.grid.offset is not None:
            raise ValueError(
                "q has a scale for the whole tensor, which an update must keep; pass floats for a "
                "tensor with one level of scales and no offset, or quantize q in groups"
            )
        old = _cut(q, starts, new.shape)
        given: dict[str, Any] = {"scale": old.scale, "zero_point": old.zero_point}
        new = quantize(new, q.format, axis=q.axis, group_size="tensor", **given)
    elif not isinstance(new, QuantizedTensor):
        new = _quantized_like(q, new)
    return _paste(q, dataclasses.replace(new, dtype=q.dtype), starts)


@functools.partial(jax.jit, static_argnums=2)
def _cut(q: QuantizedTensor, starts: list[Any], sizes: tuple[int, ...]) -> QuantizedTensor:
    def cut(leaf: jax.Array) -> jax.Array:
        region = _region(leaf, q, starts, sizes)
        return lax.dynamic_slice(leaf, *region, allow_negative_indices=False)

    layout = dataclasses.replace(q.layout, length=sizes[q.axis])
    return dataclasses.replace(jax.tree.map(cut, q), layout=layout)


@jax.jit
def _paste(q: QuantizedTensor, new: QuantizedTensor, starts: list[Any]) -> QuantizedTensor:
    if _outline(new) != _outline(_cut(q, starts, new.shape)):
        raise ValueError(
            f"update becomes {new!r}, whose scales or zero points are not stored as those of "
            f"{q!r}; quantize it with the same arguments as q, and pass the tensor"
        )

    def paste(leaf: jax.Array, piece: jax.Array) -> jax.Array:
        own, _ = _region(leaf, q, starts, new.shape)
        return lax.dynamic_update_slice(leaf, piece, own, allow_negative_indices=False)

    leaves, structure = jax.tree.flatten(q)
    return jax.tree.unflatten(structure, map(paste, leaves, jax.tree.leaves(new)))


def _region(
    leaf: jax.Array, q: QuantizedTensor, starts: Sequence[Any], sizes: Sequence[int]
) -> tuple[list[jax.Array], list[int]]:
    """The starts and sizes of the entries of `leaf` that belong to a part of `q`."""
    layout, order = q.layout, stored_order(q.ndim, q.layout)
    span, length = layout.group_size * q.scaling.run, sizes[q.axis]
    starts = [jnp.asarray(starts[axis], jnp.int32) for axis in order]
    sizes = [min(sizes[axis], size) for axis, size in zip(order, leaf.shape, strict=True)]
    axis, entries = layout.axis, leaf.shape[layout.axis]
    if length == layout.length:
        starts[axis], sizes[axis] = jnp.int32(0), entries
    else:
        each = entries // (layout.length // span)
        starts[axis], sizes[axis] = starts[axis] // span * each, length // span * each
    return starts, sizes


def _has_shared_scale(q: QuantizedTensor) -> bool:
    return len({leaf.shape[q.layout.axis :][1:] for leaf in jax.tree.leaves(q)}) > 1


def _checked_starts(q: QuantizedTensor, starts: Sequence[Any], sizes: Sequence[int]) -> list[Any]:
    """`starts`, counted from the front, once the part is known to stand alone."""
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"q is a {type(q).__name__}, not a QuantizedTensor; use the one in jax.lax")
    if q.basis is not None or q.scaling.columns:
        raise ValueError(
            "q is stored in 2-D blocks, or reordered, scaled or rotated, so no part of it stands "
            "alone; quantize it in plain groups"
        )
    starts, sizes, shape = list(starts), list(sizes), q.shape
    fits = all(0 < size <= whole for size, whole in zip(sizes, shape, strict=False))
    if not (fits and len(starts) == len(sizes) == len(shape)):
        raise ValueError(
            f"a part of shape {tuple(sizes)} with {len(starts)} start_indices does not fit q's "
            f"shape {shape}; pass a start for each axis, and sizes from 1 to q's"
        )
    for axis, start in enumerate(starts):
        if not jnp.issubdtype(jnp.result_type(start), jnp.integer) or jnp.ndim(start):
            raise TypeError(f"start_indices[{axis}] is {start!r}; pass an integer")
        if not checks.is_concrete(start):
            index = start.astype(jnp.int32)
            starts[axis] = jnp.where(index < 0, index + shape[axis], index)
            continue
        starts[axis] = int(start) + shape[axis] * (int(start) < 0)
        if not 0 <= starts[axis] <= shape[axis] - sizes[axis]:
            raise IndexError(
                f"start_indices[{axis}]={start} is out of range for {sizes[axis]} of "
                f"{shape[axis]} entries; use 0 to {shape[axis] - sizes[axis]}"
            )
    span, start, size = q.layout.group_size * q.scaling.run, starts[q.axis], sizes[q.axis]
    if size < shape[q.axis] and (
        not checks.is_concrete(start) or any(int(n) % span for n in (start, size, shape[q.axis]))
    ):
        raise ValueError(
            f"the part may split a group of {span} along axis {q.axis}; take all of that axis, or "
            "whole groups from a start that is not traced, or quantize q along another axis"
        )
    return starts


def _quantized_like(q: QuantizedTensor, x: ArrayLike) -> QuantizedTensor:
    options: dict[str, Any] = {}
    if q.scaling.block is None:
        options |= {"scale_format": q.scale_format, "super_group_size": q.super_group_size}
    if q.scale_format is None or q.super_grid is not None:
        options["scale_dtype"] = (q.super_grid or q.grid).scale.dtype
    return quantize(x, q.format, axis=q.axis, group_size=q.group_size, **options)


def _outline(q: QuantizedTensor) -> Any:
    leaves, structure = jax.tree.flatten(q)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]
