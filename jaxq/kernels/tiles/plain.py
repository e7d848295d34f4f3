"""Tiles that round nothing.

For float x, a tile holds the float32 weights. For int8 x, it holds each field less the middle one,
and the product is in int32.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.codes import minifloat
from jaxq.codes.formats import FloatFormat, Format
from jaxq.kernels.fields import middle_field, split_blocks
from jaxq.kernels.loops import Index, cut, in_pieces, own_loop, paste
from jaxq.support.fences import FUSES_THROUGH_BARRIERS
from jaxq.tensors.grid import Grid, apply_grid, field_values
from jaxq.tensors.layout import Layout
from jaxq.tensors.tensor import QuantizedTensor, plain_grid

# From int32 fields and their grid to the entries of a tile.
Decode = Callable[[jax.Array, Grid], jax.Array]

VECTOR = 16
# With this few rows, moving a tile between two cores' caches costs as much as multiplying it.
FEW_ROWS = 32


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


def by_columns(x: jax.Array, q: QuantizedTensor, tiling: Tiling) -> jax.Array:
    """`x @ q` where groups run along the contracted axis."""
    layout, width = q.layout, q.shape[-1]
    parts = math.gcd(layout.blocks, tiling.parts)

    def in_parts(x: jax.Array, parts: int) -> jax.Array:
        return jnp.stack(jnp.split(padded(x, layout), parts, axis=1))

    def product(x_parts: jax.Array, q: QuantizedTensor, start: Index, size: int) -> jax.Array:
        decode = decoder(x.dtype, layout.format)
        tile = column_tile(q, column_grid(q, start, size), start, size, decode)
        products = multiply(jnp.matmul, x_parts, tile.reshape(len(x_parts), -1, size), tiling)
        return functools.reduce(jnp.add, products)

    in_halves = tiling.size < width <= 2 * tiling.size and len(x) <= 4 * tiling.rows
    # Halves need no loop, and XLA fuses their concatenation into what reads it. But only a barrier
    # keeps them from being in floats at the same time.
    if in_halves and not FUSES_THROUGH_BARRIERS:
        middle = min(-(-width // (2 * VECTOR)) * VECTOR, tiling.size)
        x_parts = in_parts(x, parts if len(x) <= FEW_ROWS else 1)
        first, q = lax.optimization_barrier((product(x_parts, q, 0, middle), q))
        second = product(x_parts, q, middle, width - middle)
        return jnp.concatenate([first, second], axis=1).astype(result_dtype(x.dtype))

    def fill_rows(out: jax.Array, row: Index, rows: int) -> jax.Array:
        x_parts = in_parts(cut(x, row, rows, 0), parts)

        def fill_tile(out: jax.Array, start: Index, size: int) -> jax.Array:
            return paste(out, product(x_parts, q, start, size), row, start)

        return in_pieces(fill_tile, out, width, tiling.size, VECTOR)

    return in_pieces(fill_rows, empty_result(x, width), len(x), tiling.rows)


def by_depth(x: jax.Array, q: QuantizedTensor, tiling: Tiling) -> jax.Array:
    """Like `by_columns`, for a matrix too narrow to cut that way: tiles' products are added up."""
    layout = q.layout
    block, blocks = layout.block_size, layout.blocks
    count = min(max(tiling.size // block, 1), blocks)
    # Taken from x a tile at a time, unless padding calls for a copy.
    as_stored = x if blocks * block == layout.length else padded(x, layout)

    def product(start: Index, count: int) -> jax.Array:
        piece = cut(as_stored, start * block, count * block, 1)
        return multiply(
            jnp.matmul, piece, block_tile(q, start, count, decoder(x.dtype, layout.format)), tiling
        )

    whole = (blocks - 1) // count
    step = jax.checkpoint(lambda index, total: total + product(index * count, count))
    last = product(whole * count, blocks - whole * count)
    return lax.fori_loop(0, whole, step, last).astype(result_dtype(x.dtype))


def result_dtype(dtype: Any) -> Any:
    return jnp.dtype(jnp.int32) if dtype == jnp.int8 else dtype


def empty_result(x: jax.Array, columns: int) -> jax.Array:
    """To be overwritten. XLA would share zeros, or `lax.empty`, between layers and copy them."""
    return jnp.full_like(x, x[0, 0], result_dtype(x.dtype), (len(x), columns))


def zero_result(x: jax.Array, columns: int) -> jax.Array:
    return jnp.zeros_like(x, result_dtype(x.dtype), (len(x), columns))


def decoder(dtype: Any, format: Format) -> Decode:
    """How to fill a tile for x of `dtype`."""
    if dtype == jnp.int8:
        return lambda fields, _: (fields - middle_field(format)).astype(jnp.int8)
    return lambda fields, grid: apply_grid(_values(fields, format), grid)


def _values(fields: jax.Array, format: Format) -> jax.Array:
    anywhere = functools.partial(field_values, format=format)
    if not (isinstance(format, FloatFormat) and minifloat.fits_float16(format)):
        return anywhere(fields)

    def on_cpu(fields: jax.Array) -> jax.Array:
        tops = fields.astype(jnp.int16) << 16 - format.bits
        return minifloat.through_float16(tops, format) * 2.0 ** (15 - format.bias)

    return lax.platform_dependent(fields, cpu=on_cpu, default=anywhere)


def padded(x: jax.Array, layout: Layout) -> jax.Array:
    """`x` with zeros where the weights are padded."""
    return split_blocks(widened(x), layout).reshape(len(x), -1)


def cut_columns(q: QuantizedTensor, start: Index, size: int) -> QuantizedTensor:
    return jax.tree.map(lambda leaf: cut(leaf, start, size, -1), q)


def column_grid(q: QuantizedTensor, start: Index, size: int) -> Grid:
    """The float32 grid of some columns."""
    q, start = lax.optimization_barrier((q, start))  # Or XLA would decode it all ahead of the loop.
    return plain_grid(cut_columns(q, start, size))


def column_tile(
    q: QuantizedTensor, grid: Grid, start: Index, size: int, decode: Decode
) -> jax.Array:
    """`[K, size]`, with the padding of the blocks. `grid` is that of these columns."""
    layout = q.layout

    def values(words: jax.Array, grid: Grid, start: Index) -> jax.Array:
        groups = cut(words, start, size, 1).reshape(layout.groups, layout.group_words, size)
        return decode(unpack(groups, layout), jax.tree.map(lambda part: part[:, None], grid))

    return own_loop(values, q.words, grid, start).reshape(-1, size)


def block_tile(q: QuantizedTensor, start: Index, count: int, decode: Decode) -> jax.Array:
    """A tile of `count` blocks, in the stored orientation."""
    words, grid = cut_blocks(q, start, count)
    tile = own_loop(lambda words, grid: decode(unpack(words, q.layout), grid), words, grid)
    return tile.reshape(-1, words.shape[-1])


def cut_blocks(q: QuantizedTensor, start: Index, count: int) -> tuple[jax.Array, Grid]:
    layout, width = q.layout, q.words.shape[-1]
    words = cut(q.words.reshape(layout.blocks, -1, width), start, count, 0)
    groups = (start + jnp.arange(count)) // layout.group_blocks
    # Tied to the loop's index, or XLA would decode all the scales ahead of the loop.
    q, groups = lax.optimization_barrier((q, groups))
    return words, jax.tree.map(lambda part: part[groups, None], plain_grid(q))


def unpack(words: jax.Array, layout: Layout) -> jax.Array:
    """`[run of blocks, word, column]` as int32 fields, padding included."""
    runs, count, width = words.shape
    members = lax.iota(jnp.uint32, runs * count * layout.word_bits // layout.format.bits)
    return layout.take(words.reshape(-1, width), 0, members).reshape(runs, -1, width)


def widened(x: jax.Array) -> jax.Array:
    return x if x.dtype == jnp.int8 else x.astype(jnp.float32)


def multiply(
    product: Callable[..., jax.Array], a: jax.Array, b: jax.Array, tiling: Tiling
) -> jax.Array:
    a, b = widened(a), widened(b)
    dtype = result_dtype(a.dtype)
    if tiling.precision == lax.Precision.HIGHEST and any(size % 16 for size in b.shape[-2:]):
        # Accelerators ask for this precision. On a GPU, JAX 0.11.2 doubles the result of some
        # ragged int8 products, such as [5, 70] @ [70, 3].
        a, b = a.astype(dtype), b.astype(dtype)
    return product(a, b, precision=tiling.precision, preferred_element_type=dtype)
