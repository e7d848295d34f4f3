"""Tiles for a matrix that the compiler has split between devices, in a way that is not yet known.

A cut across a sharded axis would gather it. So the columns are read as one slab for each device,
and a tile takes the same few columns from every slab.
"""

import math

import jax
import jax.numpy as jnp

from jaxq.codes.packing import merge_axes, split_axis
from jaxq.kernels.loops import Index, cut, in_pieces, own_loop, paste
from jaxq.kernels.sums import largest_divisor
from jaxq.kernels.tiles import plain
from jaxq.tensors.tensor import QuantizedTensor, plain_grid


def by_slabs(x: jax.Array, q: QuantizedTensor, tiling: plain.Tiling, devices: int) -> jax.Array:
    """`x @ q`, whichever way its groups run."""
    layout, width = q.layout, q.words.shape[1]
    slabs = math.gcd(width, devices)
    decode = plain.decoder(x.dtype, layout.format)

    def columns(array: jax.Array, start: Index, size: int) -> jax.Array:
        if array.shape[-1] < width:  # A scale that all columns share.
            return array
        return merge_axes(cut(split_axis(array, slabs, width // slabs, -1), start, size, -1), -1)

    def values(tile: QuantizedTensor) -> jax.Array:
        grid = jax.tree.map(lambda part: part[:, None], plain_grid(tile))
        return decode(layout.unpack(tile.words), grid)

    def tile(start: Index, size: int) -> jax.Array:
        return layout.merge(own_loop(values, jax.tree.map(lambda a: columns(a, start, size), q)))

    def fill(out: jax.Array, start: Index, size: int) -> jax.Array:
        product = plain.multiply(jnp.matmul, x, tile(start, size), tiling)
        return paste(out, split_axis(product, slabs, size, -1), start)

    def add(total: jax.Array, index: jax.Array) -> tuple[jax.Array, None]:
        piece = columns(x, index * size, size)
        return total + plain.multiply(jnp.inner, piece, tile(index * size, size), tiling), None

    most = max(tiling.size // slabs, 1)
    if not layout.swapped:
        out = split_axis(plain.zero_result(x, width), slabs, width // slabs, -1)
        return merge_axes(in_pieces(fill, out, width // slabs, most), -1)
    size = largest_divisor(width // slabs, most)
    zeros = plain.zero_result(plain.widened(x), layout.length)
    total, _ = jax.lax.scan(add, zeros, jnp.arange(width // slabs // size))
    return total.astype(plain.result_dtype(x.dtype))
