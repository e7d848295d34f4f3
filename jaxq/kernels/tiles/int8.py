"""Many rows with int8 activations on a CPU: the library's int8 dot, on tiles of any format.

That dot allows one step for each row of x and each column of the tile. So x's outliers are
multiplied apart, and weights with several groups are rounded again, to their column's step. A row
that would lose too much by that is done again in float32.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.codes.rounding import TINY
from jaxq.kernels.loops import Index, cut, in_pieces, paste
from jaxq.kernels.sums import add
from jaxq.kernels.tiles import plain
from jaxq.kernels.tiles.int8_weights import Int8Tile, dither, group_factors, int8_tile
from jaxq.kernels.tiles.outliers import Rounded, round_rows
from jaxq.kernels.tiles.plain import Tiling
from jaxq.tensors.tensor import QuantizedTensor

# Sums of this many products of two int8 codes cannot overflow int32.
LONGEST_DEPTH = (1 << 17) - 1
# The error that rounding may add to a row of the result, relative to its norm.
_TOLERANCE = 0.019
# How many lines stand for a tile.
_SAMPLE_LINES = 32
_RMS_PER_MEAN = 1.25  # For Gaussian weights.
_ROWS_AT_ONCE = 32
_OUTLIERS_AT_ONCE = 32


def int8_tiles(x: jax.Array, q: QuantizedTensor, tiling: Tiling, fallback: Tiling) -> jax.Array:
    """`x @ q` in x's dtype, where groups run along the contracted axis."""
    layout, factors = q.layout, group_factors(q)
    by_place = 1 if factors is None else jnp.repeat(factors, layout.padded_group_size)[None]

    def round_piece(piece: jax.Array) -> tuple[Rounded, jax.Array]:
        """Also gives what multiplies a tile's offset, or else its dither."""
        piece = plain.padded(piece, layout) * by_place
        weights = 1 if factors is None else dither(piece.shape[1])[None]
        return round_rows(piece), (piece * weights).sum(1, keepdims=True)

    def fill_rows(out: jax.Array, row: Index, rows: int) -> jax.Array:
        rounded, sums = _map_rows(round_piece, x, row, rows)

        def fill_tile(out: jax.Array, start: Index, size: int) -> jax.Array:
            def in_float(chosen: jax.Array) -> jax.Array:
                columns = plain.cut_columns(q, start, size)
                return plain.by_columns(x[row + chosen].astype(jnp.float32), columns, fallback)

            tile = int8_tile(q, factors, start, size)
            product = _product(rounded, tile.codes, math.gcd(layout.blocks, tiling.parts))
            if tile.offset is None:
                product = (product - sums) * tile.step
            else:
                product = product * tile.step + sums * tile.offset
            product = _redo(product, _is_accurate(product, rounded, tile), in_float)
            return paste(out, product, row, start)

        return in_pieces(fill_tile, out, q.shape[1], tiling.size, plain.VECTOR)

    return in_pieces(fill_rows, plain.empty_result(x, q.shape[1]), len(x), tiling.rows)


def _map_rows(function: Callable[[jax.Array], Any], x: jax.Array, first: Index, rows: int) -> Any:
    """`function` of some rows of x, a few at a time so that its temporaries stay in the cache."""

    def fill(results: Any, start: Index, size: int) -> Any:
        piece = function(cut(x, first + start, size, 0))
        return jax.tree.map(lambda out, part: paste(out, part, start, 0), results, piece)

    shapes = jax.eval_shape(lambda x: function(x[:rows]), x)
    empty = jax.tree.map(lambda like: jnp.zeros_like(x, like.dtype, like.shape), shapes)
    return in_pieces(fill, empty, rows, _ROWS_AT_ONCE)


def _product(x: Rounded, codes: jax.Array, parts: int) -> jax.Array:
    pair = jnp.stack(jnp.split(x.codes, parts, 1)), codes.reshape(parts, -1, codes.shape[1])
    total = add(list(jnp.matmul(*pair, preferred_element_type=jnp.int32))) * x.step
    count = min(x.places.shape[1], _OUTLIERS_AT_ONCE)

    def line(places: jax.Array) -> jax.Array:
        picked = codes.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return picked.astype(jnp.float32)

    def add_outliers(index: Index, total: jax.Array) -> jax.Array:
        pair = (cut(array, index * count, count, 1) for array in (x.places, x.outliers))
        places, outliers = lax.optimization_barrier(tuple(pair))
        return total + add([line(places[:, i]) * outliers[:, i, None] for i in range(count)])

    return lax.fori_loop(0, x.places.shape[1] // count, add_outliers, total)


def _is_accurate(product: jax.Array, x: Rounded, tile: Int8Tile) -> jax.Array:
    """Whether the error to expect in each row of `product` is small beside that row."""
    depth = len(tile.codes)
    # Unlike a mean of squares, a mean magnitude is not swayed by one large line in the sample.
    sample = jnp.abs(tile.codes[:: depth // _SAMPLE_LINES | 1].astype(jnp.float32))
    code_rms = _RMS_PER_MEAN * sample.mean(0, keepdims=True)
    # In these units, squares neither overflow nor vanish.
    x_unit, unit = (1 / jnp.maximum(size, TINY) for size in (x.rms, jnp.abs(tile.step).max()))
    squared_steps = jnp.square(x.step * x_unit) * jnp.square(tile.step * unit * code_rms).sum()
    if tile.offset is None:
        squared_steps += (x.rms > 0) * jnp.square(tile.step * unit).sum()
    power = jnp.square(product * x_unit * unit).sum(1, keepdims=True)
    return (depth * squared_steps / 12 <= _TOLERANCE**2 * power)[:, 0]


def _redo(
    product: jax.Array, fine: jax.Array, rows_of: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """`product`, with each row that is not `fine` replaced by `rows_of(indices)`."""

    def replace_some(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        product, fine = state
        _, chosen = lax.top_k(jnp.float32(~fine), min(_ROWS_AT_ONCE, len(fine)))
        values = jnp.where(fine[chosen, None], product[chosen], rows_of(chosen))
        return product.at[chosen].set(values), fine.at[chosen].set(True)

    return lax.while_loop(lambda state: ~state[1].all(), replace_some, (product, fine))[0]
