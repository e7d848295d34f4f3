"""Many rows: dequantize a tile that fits the cache, and hand it to the platform's dot."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.grid import Grid, apply_grid, field_values
from jaxq.kernels.activations import split_blocks, to_int8
from jaxq.kernels.loops import Index, cut, in_pieces, own_loop, paste
from jaxq.layout import Layout
from jaxq.packing import merge_axes, resize, split_axis
from jaxq.tensor import QuantizedTensor

_VECTOR = 16


class Tiling(NamedTuple):
    """How a product is cut up.

    Attributes:
        rows: The most rows of x in hand at once.
        size: The most entries that a tile has along the axis that is cut.
        parts: A tile of columns is multiplied as a batch of this many parts. Threads share out the
            dequantization and the dot along that same axis, so each reads what it wrote.
    """

    rows: int
    size: int
    parts: int
    precision: lax.Precision


def by_columns(x: jax.Array, q: QuantizedTensor, tiling: Tiling, int8: bool) -> jax.Array:
    """`x @ q` where groups run along the contracted axis. `int8` rounds x as `int8_rows` does."""
    layout, width = q.layout, q.shape[-1]
    parts = math.gcd(layout.groups * layout.group_blocks, tiling.parts)
    words = q.words.reshape(layout.groups, layout.group_words, width)
    grid = jax.tree.map(lambda part: part[:, None], q.grid)

    def fill_rows(out: jax.Array, row: Index, rows: int) -> jax.Array:
        piece = _padded(cut(x, row, rows, 0), layout, int8)
        x_parts = jnp.stack(jnp.split(piece, parts, axis=1))

        def fill_tile(out: jax.Array, start: Index, size: int) -> jax.Array:
            tile = _dequantize(words, grid, layout, start, size).reshape(parts, -1, size)
            products = jnp.matmul(x_parts, tile, precision=tiling.precision)
            return paste(out, functools.reduce(jnp.add, products), row, start)

        return in_pieces(fill_tile, out, width, tiling.size, _VECTOR)

    return in_pieces(fill_rows, jnp.zeros_like(x, shape=(len(x), width)), len(x), tiling.rows)


def by_depth(x: jax.Array, q: QuantizedTensor, tiling: Tiling, int8: bool) -> jax.Array:
    """Like `by_columns`, for a matrix too narrow to cut that way: tiles' products are added up."""
    layout = q.layout
    block, blocks = layout.block_size, layout.groups * layout.group_blocks
    count = min(max(tiling.size // block, 1), blocks)
    # Taken from x a tile at a time, unless padding or rounding calls for a copy.
    as_stored = x if blocks * block == layout.length and not int8 else _padded(x, layout, int8)

    def product(start: Index, count: int) -> jax.Array:
        piece = cut(as_stored, start * block, count * block, 1).astype(jnp.float32)
        return jnp.matmul(piece, _blocks(q, start, count), precision=tiling.precision)

    whole = (blocks - 1) // count
    add = jax.checkpoint(lambda index, total: total + product(index * count, count))
    last = product(whole * count, blocks - whole * count)
    return lax.fori_loop(0, whole, add, last).astype(x.dtype)


def across_groups(x: jax.Array, q: QuantizedTensor, tiling: Tiling) -> jax.Array:
    """`x @ q` where groups run along the result, as they do for a gradient."""
    layout = q.layout
    block, blocks = layout.block_size, layout.groups * layout.group_blocks

    def fill_rows(out: jax.Array, row: Index, rows: int) -> jax.Array:
        piece = cut(x, row, rows, 0).astype(jnp.float32)

        def fill_tile(out: jax.Array, start: Index, count: int) -> jax.Array:
            product = jnp.inner(_blocks(q, start, count), piece, precision=tiling.precision)
            return paste(out, product.T, row, start * block)

        return in_pieces(fill_tile, out, blocks, max(tiling.size // block, 1))

    out = jnp.zeros_like(x, shape=(len(x), blocks * block))
    out = in_pieces(fill_rows, out, len(x), tiling.rows)
    grouped = split_axis(out, layout.groups, layout.padded_group_size, -1)
    return resize(merge_axes(grouped[..., : layout.group_size], -1), layout.length, -1)


def _padded(x: jax.Array, layout: Layout, int8: bool) -> jax.Array:
    """`x` in float32, with zeros where the weights are padded."""
    blocks = split_blocks(x, layout).astype(jnp.float32)
    return (jnp.multiply(*to_int8(blocks)) if int8 else blocks).reshape(len(x), -1)


def _blocks(q: QuantizedTensor, start: Index, count: int) -> jax.Array:
    """`count` blocks of `q` as a float32 matrix, in the stored orientation."""
    layout, width = q.layout, q.words.shape[-1]
    words = cut(q.words.reshape(layout.groups * layout.group_blocks, -1, width), start, count, 0)
    groups = (start + jnp.arange(count)) // layout.group_blocks
    grid = lax.optimization_barrier(jax.tree.map(lambda part: part[groups, None], q.grid))
    return _dequantize(words, grid, layout, 0, width).reshape(-1, width)


def _dequantize(words: jax.Array, grid: Grid, layout: Layout, start: Index, size: int) -> jax.Array:
    """The float32 values of some columns of `words`, which is `[runs of blocks, word, column]`."""

    def values(words: jax.Array, grid: Grid, start: Index) -> jax.Array:
        words, grid = jax.tree.map(lambda x: cut(x, start, size, -1), (words, grid))
        return apply_grid(field_values(layout.unpack_blocks(words), layout.format), grid)

    return own_loop(values, words, grid, start)
