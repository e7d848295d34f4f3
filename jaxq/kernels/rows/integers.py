"""A few rows on a CPU, in integers: a shift, a multiply and an add for each vector of codes.

It serves formats whose values are evenly spaced. One loop forms each block's total of
`code * (field - middle)`, and a second one scales the totals. Next to float32 values in one loop,
16-bit lanes would fill only half of each vector.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.codes.rounding import TINY, from_bits, magnitude_bits
from jaxq.kernels.fields import (
    aligned,
    centred_ladder,
    find_pieces,
    high_half,
    middle_field,
)
from jaxq.kernels.loops import own_loop
from jaxq.kernels.rows import blocks
from jaxq.kernels.sums import STREAMS, add, fold, sum_leading
from jaxq.tensors.grid import Grid
from jaxq.tensors.layout import Layout
from jaxq.tensors.tensor import QuantizedTensor

_INT16_MAX = (1 << 15) - 1
# With wider fields, exact products would leave x too little of a 16-bit lane.
_MOST_EXACT_BITS = 6


def fits_rounded_rows(q: QuantizedTensor) -> bool:
    """Under a scale that all columns share, codes may be too small for `_high_totals`."""
    format = q.layout.format
    wide_enough = format.bits <= _MOST_EXACT_BITS or q.grid.scale.shape[-1] == q.shape[-1]
    return format.ladder is not None and wide_enough


def rounded_rows(x: jax.Array, q: QuantizedTensor) -> jax.Array:
    """`x @ q` in float32, with each block of x rounded to integers.

    The step comes from the block's mean magnitude, not its largest. The block's total then has the
    whole 16-bit lane, and an outlier costs its neighbours little precision.
    """
    layout = q.layout
    members = blocks.by_member(x.astype(jnp.float32), layout)
    exact = layout.format.bits <= _MOST_EXACT_BITS
    # Rounding may add half a step to each code, and a whole one to each high half.
    if exact:
        mean_code = int(_INT16_MAX / (layout.block_size * middle_field(layout.format)) - 0.5)
    else:
        mean_code = int(2 * _INT16_MAX / layout.block_size - 2.5)
    # Magnitudes that were flushed out of the mean must not count as steps.
    smallest = 2 * layout.block_size * TINY
    steps = jnp.maximum(blocks.mean_magnitude(members) * np.float32(1 / mean_code), smallest)
    if not exact:
        largest = from_bits(fold(jnp.maximum, [magnitude_bits(m) for m in members]))
        steps = jnp.maximum(steps, largest[None] * np.float32(1 / _INT16_MAX))
    return _scaled_rows(jnp.round(members * (1 / steps)), steps, q, exact)


def fits_coded_rows(layout: Layout, largest_code: int) -> bool:
    largest_total = layout.block_size * largest_code * middle_field(layout.format)
    return layout.format.ladder is not None and layout.block_size >= 8 and largest_total <= 1 << 15


def coded_rows(codes: jax.Array, q: QuantizedTensor, scales: jax.Array) -> jax.Array:
    """`x @ q` in float32, where x is signed `codes` with a scale for each of q's groups."""
    steps = jnp.repeat(scales, q.layout.group_blocks, 1).reshape(1, -1)
    # The total of the two lowest codes is 2**15, which fits only when negated.
    return _scaled_rows(-blocks.by_member(codes, q.layout), -steps, q, exact=True)


def _scaled_rows(codes: jax.Array, steps: jax.Array, q: QuantizedTensor, exact: bool) -> jax.Array:
    """`(codes * steps) @ q` in float32, for operands in the order of `blocks.by_member`."""
    layout = q.layout
    base, rung = centred_ladder(layout.format)
    codes = lax.optimization_barrier(codes.astype(jnp.int32))
    totals = _exact_totals(codes, q, jnp.int16) if exact else _high_totals(codes, q)
    unit = rung if exact else rung << layout.format.bits

    def arrange(q: QuantizedTensor, totals: jax.Array, *members: jax.Array) -> Any:
        return totals, *(blocks.for_loop(array, layout) for array in members)

    def scaled(run: list[Any], grid: Grid) -> jax.Array:
        total = add([total.astype(jnp.float32) * step for total, step, _ in run])
        return blocks.scale_sums(total, add([x_sum for *_, x_sum in run]), base, grid)

    inputs = totals, steps * unit, steps * add(list(codes))[None]
    return blocks.sum_groups(scaled, arrange, inputs, q, STREAMS)


