"""A few rows on a CPU: unpack and multiply in one loop, which XLA vectorizes along N.

XLA never fuses unpacking into a dot, and leaves a fused reduction scalar. It does vectorize an
elementwise expression. So each block of codes is unrolled in Python into one partial sum, and the
partial sums are added afterwards.

Arrays here have the axes `[group, block, member, row, column]`, with size 1 where they broadcast.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats import IntFormat
from jaxq.grid import Grid, apply_grid, field_values
from jaxq.kernels.activations import INT8_MAX, split_blocks, to_int8
from jaxq.kernels.loops import own_loop
from jaxq.layout import Layout
from jaxq.tensor import QuantizedTensor

# Independent sums in flight, to cover the latency of a fused multiply-add.
_ACCUMULATORS = 8
# The most slices that one loop adds up. From 16 on, they evict each other from the cache.
_STREAMS = 15


def float_rows(x: jax.Array, q: QuantizedTensor) -> jax.Array:
    """`x @ q` in float32."""
    layout, format = q.layout, q.layout.format
    x = _rows_last(split_blocks(x.astype(jnp.float32), layout))
    span = _float_span(q)

    def exact(x: jax.Array, words: jax.Array, grid: Grid) -> jax.Array:
        fields = _fields(words, layout, jnp.int32)
        return _sum_products([apply_grid(field_values(f, format), grid) for f in fields], x)

    if not (isinstance(format, IntFormat) and format.bits in (1, 2, 4)):
        return _sum_blocks(exact, (x, *_blocks(q)), span)

    # Each field is one mask away, and its shift moves into x. The top field goes without a mask:
    # the other multipliers cancel the lower fields that come along with it.
    places = format.bits * np.arange(layout.word_bits // format.bits)
    by_field = _by_field(x, layout) * np.float32(0.5**places).reshape(1, 1, -1, 1, 1, 1)
    is_top = (places == places[-1]).reshape(1, 1, -1, 1, 1, 1)
    multipliers = jnp.where(is_top, by_field, by_field - by_field[:, :, -1:]).reshape(x.shape)

    def masked(x: jax.Array, sums: jax.Array, words: jax.Array, grid: Grid) -> jax.Array:
        masks = [(1 << format.bits) - 1 << int(place) for place in places[:-1]]
        whole = _members(words, jnp.int32)
        fields = [word & mask for mask in masks for word in whole]
        operands = [operand.astype(jnp.float32) for operand in fields + whole]
        return _scale_sums(_sum_products(operands, x), sums, format.min, grid)

    return _sum_blocks(masked, (multipliers, x.sum(2, keepdims=True), *_blocks(q)), span)


def int8_rows(x: jax.Array, q: QuantizedTensor) -> jax.Array:
    """`x @ q` in float32 for an integer format, with each block of x rounded to int8."""
    layout, bits = q.layout, q.layout.format.bits
    codes, steps = map(_rows_last, to_int8(split_blocks(x, layout)))
    sums = codes.sum(2, keepdims=True, dtype=jnp.int32)
    # Sums wrap around, which is harmless as long as the total, centred on the middle code, fits.
    middle = 1 << bits - 1
    narrow = layout.block_size * middle * INT8_MAX < 1 << 15
    lane, signed_lane = (jnp.uint16, jnp.int16) if narrow else (jnp.uint32, jnp.int32)

    straddles = layout.word_bits % bits != 0
    if not straddles:
        # Field j is (word >> j * bits) - 2**bits * (word >> (j + 1) * bits). Moving that
        # subtraction into x leaves a shift, a multiply and an add for each field, with no mask.
        by_field = _by_field(codes, layout)
        before = jnp.pad(by_field[:, :, :-1], [(0, 0)] * 2 + [(1, 0)] + [(0, 0)] * 3)
        codes = (by_field - (before << bits)).reshape(codes.shape)

    def integer_sums(codes: jax.Array, sums: jax.Array, words: jax.Array) -> jax.Array:
        if straddles:
            operands = _fields(words, layout, lane)
        else:
            whole = _members(words, lane)
            operands = [word >> bit for bit in range(0, layout.word_bits, bits) for word in whole]
        return (_sum_products(operands, codes) - (middle * sums).astype(lane)).astype(signed_lane)

    # Next to float32 values in one loop, 16-bit lanes would fill only half of each vector.
    words, grid = _blocks(q)
    totals = own_loop(integer_sums, codes.astype(lane), sums, words)

    def scaled(totals: jax.Array, sums: jax.Array, steps: jax.Array, grid: Grid) -> jax.Array:
        totals, sums = totals.astype(jnp.float32), sums.astype(jnp.float32)
        return _scale_sums(totals, sums, q.layout.format.min + middle, grid) * steps

    return _sum_blocks(scaled, (totals, sums, steps, grid), _STREAMS)


def row_bytes(q: QuantizedTensor, int8: bool) -> int:
    """The temporary memory that each row of x costs."""
    layout, columns = q.layout, q.shape[-1]
    blocks = layout.groups * layout.group_blocks
    shape = (layout.groups, layout.group_blocks)
    outer, inner = _spans(shape, _STREAMS if int8 else _float_span(q))
    totals = (2 if layout.format.bits <= 4 else 4) * blocks if int8 else 0
    return columns * (totals + 5 * blocks // (outer * inner)) + 8 * layout.length


def _float_span(q: QuantizedTensor) -> int:
    """Blocks to a partial sum: fewer where rows of words would compete for one cache set."""
    aliased = q.shape[-1] % 1024 == 0 or q.layout.format.bits > 4
    return min((32 if aliased else 64) // q.layout.block_size, _STREAMS)


def _rows_last(x: jax.Array) -> jax.Array:
    return jnp.moveaxis(x, 0, -1)[..., None]


def _by_field(x: jax.Array, layout: Layout) -> jax.Array:
    """Split the member axis into a word's fields, and the block's words."""
    return x.reshape(*x.shape[:2], -1, layout.streams, *x.shape[3:])


def _blocks(q: QuantizedTensor) -> tuple[jax.Array, Grid]:
    layout = q.layout
    words = q.words.reshape(layout.groups, layout.group_blocks, -1, 1, q.words.shape[-1])
    return words, jax.tree.map(lambda part: part[:, None, None, None], q.grid)


def _members(x: jax.Array, dtype: Any) -> list[jax.Array]:
    return [lax.index_in_dim(x, index, x.ndim - 3).astype(dtype) for index in range(x.shape[-3])]


def _fields(words: jax.Array, layout: Layout, dtype: Any) -> list[jax.Array]:
    bits, members = layout.format.bits, _members(words, dtype)

    def field(index: int) -> jax.Array:
        word, shift = layout.locate(index)
        value = members[word] >> shift
        if shift + bits > layout.word_bits:
            value |= members[word + 1] << layout.word_bits - shift
        return value & (1 << bits) - 1

    return [field(index) for index in range(layout.block_size)]


def _add(terms: Sequence[jax.Array]) -> jax.Array:
    chains = [terms[start::_ACCUMULATORS] for start in range(min(_ACCUMULATORS, len(terms)))]
    add_up = functools.partial(functools.reduce, operator.add)
    return add_up(map(add_up, chains))


def _sum_products(operands: Sequence[jax.Array], x: jax.Array) -> jax.Array:
    return _add([a * b for a, b in zip(operands, _members(x, x.dtype), strict=True)])


def _scale_sums(totals: jax.Array, sums: jax.Array, base: float, grid: Grid) -> jax.Array:
    """From sums of `x * (code - base)` and of `x`, to sums of `x * weight`."""
    scale, zero_point, offset = jax.tree.map(lambda part: part.astype(jnp.float32), grid)
    if zero_point is not None:
        totals += (base - zero_point) * sums
    elif base:
        totals += base * sums
    return totals * scale if offset is None else totals * scale + offset * sums


def _spans(shape: Sequence[int], most: int) -> tuple[int, int]:
    """How many groups, and blocks of each, one partial sum covers: `most` blocks at most."""

    def divisor(size: int, limit: int) -> int:
        return next(n for n in range(limit, 0, -1) if size % n == 0)

    inner = divisor(shape[1], most)
    return divisor(shape[0], most // inner), inner


def _sum_blocks(term: Callable[..., jax.Array], inputs: tuple[Any, ...], span: int) -> jax.Array:
    """Add `term(*inputs)` over groups and blocks, `span` blocks to a partial sum."""
    outer, inner = _spans(inputs[0].shape, span)

    def split(x: jax.Array) -> jax.Array:
        blocks = min(inner, x.shape[1])  # A group's blocks share its grid.
        return x.reshape(-1, outer, x.shape[1] // blocks, blocks, *x.shape[2:])

    def partial_sums(inputs: Any) -> jax.Array:
        def pick(group: int, block: int) -> Any:
            # Without a reshape in between, XLA merges these slices with those of the members.
            chosen = jax.tree.map(lambda x: lax.index_in_dim(x, group, 1), inputs)
            return jax.tree.map(lambda x: lax.index_in_dim(x, block % x.shape[3], 3), chosen)

        return _add([term(*pick(*index)) for index in np.ndindex(outer, inner)])

    partial = own_loop(partial_sums, jax.tree.map(split, inputs)).squeeze((1, 3))
    count, shape = partial.shape[0] * partial.shape[1], partial.shape[-2:]
    if count <= _STREAMS:
        return _add(list(partial.reshape(count, *shape)))
    if _spans(partial.shape, _STREAMS) != (1, 1):
        return _sum_blocks(lambda x: x, (partial,), _STREAMS)
    return (jnp.ones(count, jnp.float32) @ partial.reshape(count, -1)).reshape(shape)
