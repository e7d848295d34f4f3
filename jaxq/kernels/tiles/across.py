"""Tiles for groups that do not run along the contracted axis. Like `plain`, they round nothing."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.kernels.fields import merge_blocks
from jaxq.kernels.loops import Index, cut, in_order, in_pieces, own_loop, paste
from jaxq.kernels.sums import add, largest_divisor
from jaxq.kernels.tiles import plain
from jaxq.kernels.tiles.plain import Tiling
from jaxq.tensors.grid import Grid
from jaxq.tensors.tensor import QuantizedTensor, plain_grid


def across_groups(x: jax.Array, q: QuantizedTensor, tiling: Tiling) -> jax.Array:
    """`x @ q` where groups run along the result, as they do for a gradient."""
    layout, decode = q.layout, plain.decoder(x.dtype, q.layout.format)
    block, blocks = layout.block_size, layout.blocks
    most = max(tiling.size // block, 1)
    if 2 < len(x) <= min(plain.FEW_ROWS, tiling.rows):
        return merge_blocks(_tiles_first(x, q, most, tiling), layout)

    def fill_rows(out: jax.Array, row: Index, rows: int) -> jax.Array:
        piece = plain.widened(cut(x, row, rows, 0))

        def fill_tile(out: jax.Array, start: Index, count: int) -> jax.Array:
            if rows < 3 and x.dtype != jnp.int8:
                product = jnp.stack([_folded(one, q, start, count) for one in piece])
            else:
                tile = plain.block_tile(q, start, count, decode)
                product = plain.multiply(jnp.inner, piece, tile, tiling)
            return paste(out, product, row, start * block)

        return in_pieces(fill_tile, out, blocks, most)

    out = in_pieces(fill_rows, plain.empty_result(x, blocks * block), len(x), tiling.rows)
    return merge_blocks(out, layout)


def across_stack(x: jax.Array, q: QuantizedTensor) -> jax.Array:
    """`x @ q` where groups run along a batch axis, so that no matrix can be unpacked alone."""
    layout = q.layout

    def product(x: jax.Array, q: QuantizedTensor) -> jax.Array:
        grid = jax.tree.map(lambda part: jnp.expand_dims(part, layout.axis), plain_grid(q))
        tile = layout.merge(
            own_loop(plain.decoder(x.dtype, layout.format), layout.unpack(q.words), grid)
        )
        return plain.multiply(jnp.matmul, x, tile, Tiling(0, 0, 1, lax.Precision.HIGHEST))

    def fill(out: jax.Array, start: Index, size: int) -> jax.Array:
        return paste(out, product(x, plain.cut_columns(q, start, size)), start)

    shape = jax.eval_shape(product, x, q).shape
    out = jnp.zeros_like(x, plain.result_dtype(x.dtype), shape)
    return in_pieces(fill, out, shape[-1], max(shape[-1] // 16, 1))


def _tiles_first(x: jax.Array, q: QuantizedTensor, most: int, tiling: Tiling) -> jax.Array:
    """`(q.T @ x.T).T`. The library reads a left operand where it lies, and copies a right one."""
    block, blocks = q.layout.block_size, q.layout.blocks
    decode, parts = plain.decoder(x.dtype, q.layout.format), math.gcd(block, tiling.parts)
    columns = jnp.stack([in_order(plain.widened(x).T)] * parts)

    def fill(out: jax.Array, start: Index, count: int) -> jax.Array:
        tile = plain.block_tile(q, start, count, decode).reshape(parts, -1, x.shape[1])
        product = plain.multiply(jnp.matmul, tile, columns, tiling)
        return paste(out, product.reshape(-1, len(x)), start * block, 0)

    return in_order(in_pieces(fill, plain.empty_result(x, blocks * block).T, blocks, most)).T


def _folded(row: jax.Array, q: QuantizedTensor, start: Index, count: int) -> jax.Array:
    """A tile times one row. Runs of columns are added as they are unpacked, and never stored."""
    layout, runs = q.layout, largest_divisor(len(row), 8)
    decode, size = plain.decoder(row.dtype, layout.format), len(row) // runs

    def partial_sums(words: jax.Array, grid: Grid, row: jax.Array) -> jax.Array:
        def term(first: int) -> jax.Array:
            own = jax.tree.map(lambda a: cut(a, first, size, -1), (words, grid, row[None, None]))
            return decode(plain.unpack(own[0], layout), own[1]) * own[2]

        return add([term(first) for first in range(0, len(row), size)])

    return own_loop(partial_sums, *plain.cut_blocks(q, start, count), row).sum(-1).ravel()