def int32_rows(codes: jax.Array, q: QuantizedTensor) -> jax.Array:
    """`codes @ (fields - middle)`, modulo 2**32."""
    totals = _exact_totals(blocks.by_member(codes.astype(jnp.int32), q.layout), q, jnp.int32)
    return sum_leading(totals.reshape(-1, *totals.shape[-2:]))


def rounded_row_bytes(q: QuantizedTensor) -> int:
    """The temporary memory that each row of x costs: 16-bit totals, and their partial sums."""
    totals = q.layout.blocks * q.shape[-1]
    return 2 * totals + blocks.row_bytes(q, STREAMS)


def int32_row_bytes(q: QuantizedTensor) -> int:
    return blocks.row_bytes(q, 1)


def _exact_totals(codes: jax.Array, q: QuantizedTensor, lane: Any) -> jax.Array:
    """Sums wrap around on the way, which is harmless as long as the total fits `lane`."""
    pieces = find_pieces(q.layout)
    # A shifted word still holds the pieces above the one that we want. Their own multipliers make
    # up for that, which saves a mask.
    below = [pieces[0], *pieces[:-1]]
    excess = [bool(p.bit) << low.shift + low.width for low, p in zip(below, pieces, strict=True)]
    multipliers = blocks.mix(codes, [p.member for p in pieces], [1 << p.shift for p in pieces])
    multipliers -= blocks.mix(codes, [low.member for low in below], excess)
    centre = middle_field(q.layout.format) * add(list(codes))[None]

    def total(words: list[jax.Array], multipliers: list[jax.Array], centre: Any) -> jax.Array:
        pairs = zip(pieces, multipliers, strict=True)
        return add([(words[p.word] >> p.bit) * m for p, m in pairs]) - centre[0]

    return _each_block(total, q, lane, multipliers, centre)


def _high_totals(codes: jax.Array, q: QuantizedTensor) -> jax.Array:
    """The totals over `2**bits`: each field is moved to the top, and a product keeps its high half.

    That adds a tenth of the error that the weights have from their own rounding.
    """
    layout, bits = q.layout, q.layout.format.bits
    middles = [0] * (layout.block_size * bits // layout.word_bits)
    for piece in find_pieces(layout):
        middles[piece.word] |= (piece.shift + piece.width == bits) << piece.bit + piece.width - 1

    def total(words: list[jax.Array], multipliers: list[jax.Array]) -> jax.Array:
        signed = [word ^ np.uint16(middle) for word, middle in zip(words, middles, strict=True)]
        fields = aligned(signed, layout, 16 - bits)
        tops = (field.astype(jnp.int16) & -(1 << 16 - bits) for field in fields)
        products = [
            high_half(top, multiplier.astype(jnp.int16))
            for top, multiplier in zip(tops, multipliers, strict=True)
        ]
        return add([-p if index % 2 else p for index, p in enumerate(products)])

    # Each product rounds down. With every other one negated twice, that cancels.
    signs = (-1) ** np.arange(layout.block_size, dtype=np.int32)[:, None]
    return _each_block(total, q, jnp.int16, codes * signs)


def _each_block(
    total: Callable[..., jax.Array], q: QuantizedTensor, lane: Any, *inputs: jax.Array
) -> jax.Array:
    """`total(words, *inputs)` for each block, in a loop whose operands are all of one width."""
    unsigned = jnp.dtype(f"u{jnp.dtype(lane).name}")

    def loop(words: jax.Array, *inputs: jax.Array) -> jax.Array:
        members = [blocks.unstack(blocks.for_loop(array, q.layout)) for array in inputs]
        return total(blocks.each_word(words, members[0][0], unsigned), *members).astype(lane)

    return own_loop(loop, blocks.block_words(q), *(array.astype(unsigned) for array in inputs))
