"""Many rows with int8 activations on a CPU: the library's int8 dot, on tiles of any format.

That dot allows one step for each row of x and each column of the tile. So x's outliers are
multiplied apart, and weights with several groups are rounded again, to their column's step. A row
that would lose too much by that is done again in float32.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats import Format
from jaxq.grid import Grid, apply_grid, field_values
from jaxq.kernels import blocks, tiles
from jaxq.kernels.loops import Index, cut, in_pieces, paste
from jaxq.kernels.outliers import INT8_MAX, TINY, Rounded, round_rows, round_to_int8
from jaxq.kernels.tiles import Tiling
from jaxq.tensor import QuantizedTensor

# Sums of this many products of two int8 codes cannot overflow int32.
LONGEST_DEPTH = (1 << 17) - 1
# The error that rounding may add to a row of the result, relative to its norm.
_TOLERANCE = 0.019
# How many columns stand for a matrix, and how many lines for a tile.
_SAMPLE_COLUMNS, _SAMPLE_LINES = 256, 32
_RMS_PER_MEAN = 1.25  # For Gaussian weights. Heavier tails have more.
_FRACTION_BITS = 6
_ROWS_ROUNDED_AT_ONCE = 32
_OUTLIERS_AT_ONCE = 32


def int8_tiles(x: jax.Array, q: QuantizedTensor, tiling: Tiling, fallback: Tiling) -> jax.Array:
    """`x @ q` in x's dtype, where groups run along the contracted axis."""
    layout = q.layout
    exact = layout.groups == 1 and layout.format.ladder is not None
    factors = None if exact else _group_factors(q)
    by_place = None if factors is None else jnp.repeat(factors, layout.padded_group_size)[None]

    def round_piece(piece: jax.Array) -> tuple[Rounded, jax.Array]:
        piece = tiles.padded(piece, layout)
        return round_rows(piece if by_place is None else piece * by_place), piece.sum(
            1, keepdims=True
        )

    def fill_rows(out: jax.Array, row: Index, rows: int) -> jax.Array:
        rounded, sums = _map_rows(round_piece, x, row, rows)

        def fill_tile(out: jax.Array, start: Index, size: int) -> jax.Array:
            grid = tiles.column_grid(q, start, size)
            if factors is None:  # With one group to a column, the codes are already an int8 tile.
                base, rung = blocks.centred_ladder(layout.format)
                tile = tiles.column_tile(q, grid, start, size, tiles.decoder(rounded.codes, layout))
                step = rung * jnp.abs(grid.scale)
                product = blocks.scale_sums(rung * _product(rounded, tile), sums, base, grid)
            else:
                tile, step = _rounded_tile(q, grid, factors, start, size)
                product = _product(rounded, tile) * step
            fine = _is_accurate(product, rounded, tile, step, exact)

            def redo(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                product, fine = state
                wrong, again = lax.top_k(jnp.float32(~fine), min(fallback.rows, rows))
                values = tiles.by_columns(
                    x[row + again], tiles.cut_columns(q, start, size), fallback
                )
                values = jnp.where(wrong[:, None] > 0, values.astype(jnp.float32), product[again])
                return product.at[again].set(values), fine.at[again].set(True)

            product, _ = lax.while_loop(lambda state: ~state[1].all(), redo, (product, fine))
            return paste(out, product, row, start)

        return in_pieces(fill_tile, out, q.shape[1], tiling.size, tiles.VECTOR)

    return in_pieces(fill_rows, tiles.empty_result(x, q.shape[1]), len(x), tiling.rows)


def _map_rows(function: Callable[[jax.Array], Any], x: jax.Array, first: Index, rows: int) -> Any:
    """`function` of some rows of x, a few at a time so that its temporaries stay in the cache."""

    def fill(results: Any, start: Index, size: int) -> Any:
        piece = function(cut(x, first + start, size, 0))
        return jax.tree.map(lambda out, part: paste(out, part, start, 0), results, piece)

    shapes = jax.eval_shape(lambda x: function(x[:rows]), x)
    empty = jax.tree.map(lambda like: jnp.zeros_like(x, like.dtype, like.shape), shapes)
    return in_pieces(fill, empty, rows, _ROWS_ROUNDED_AT_ONCE)


def _product(x: Rounded, tile: jax.Array) -> jax.Array:
    total = jnp.matmul(x.codes, tile, preferred_element_type=jnp.int32) * x.step
    count = min(x.places.shape[1], _OUTLIERS_AT_ONCE)

    def add_outliers(index: Index, total: jax.Array) -> jax.Array:
        pair = (cut(array, index * count, count, 1) for array in (x.places, x.outliers))
        places, outliers = lax.optimization_barrier(tuple(pair))
        lines = (
            tile.at[places[:, i]].get(mode="promise_in_bounds", wrap_negative_indices=False)
            for i in range(count)
        )
        return total + blocks.add(
            [line.astype(jnp.float32) * outliers[:, i, None] for i, line in enumerate(lines)]
        )

    return lax.fori_loop(0, x.places.shape[1] // count, add_outliers, total)


def _is_accurate(
    product: jax.Array, x: Rounded, tile: jax.Array, step: jax.Array, exact_tile: bool
) -> jax.Array:
    """Whether the error to expect in each row of `product` is small beside that row."""
    # Unlike a mean of squares, a mean magnitude is not swayed by one large line in the sample.
    sample = jnp.abs(tile[:: len(tile) // _SAMPLE_LINES | 1].astype(jnp.float32))
    tile_rms = _RMS_PER_MEAN * sample.mean(0, keepdims=True)
    # In these units, squares neither overflow nor vanish.
    x_unit, unit = 1 / jnp.maximum(x.rms, TINY), 1 / jnp.maximum(step.max(), TINY)
    variance = jnp.square(x.step * x_unit) * jnp.square(step * unit * tile_rms).sum()
    if not exact_tile:
        variance += (x.rms > 0) * jnp.square(step * unit).sum()
    power = jnp.square(product * x_unit * unit).sum(1, keepdims=True)
    return (len(tile) / 12 * variance <= _TOLERANCE**2 * power)[:, 0]


def _reach(grid: Grid, format: Format) -> jax.Array:
    """The largest magnitude that each group can hold."""
    low, high = (jnp.abs(apply_grid(jnp.float32(end), grid)) for end in (format.min, format.max))
    return jnp.maximum(low, high)


def _group_factors(q: QuantizedTensor) -> jax.Array:
    """The usual size of each line of groups, relative to the largest. It moves into x."""
    grid = tiles.column_grid(q, 0, min(q.shape[1], _SAMPLE_COLUMNS))
    usual = jnp.nan_to_num(_reach(grid, q.layout.format)).mean(1, keepdims=True)
    return jnp.maximum(jnp.nan_to_num(usual / usual.max()), 2.0**-20)


def _rounded_tile(
    q: QuantizedTensor, grid: Grid, factors: jax.Array, start: Index, size: int
) -> tuple[jax.Array, jax.Array]:
    """int8 weights over `factors`, and each column's step."""
    format, grid = q.layout.format, _times(grid, 1 / factors)
    reach = blocks.fold_leading(jnp.maximum, lax.optimization_barrier(_reach(grid, format)))
    step = jnp.maximum(reach[None] * np.float32(1 / INT8_MAX), TINY)
    grid = _times(grid, 1 / step)
    if format.ladder is None:
        tile = tiles.column_tile(q, grid, start, size, functools.partial(_round, format=format))
    else:
        decode = functools.partial(_round_ladder, format=format)
        tile = tiles.column_tile(q, _fixed_point(grid, format), start, size, decode)
    return tile, step


def _times(grid: Grid, factor: jax.Array) -> Grid:
    offset = None if grid.offset is None else grid.offset * factor
    return Grid(grid.scale * factor, grid.zero_point, offset)


def _round(fields: jax.Array, grid: Grid, format: Format) -> jax.Array:
    return round_to_int8(apply_grid(field_values(fields, format), grid))


def _fixed_point(grid: Grid, format: Format) -> Grid:
    """A grid in 16 bits for `_round_ladder`, which then fills twice as many lanes as `_round`."""
    base, rung = blocks.centred_ladder(format)
    scale = grid.scale * (rung << format.bits + _FRACTION_BITS)
    offset = (apply_grid(jnp.float32(base), grid) + 0.5) * (1 << _FRACTION_BITS)
    return Grid(jnp.round(scale).astype(jnp.int16), None, jnp.round(offset).astype(jnp.int16))


def _round_ladder(fields: jax.Array, grid: Grid, format: Format) -> jax.Array:
    assert grid.offset is not None
    top = fields.astype(jnp.int16) - blocks.middle_field(format) << 16 - format.bits
    high = lax.mulhi(top, jnp.broadcast_to(grid.scale, top.shape))
    return (high + grid.offset >> _FRACTION_BITS).astype(jnp.int8)
