"""Up to some dozens of rows with AVX-512: weights are decoded into registers, once for all rows.

A strip is one vector of columns wide, and one run of blocks deep. The loop has the axes
`[run, strip, row, half, column]`. Its innermost axis becomes a single vector, so LLVM hoists the
decoding out of the loop over the rows, and leaves one multiply-add for each vector of weights.

LLVM gives a loop as many lanes as 256 bits hold of the widest type that it loads or stores. So
floats go in and out as two 16-bit halves, and the arithmetic in between gets 512 bits.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.codes.formats import TableFormat
from jaxq.kernels.budget import Slab
from jaxq.kernels.fields import aligned
from jaxq.kernels.loops import Index, cut, in_pieces, own_loop, paste
from jaxq.kernels.sums import add
from jaxq.kernels.tiles import plain
from jaxq.kernels.tiles.plain import VECTOR
from jaxq.tensors.tensor import QuantizedTensor

# With fewer, other kernels end before a second thread wakes. Tables take them longer to decode.
_FEWEST_WEIGHTS, _FEWEST_TABLE_WEIGHTS = 150_000, 70_000


def fits_strips(q: QuantizedTensor) -> bool:
    """A long table is read from memory, in floats, and a short block is too little for a run."""
    is_table = isinstance(q.layout.format, TableFormat)
    if q.size < (_FEWEST_TABLE_WEIGHTS if is_table else _FEWEST_WEIGHTS):
        return False
    is_long = is_table and q.layout.format.bits > 5
    return q.shape[1] >= VECTOR and q.layout.block_size >= 8 and not is_long


def by_strips(x: jax.Array, q: QuantizedTensor, slab: Slab) -> jax.Array:
    """`x @ q` in x's dtype."""
    rows, columns, runs = len(x), q.shape[1], q.layout.blocks // slab.span
    x_runs = plain.padded(x, q.layout).reshape(rows, runs, -1)
    grids = jax.tree.map(_narrowed, (q.grid, q.super_grid))

    def fill(out: jax.Array, column: Index, size: int) -> jax.Array:
        def add_slab(total: jax.Array, first: Index, count: int) -> jax.Array:
            # The last slab may overlap the one before it.
            is_new = first + jnp.arange(count) >= -(-first // count) * count
            piece = jnp.where(is_new[:, None], cut(x_runs, first, count, 1), 0).swapaxes(0, 1)
            loop = functools.partial(_partial_sums, size=size)
            return own_loop(_added, total, own_loop(loop, piece, q, grids, first, column))

        zeros = jnp.zeros_like(x, jnp.float32, (size // VECTOR, rows, VECTOR))
        total = in_pieces(add_slab, zeros if runs > slab.runs else jnp.float32(0), runs, slab.runs)
        return paste(out, total.swapaxes(0, 1).reshape(rows, size), 0, column)

    most = min(slab.columns, columns) // VECTOR * VECTOR
    return in_pieces(fill, plain.empty_result(x, columns), columns, most, VECTOR)


def _partial_sums(
    x: jax.Array, q: QuantizedTensor, grids: Any, first: Index, column: Index, size: int
) -> jax.Array:
    """`x`, as `[run, row, member]`, times `size` columns of those runs of `q`, in halves."""
    layout, (runs, rows, members) = q.layout, x.shape
    span = members // layout.block_size
    half = lax.broadcasted_iota(jnp.uint32, (runs, size // VECTOR, rows, 2, VECTOR), 3)

    def line(array: jax.Array, index: int, share: int) -> jax.Array:
        """The bits of line `index` of each run, where `share` lines on end are stored as one.

        `array` is cut before anything else is done to it. XLA would make a function of a step that
        several cuts have in common, and LLVM would no longer know that the loop's arrays are apart.
        """
        if len(array) == 1:
            lines = cut(array, column, size, 1)
        elif share > 1:
            stored = ((first + jnp.arange(runs)) * span + index) // share
            lines = cut(array, column, size, 1).at[stored].get(mode="clip")
        else:
            by_run = array.reshape(layout.blocks // span, -1, array.shape[1])
            start = [jnp.int32(place) for place in (first, index, column)]
            shape = runs, 1, min(size, array.shape[1])
            lines = lax.dynamic_slice(by_run, start, shape, allow_negative_indices=False)[:, 0]
        bits = jnp.broadcast_to(lines.view(_unsigned(lines.dtype)), (runs, size))
        return bits.reshape(runs, -1, 1, 1, VECTOR).astype(jnp.uint32)

    zero = ((line(q.words, 0, 1) | half) & 1) >> 1  # As in `blocks.each_word`.
    each = (_weights(q, grids, block, lambda *at: line(*at) | zero) for block in range(span))
    weights = [weight for block in each for weight in block]
    total = add([weight * x[:, None, :, i, None, None] for i, weight in enumerate(weights)])
    return (total.view(jnp.uint32) >> 16 * (half | zero)).astype(jnp.uint16)


def _weights(
    q: QuantizedTensor, grids: Any, block: int, line: Callable[[jax.Array, int, int], jax.Array]
) -> list[jax.Array]:
    """The float32 weights of one block of each run, member by member."""
    layout, count = q.layout, len(q.words) // q.layout.blocks

    def read(share: int, like: jax.Array, parts: list[jax.Array]) -> jax.Array:
        return _widened([line(part, block, share) for part in parts], like.dtype)

    shares = layout.group_blocks, layout.group_blocks * q.scaling.run
    levels = zip(shares, (q.grid, q.super_grid), grids, strict=True)
    own, shared = (jax.tree.map(functools.partial(read, n), *level) for n, *level in levels)
    grid = dataclasses.replace(q.scaling, run=1).widen(own, shared, -5)
    words = [line(q.words, block * count + index, 1) for index in range(count)]
    decode, mask = plain.decoder(jnp.float32, layout.format), (1 << layout.format.bits) - 1
    return [decode(jnp.int32(field & mask), grid) for field in aligned(words, layout, 0)]


def _added(total: jax.Array, sums: jax.Array) -> jax.Array:
    return total + add([_widened([run[:, :, 0], run[:, :, 1]], jnp.float32) for run in sums])


def _narrowed(x: jax.Array) -> list[jax.Array]:
    """`x` as arrays of 16 bits at most, its low bits first."""

    def part(shift: int, x: jax.Array) -> jax.Array:
        return (x.view(_unsigned(x.dtype)) >> shift).astype(jnp.uint16)

    shifts = range(0, 8 * x.itemsize, 16)
    return [own_loop(functools.partial(part, n), x) for n in shifts] if x.itemsize > 2 else [x]


def _widened(parts: Sequence[jax.Array], dtype: Any) -> jax.Array:
    """Undo `_narrowed`, given the bits of its arrays."""
    shifted = [part.astype(_unsigned(dtype)) << 16 * index for index, part in enumerate(parts)]
    return add(shifted).view(dtype)


def _unsigned(dtype: Any) -> Any:
    return jnp.dtype(f"uint{8 * jnp.dtype(dtype).itemsize}")
