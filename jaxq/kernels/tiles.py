"""Many rows: dequantize a tile that fits the cache, and hand it to the platform's dot."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxq.grid import apply_grid, field_values
from jaxq.kernels.reference import reference_dot
from jaxq.packing import merge_axes, regroup, resize, split_axis
from jaxq.tensor import QuantizedTensor

_VECTOR = 16


def in_pieces(
    compute: Callable[[jax.Array | int, int], jax.Array],
    total: int,
    most: int,
    axis: int,
    *,
    unit: int = 1,
    align: int = 1,
) -> jax.Array:
    """Join `compute(start, size)` along `axis`, over equal pieces of `range(total)`.

    The last piece overlaps the one before it, so that one loop body serves them all. Sizes are
    multiples of `align`, and each index stands for `unit` entries of the result.
    """
    if total <= most:
        return compute(0, total)
    count = -(-total // most)
    size = min(-(-total // (count * align)) * align, total)
    # Differentiating the loop then keeps no piece of the float matrix.
    piece = jax.checkpoint(lambda start: compute(start, size))

    def step(index: jax.Array, joined: jax.Array) -> jax.Array:
        start = jnp.minimum(index * size, total - size)
        return lax.dynamic_update_slice_in_dim(joined, piece(start), start * unit, axis)

    like = jax.eval_shape(piece, 0)
    shape = list(like.shape)
    shape[axis] = total * unit
    return lax.fori_loop(0, count, step, jnp.zeros_like(like, shape=shape))


def tiled_dot(x: jax.Array, q: QuantizedTensor, columns: int) -> jax.Array:
    """`x @ q` in x's dtype, about `columns` of the result at a time."""
    wide = x.astype(jnp.float32)
    if q.layout.swapped:
        return _across_groups(wide, q, columns, x.dtype)

    def tile_dot(start: jax.Array | int, size: int) -> jax.Array:
        def cut(leaf: jax.Array) -> jax.Array:
            shared = leaf.shape[-1] == 1
            return leaf if shared else lax.dynamic_slice_in_dim(leaf, start, size, -1)

        return reference_dot(wide, jax.tree.map(cut, q)).astype(x.dtype)

    return in_pieces(tile_dot, q.shape[-1], columns, -1, align=_VECTOR)


def _across_groups(x: jax.Array, q: QuantizedTensor, columns: int, dtype: DTypeLike) -> jax.Array:
    """The product whose result runs along the groups, as a gradient's does. Tiles are blocks."""
    layout = q.layout
    size, per_group = layout.block_size, layout.group_blocks
    words = q.words.reshape(layout.groups * per_group, -1, q.words.shape[-1])

    def tile_dot(start: jax.Array | int, count: int) -> jax.Array:
        groups = (start + jnp.arange(count)) // per_group
        grid = jax.tree.map(lambda leaf: leaf[groups, None], q.grid)
        tile = lax.dynamic_slice_in_dim(words, start, count)
        values = field_values(regroup(tile, layout.word_bits, q.format.bits, size, -2), q.format)
        weights = lax.optimization_barrier(apply_grid(values, lax.optimization_barrier(grid)))
        product = jnp.inner(x, weights.reshape(count * size, -1), precision=lax.Precision.HIGHEST)
        return product.astype(dtype)

    padded = in_pieces(tile_dot, len(words), max(columns // size, 1), -1, unit=size)
    grouped = split_axis(padded, layout.groups, layout.padded_group_size, -1)
    return resize(merge_axes(grouped[..., : layout.group_size], -1), layout.length, -1)
