"""Many rows: dequantize a tile that fits the cache, and hand it to the platform's dot.

A large tile is multiplied as a batch of parts. Threads share out the dequantization and the
dot along that same axis, so each reads what it wrote, and little moves between the cores' caches.
"""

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
    """The most rows and columns of the result that are computed at once."""

    rows: int
    columns: int
    parts: int
    precision: lax.Precision


def along_groups(x: jax.Array, q: QuantizedTensor, tiling: Tiling, int8: bool) -> jax.Array:
    """`x @ q` where groups run along the contracted axis. `int8` rounds x as `int8_rows` does."""
    layout, width = q.layout, q.shape[-1]
    parts = math.gcd(layout.groups * layout.group_blocks, tiling.parts)
    words = q.words.reshape(layout.groups, layout.group_words, width)
    grid = jax.tree.map(lambda part: part[:, None], q.grid)

    def fill_rows(out: jax.Array, row: Index, rows: int) -> jax.Array:
        blocks = split_blocks(cut(x, row, rows, 0), layout).astype(jnp.float32)
        if int8:
            blocks = jnp.multiply(*to_int8(blocks))
        x_parts = jnp.stack(jnp.split(blocks.reshape(rows, -1), parts, axis=1))

        def fill_tile(out: jax.Array, start: Index, size: int) -> jax.Array:
            tile = _dequantize(words, grid, layout, start, size, -1).reshape(parts, -1, size)
            products = jnp.matmul(x_parts, tile, precision=tiling.precision)
            return paste(out, functools.reduce(jnp.add, products), row, start)

        return in_pieces(fill_tile, out, width, tiling.columns, _VECTOR)

    return in_pieces(fill_rows, jnp.zeros((len(x), width), x.dtype), len(x), tiling.rows)


def across_groups(x: jax.Array, q: QuantizedTensor, tiling: Tiling) -> jax.Array:
    """`x @ q` where groups run along the result, as they do for a gradient."""
    layout, depth = q.layout, q.shape[0]
    block, blocks = layout.block_size, layout.groups * layout.group_blocks
    words = q.words.reshape(blocks, -1, depth)

    def fill_rows(out: jax.Array, row: Index, rows: int) -> jax.Array:
        piece = cut(x, row, rows, 0).astype(jnp.float32)

        def fill_tile(out: jax.Array, start: Index, count: int) -> jax.Array:
            groups = (start + jnp.arange(count)) // layout.group_blocks
            grid = lax.optimization_barrier(jax.tree.map(lambda part: part[groups, None], q.grid))
            tile = _dequantize(cut(words, start, count, 0), grid, layout, 0, count, 0)
            product = jnp.inner(tile.reshape(-1, depth), piece, precision=tiling.precision)
            return paste(out, product.T, row, start * block)

        return in_pieces(fill_tile, out, blocks, max(tiling.columns // block, 1))

    out = in_pieces(fill_rows, jnp.zeros((len(x), blocks * block), x.dtype), len(x), tiling.rows)
    grouped = split_axis(out, layout.groups, layout.padded_group_size, -1)
    return resize(merge_axes(grouped[..., : layout.group_size], -1), layout.length, -1)


def _dequantize(
    words: jax.Array, grid: Grid, layout: Layout, start: Index, size: int, axis: int
) -> jax.Array:
    """The float32 values of a piece of `words`, which is `[runs of codes, word, column]`."""

    def values(words: jax.Array, grid: Grid, start: Index) -> jax.Array:
        words, grid = jax.tree.map(lambda x: cut(x, start, size, axis), (words, grid))
        return apply_grid(field_values(layout.unpack_blocks(words), layout.format), grid)

    return own_loop(values, words, grid, start)
