"""From numbers to fields and back, given each group's scale and zero point."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxq.codes import minifloat
from jaxq.codes.formats import FloatFormat, Format, TableFormat
from jaxq.codes.nearest import nearest_entry, nearest_value
from jaxq.codes.rounding import Rounding, divide, round_to_integer
from jaxq.codes.tables import look_up


class Grid(NamedTuple):
    """Where each group's codes lie on the number line: `scale * (code - zero_point) + offset`."""

    scale: jax.Array
    zero_point: jax.Array | None
    offset: jax.Array | None


def field_values(fields: jax.Array, format: Format) -> jax.Array:
    """The float32 numbers that int32 `fields` mean before scaling."""
    if isinstance(format, FloatFormat):
        return minifloat.finite_values(fields, format)
    if isinstance(format, TableFormat):
        return look_up(fields, format.values)
    first, step = format.ladder
    return (first + (fields if step == 1 else step * fields)).astype(jnp.float32)


def apply_grid(values: jax.Array, grid: Grid) -> jax.Array:
    """Scale the result of `field_values`, in float32."""
    scale, zero_point, offset = jax.tree.map(lambda part: part.astype(jnp.float32), grid)
    scaled = scale * (values if zero_point is None else values - zero_point)
    return scaled if offset is None else scaled + offset


def code_nearest_zero(grid: Grid, format: Format) -> jax.Array | None:
    """In float32, or None if that is code 0. Little cancels in sums that are taken from it."""
    zero = grid.zero_point if grid.offset is None else -divide(grid.offset, grid.scale)
    if zero is None:
        return None
    return jnp.clip(jnp.round(zero.astype(jnp.float32)), format.min, format.max)


def to_fields(
    x: jax.Array,
    grid: Grid,
    format: Format,
    rounding: Rounding = "even",
    key: jax.Array | None = None,
) -> jax.Array:
    """Round `x` to the grid, saturating, and return int32 fields."""
    steps = divide(_from_offset(x, grid), grid.scale.astype(jnp.float32))
    return _round(steps, grid.zero_point, format, rounding, key)


def nearest_values(x: jax.Array, grid: Grid, format: Format) -> jax.Array:
    """`field_values` of `to_fields`, but quicker, as a tie may fall either way."""
    steps = _from_offset(x, grid) / jnp.where(grid.scale == 0, jnp.inf, grid.scale)
    if isinstance(format, TableFormat):
        return nearest_value(steps, format.values)
    return field_values(_round(steps, grid.zero_point, format, "even", None), format)


def _from_offset(x: jax.Array, grid: Grid) -> jax.Array:
    return x if grid.offset is None else x - grid.offset.astype(jnp.float32)


def _round(
    steps: jax.Array,
    zero_point: jax.Array | None,
    format: Format,
    rounding: Rounding,
    key: jax.Array | None,
) -> jax.Array:
    if isinstance(format, FloatFormat):
        steps = jnp.clip(steps, format.min, format.max)
        return minifloat.to_codes(steps, format, True, rounding, key).astype(jnp.int32)
    if isinstance(format, TableFormat):
        return nearest_entry(steps, format.values, rounding, key)
    if format.ladder[1] != 1:  # Between -1 and 1, a tie goes up.
        return nearest_entry(steps, (format.min, format.max), rounding, key)
    if zero_point is None:
        codes = round_to_integer(steps, rounding, key)
    else:
        # The whole part is added after rounding, so that ties fall as they do in ONNX.
        fraction, whole = jnp.modf(zero_point.astype(jnp.float32))
        codes = round_to_integer(steps + fraction, rounding, key) + whole
    return jnp.clip(codes, format.min, format.max).astype(jnp.int32) - format.min
