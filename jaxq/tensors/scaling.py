"""How a tensor's scales are stored: as floats or small codes, on one level or two, in 1-D or 2-D.

With a small format, a group's scale is `value(code) * unit`, times the `super_scale` of its run of
groups if there is one. Offsets are stored likewise. For Q4_K, in the stored orientation:

    grid.scale, grid.offset               uint8   [K / 32, N]
    super_grid.scale, super_grid.offset   float16 [K / 256, N]

Unsigned codes of up to 4 bits share a byte: the offset's is the high half of `grid.scale`.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxq.codes import minifloat
from jaxq.codes.formats import BlockFormat, FloatFormat, IntFormat, ScaleFormat, is_power_of_two
from jaxq.codes.packing import repeat
from jaxq.codes.rounding import FLOAT32_BIAS, FLOAT32_MANTISSA_BITS, from_bits, magnitude_bits
from jaxq.tensors.grid import Grid
from jaxq.tensors.layout import Layout


@dataclasses.dataclass(frozen=True)
class Scaling:
    """The static part of a tensor's scales.

    Attributes:
        format: The format of each group's scale and offset, or None if they are plain floats.
        run: How many groups along the packed axis share an entry of the second level.
        columns: How many stored columns a 2-D block spans.
        spare_columns: The width of a narrower last block. It shows whether columns were cut.
        block: The block format that all this came from.
    """

    format: ScaleFormat | None = None
    run: int = 1
    columns: int | None = None
    spare_columns: int = 0
    block: BlockFormat | None = None

    @property
    def unit(self) -> float:
        return self.block.unit if self.block else 1.0

    @property
    def shares_bytes(self) -> bool:
        return (
            isinstance(self.format, IntFormat) and not self.format.signed and self.format.bits < 5
        )

    def group_size(self, layout: Layout) -> int | tuple[int, int]:
        """A group's length, or a 2-D block's shape in the tensor's orientation."""
        size, columns = layout.group_size, self.columns
        if columns is None:
            return size
        return (columns, size) if layout.swapped else (size, columns)

    def fits(self, words: tuple[int, ...], scales: tuple[int, ...]) -> bool:
        """Whether words and scales of these shapes still make whole 2-D blocks."""
        if self.columns is None:
            return True
        whole, spare = divmod(words[-1], self.columns)
        return spare == self.spare_columns and scales[-1] in (1, whole + bool(spare))

    def repeat_columns(self, parts: Any, shape: tuple[int, ...], axis: int) -> Any:
        """From an entry per 2-D block to one per column. Columns lie along `axis` of `shape`."""
        if (columns := self.columns) is None:
            return parts
        return jax.tree.map(lambda part: repeat(part, columns, shape[axis], axis), parts)

    def widen(self, grid: Grid, super_grid: Grid | None, axis: int) -> Grid:
        """The float32 grid that stored ones stand for. Groups lie along `axis`."""
        groups = grid.scale.shape[axis]
        super_grid = jax.tree.map(lambda part: repeat(part, self.run, groups, axis), super_grid)
        scale, offset = self.codes(grid, super_grid)
        if scale is not None and super_grid is None:
            assert isinstance(self.format, FloatFormat)
            scale = minifloat.to_values(scale, self.format)
            grid = grid._replace(scale=scale if self.unit == 1 else scale * self.unit)
        elif scale is not None and super_grid is not None:
            scale = self._values(scale) * super_grid.scale.astype(jnp.float32)
            if offset is not None and super_grid.offset is not None:
                offset = self._values(offset) * super_grid.offset.astype(jnp.float32)
            grid = Grid(scale, grid.zero_point, offset)
        shape = grid.scale.shape
        return jax.tree.map(lambda part: jnp.broadcast_to(part.astype(jnp.float32), shape), grid)

    def lift_tiny(self, grid: Grid) -> tuple[Grid, jax.Array | None]:
        """Raise any power of two below float32's normal range, which XLA would take for zero.

        Returns the grid, and the factors that bring its products back down.
        """
        if not (isinstance(self.format, FloatFormat) and is_power_of_two(self.format)):
            return grid, None
        lowest = self.format.bias - int(math.log2(self.unit)) + 1 - FLOAT32_BIAS
        lift = jnp.maximum(lowest - grid.scale.astype(jnp.int32), 0)
        factor = from_bits(FLOAT32_BIAS - lift << FLOAT32_MANTISSA_BITS)
        return grid._replace(scale=grid.scale + lift), factor

    def codes(
        self, grid: Grid, super_grid: Grid | None
    ) -> tuple[jax.Array | None, jax.Array | None]:
        """The codes of the scales and of the offsets, where they are stored as codes."""
        if self.format is None:
            return None, None
        if self.shares_bytes and super_grid is not None and super_grid.offset is not None:
            return grid.scale & 15, grid.scale >> 4
        return grid.scale, grid.offset

    def store(self, grid: Grid) -> Grid:
        """Undo `codes`. A NaN in place of a code becomes the format's, if it has one."""
        format = self.format
        if format is None:
            return grid
        if isinstance(format, FloatFormat):
            nan = minifloat.to_codes(jnp.float32(jnp.nan), format)
            scale = jnp.where(jnp.isnan(grid.scale), nan, grid.scale.astype(jnp.uint8))
            return grid._replace(scale=scale)
        dtype = jnp.int8 if format.signed else jnp.uint8
        scale, offset = jax.tree.map(lambda part: part.astype(dtype), (grid.scale, grid.offset))
        if self.shares_bytes and offset is not None:
            scale, offset = scale | offset << 4, None
        return Grid(scale, grid.zero_point, offset)

    def to_codes(self, values: jax.Array) -> jax.Array:
        """The codes that mean exactly `values`, as float32, with NaN where there is none."""
        format, values = self.format, values.astype(jnp.float32)
        if isinstance(format, IntFormat):
            exact = jnp.clip(jnp.round(values), format.min, format.max) == values
            return jnp.where(exact, values, jnp.nan)
        assert format is not None
        values = values if self.unit == 1 else values / self.unit
        codes = minifloat.to_codes(values, format)
        if format.min == 0:  # The lowest power of two stands in for a zero that the format lacks.
            codes = jnp.where(magnitude_bits(values) == 0, 0, codes)
        back = minifloat.to_values(codes, format)
        return jnp.where((back == values) & jnp.isfinite(back), codes.astype(jnp.float32), jnp.nan)

    def _values(self, codes: jax.Array) -> jax.Array:
        """Under a second level, which carries any NaN, codes are known to be finite."""
        if isinstance(self.format, FloatFormat):
            return minifloat.finite_values(codes.astype(jnp.int32), self.format)
        return codes.astype(jnp.float32)
