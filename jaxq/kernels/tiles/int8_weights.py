"""Some columns of any format as int8, with one step for each column."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.codes.formats import Format
from jaxq.codes.rounding import TINY
from jaxq.kernels.fields import centred_ladder, high_half, middle_field
from jaxq.kernels.loops import Index
from jaxq.kernels.sums import fold_leading
from jaxq.kernels.tiles import plain
from jaxq.kernels.tiles.outliers import INT8_MAX, round_to_int8
from jaxq.tensors.grid import Grid, apply_grid, field_values
from jaxq.tensors.tensor import QuantizedTensor

# How many columns stand for the whole matrix.
_SAMPLE_COLUMNS = 256
_FRACTION_BITS = 6


class Int8Tile(NamedTuple):
    """Weights as `codes * step + offset`, or if they were rounded `(codes - dither) * step`."""

    codes: jax.Array
    step: jax.Array
    offset: jax.Array | None


def group_factors(q: QuantizedTensor) -> jax.Array | None:
    """The usual size of each line of groups, relative to the largest. It moves into x.

    None if a column is one group of evenly spaced values, which need no rounding.
    """
    if q.layout.groups == 1 and q.layout.format.ladder is not None:
        return None
    grid = plain.column_grid(q, 0, min(q.shape[1], _SAMPLE_COLUMNS))
    usual = jnp.nan_to_num(_reach(grid, q.layout.format)).mean(1, keepdims=True)
    return jnp.maximum(jnp.nan_to_num(usual / usual.max()), 2.0**-20)


def int8_tile(q: QuantizedTensor, factors: jax.Array | None, start: Index, size: int) -> Int8Tile:
    """`size` columns of `q` from `start`, divided by its `group_factors`."""
    format, grid = q.layout.format, plain.column_grid(q, start, size)
    unpack = functools.partial(plain.column_tile, q, start=start, size=size)
    if factors is None:
        base, rung = centred_ladder(format)
        codes = unpack(grid, decode=plain.decoder(jnp.int8, format))
        return Int8Tile(codes, rung * grid.scale, apply_grid(jnp.float32(base), grid))

    grid = _times(grid, 1 / factors)
    reach = fold_leading(jnp.maximum, lax.optimization_barrier(_reach(grid, format)))
    step = reach[None] * np.float32(1 / (INT8_MAX - 0.5))
    grid, decode = _times(grid, 1 / jnp.maximum(step, TINY)), _round
    if format.ladder is not None:
        grid, decode = _fixed_point(grid, format), _round_ladder
    return Int8Tile(unpack(grid, decode=functools.partial(decode, format=format)), step, None)


def dither(depth: int) -> jax.Array:
    """What is added to each line before it is rounded, in steps.

    Equal codes of a group would otherwise err alike, and their errors add up where x has a mean.
    """
    return (_dither_bits(depth).astype(jnp.float32) + 0.5) / (1 << _FRACTION_BITS) - 0.5


def _dither_bits(*shape: int) -> jax.Array:
    line = lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    return line * line * np.uint32(0x9E3779B1) >> 32 - _FRACTION_BITS


def _reach(grid: Grid, format: Format) -> jax.Array:
    """The largest magnitude that each group can hold."""
    low, high = (jnp.abs(apply_grid(jnp.float32(end), grid)) for end in (format.min, format.max))
    return jnp.maximum(low, high)


def _times(grid: Grid, factor: jax.Array) -> Grid:
    offset = None if grid.offset is None else grid.offset * factor
    return Grid(grid.scale * factor, grid.zero_point, offset)


def _round(fields: jax.Array, grid: Grid, format: Format) -> jax.Array:
    noise = dither(math.prod(fields.shape[:2])).reshape(*fields.shape[:2], 1)
    return round_to_int8(apply_grid(field_values(fields, format), grid) + noise)


def _fixed_point(grid: Grid, format: Format) -> Grid:
    """A grid in 16 bits for `_round_ladder`, which then fills twice as many lanes as `_round`."""
    base, rung = centred_ladder(format)
    scale = grid.scale * (rung << format.bits + _FRACTION_BITS)
    # The half makes up for the high half of a product, which rounds down.
    offset = apply_grid(jnp.float32(base), grid) * (1 << _FRACTION_BITS) + 0.5
    return Grid(jnp.round(scale).astype(jnp.int16), None, jnp.round(offset).astype(jnp.int16))


def _round_ladder(fields: jax.Array, grid: Grid, format: Format) -> jax.Array:
    assert grid.offset is not None
    top = fields.astype(jnp.int16) - middle_field(format) << 16 - format.bits
    high = high_half(top, grid.scale)
    noise = _dither_bits(*fields.shape[:2], 1).astype(jnp.int16)
    return (high + grid.offset + noise >> _FRACTION_BITS).astype(jnp.int8)
