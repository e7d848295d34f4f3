"""Tiles for bfloat16 x on a GPU, whose tensor cores take each weight as two bfloat16 terms."""

import jax
import jax.numpy as jnp

from jaxq.codes.rounding import bfloat16_terms
from jaxq.kernels.fields import merge_blocks, split_blocks
from jaxq.kernels.loops import Index, in_pieces, paste
from jaxq.kernels.tiles import plain
from jaxq.support.fences import stored
from jaxq.tensors.grid import apply_grid, field_values
from jaxq.tensors.tensor import QuantizedTensor


def bfloat16_tiles(x: jax.Array, q: QuantizedTensor, tiling: plain.Tiling) -> jax.Array:
    """`x @ q`, with groups along either axis."""
    layout, block = q.layout, q.layout.block_size

    def product(x: jax.Array, q: QuantizedTensor, start: Index, count: int) -> jax.Array:
        words, grid = plain.cut_blocks(q, start, count)
        values = apply_grid(field_values(plain.unpack(words, layout), layout.format), grid)
        terms = stored(bfloat16_terms(values.reshape(count * block, -1), 2))
        high, low = (jnp.dot(x, layout.swap(t), preferred_element_type=jnp.float32) for t in terms)
        return high + low

    if layout.swapped:

        def fill_blocks(out: jax.Array, start: Index, count: int) -> jax.Array:
            return paste(out, product(x, q, start, count), 0, start * block)

        out = plain.empty_result(x, layout.blocks * block)
        most = max(tiling.size // block, 1)
        return merge_blocks(in_pieces(fill_blocks, out, layout.blocks, most, 4), layout)

    padded = split_blocks(x, layout).reshape(len(x), -1)

    def fill_columns(out: jax.Array, start: Index, size: int) -> jax.Array:
        piece = product(padded, plain.cut_columns(q, start, size), 0, layout.blocks)
        return paste(out, piece, 0, start)

    return in_pieces(fill_columns, plain.empty_result(x, q.shape[1]), q.shape[1], tiling.size, 128)
