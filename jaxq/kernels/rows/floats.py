"""A few rows on a CPU, in float32: each weight is decoded in a register, and multiplied there."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.codes.formats import FloatFormat, Format
from jaxq.codes.minifloat import fits_float16, through_float16
from jaxq.codes.packing import resize
from jaxq.codes.rounding import as_bits, from_bits
from jaxq.kernels import budget
from jaxq.kernels.fields import Piece, aligned, centred_ladder, find_pieces, middle_field
from jaxq.kernels.rows import blocks
from jaxq.kernels.sums import STREAMS, add
from jaxq.tensors.grid import Grid, code_nearest_zero, field_values
from jaxq.tensors.layout import Layout
from jaxq.tensors.tensor import QuantizedTensor

_EXPONENT_MASK, _TWO_TO_23 = 0x7F800000, 0x4B000000


class _Decoder(NamedTuple):
    """A way to form a block's sum of `x * (value - base)`.

    Attributes:
        prepare: From x's members to multipliers, which take on whatever is linear in decoding.
        operands: From a block's words, as `lane`, and the field whose value is `base`, to a
            float32 operand for each multiplier.
    """

    prepare: Callable[[jax.Array], jax.Array]
    operands: Callable[[list[jax.Array], Any], list[jax.Array]]
    lane: Any = jnp.int32


def float_rows(x: jax.Array, q: QuantizedTensor) -> jax.Array:
    """`x @ q` in float32."""
    layout, format, decoder = q.layout, q.layout.format, _decoder(q.layout)
    together = min(len(x), 2)
    count = -(-len(x) // together)
    members = blocks.by_member(resize(x.astype(jnp.float32), count * together, 0), layout)
    # A power of two brings each block near 1, so that no multiplier underflows.
    steps = from_bits(as_bits(blocks.mean_magnitude(members)) & _EXPONENT_MASK)
    steps = jnp.clip(steps, 2.0**-126, 2.0**126)
    # Another moves the range of the format's values into the scales, so that no sum overflows.
    unit = 1.0 if format.ladder else 2.0 ** _exponent(format)
    inputs = decoder.prepare(members * (1 / steps)) * (1 / unit), add(list(members))[None], steps

    def arrange(q: QuantizedTensor, *inputs: jax.Array) -> Any:
        rows = [jnp.split(blocks.for_loop(array, layout), together, -2) for array in inputs]
        return blocks.block_words(q), *rows

    def block_sums(middle: Any, words: jax.Array, multipliers: Any, _: Any, steps: Any) -> Any:
        operands = decoder.operands(blocks.each_word(words, steps[0], decoder.lane), middle)
        each = zip(operands, *map(blocks.unstack, multipliers), strict=True)
        total = add([blocks.join([value * m for m in row]) for value, *row in each])
        return [part * step for part, step in zip((total.real, total.imag), steps, strict=False)]

    def term(run: list[Any], grid: Grid) -> jax.Array:
        middle, base = _centre(format, grid)
        grid = grid._replace(scale=grid.scale * unit)
        totals = map(add, zip(*(block_sums(middle, *block) for block in run), strict=True))
        sums = map(add, zip(*(block[2] for block in run), strict=True))
        pairs = zip(totals, sums, strict=True)
        return blocks.join([blocks.scale_sums(*pair, base, grid) for pair in pairs])

    product = blocks.sum_groups(term, arrange, inputs, q, _span(q))
    return product if together == 1 else jnp.concatenate([product.real, product.imag])[: len(x)]


def float_row_bytes(q: QuantizedTensor) -> int:
    """The temporary memory that each row of x costs."""
    return blocks.row_bytes(q, _span(q))


def is_small_int8_by_channel(q: QuantizedTensor) -> bool:
    """Long sums then pay: one scale serves them, and short rows of words spread over the cache."""
    layout = q.layout
    is_int8 = layout.format.ladder is not None and layout.format.bits == 8
    return is_int8 and layout.groups == 1 and layout.blocks % 3 == 0 and budget.is_small(q)


def _span(q: QuantizedTensor) -> int:
    """Blocks to a partial sum: fewer where rows of words would compete for one cache set."""
    format = q.layout.format
    if is_small_int8_by_channel(q):
        return 3
    short = q.shape[-1] % 1024 == 0 or format.bits > 4 or format.ladder is None
    return min((32 if short else 64) // q.layout.block_size, STREAMS)


def _exponent(format: Format) -> int:
    """That of the largest value, within the range where multipliers can take its inverse."""
    return min(max(math.frexp(max(-format.min, format.max))[1], -64), 64)


def _centre(format: Format, grid: Grid) -> tuple[Any, Any]:
    """The field that sums are taken from, and its value."""
    if format.ladder is None:
        return 0, 0
    code = code_nearest_zero(grid, format) if format.bits == 8 else None
    if code is None:
        return middle_field(format), centred_ladder(format)[0]
    return (code - format.min).astype(jnp.int32), code


def _decoder(layout: Layout) -> _Decoder:
    format = layout.format
    if format.ladder is not None:
        return _masked(layout)
    if isinstance(format, FloatFormat) and fits_float16(format):
        return _through_float16(layout, format)

    def values(words: list[jax.Array], _: Any) -> list[jax.Array]:
        fields = (field & (1 << format.bits) - 1 for field in aligned(words, layout, 0))
        return [field_values(field, format) for field in fields]

    return _Decoder(lambda members: members, values)


def _masked(layout: Layout) -> _Decoder:
    """Evenly spaced values. Each piece is masked where it lies, and its shift moves into x."""
    pieces, (_, rung) = find_pieces(layout), centred_ladder(layout.format)
    last = {piece.word: piece for piece in pieces}

    def multipliers(members: jax.Array, pieces: list[Piece]) -> jax.Array:
        factors = [rung * 2.0 ** (piece.shift - piece.bit) for piece in pieces]
        return blocks.mix(members, [piece.member for piece in pieces], factors)

    def prepare(members: jax.Array) -> jax.Array:
        # A word's last piece goes without a mask. The other multipliers cancel what comes with it.
        own = multipliers(members, pieces)
        is_last = np.array([[piece is last[piece.word]] for piece in pieces])
        return jnp.where(is_last, own, own - multipliers(members, [last[p.word] for p in pieces]))

    def operand(word: jax.Array, piece: Piece, middle: Any) -> jax.Array:
        # Under the exponent of 2**23, bits are a whole number. A subtraction converts and centres.
        word |= _TWO_TO_23
        if piece is last[piece.word]:
            kept = [other for other in pieces if other.word == piece.word]
        else:
            kept, word = [piece], word & ((1 << piece.width) - 1 << piece.bit | _TWO_TO_23)
        centre = sum((middle >> p.shift & (1 << p.width) - 1) << p.bit for p in kept)
        return from_bits(word) - (centre + np.float32(2**23))

    return _Decoder(
        prepare, lambda words, middle: [operand(words[p.word], p, middle) for p in pieces]
    )


def _through_float16(layout: Layout, format: FloatFormat) -> _Decoder:
    """Small floats. The difference from float16's bias moves into x."""

    def values(words: list[jax.Array], _: Any) -> list[jax.Array]:
        return [through_float16(top, format) for top in aligned(words, layout, 16 - format.bits)]

    factor = np.float32(2.0 ** (15 - format.bias))
    return _Decoder(lambda members: members * factor, values, jnp.uint16)
