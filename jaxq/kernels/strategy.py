"""Which kernel serves a product, and in what pieces."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.formats import IntFormat
from jaxq.kernels.loops import Index, cut, in_pieces, paste
from jaxq.kernels.rows import float_rows, int8_rows, row_bytes
from jaxq.kernels.tiles import Tiling, across_groups, along_groups
from jaxq.tensor import QuantizedTensor

Activations = Literal["int8"] | None

_TILE_BYTES = 2 << 20
_TILE_COLUMNS = 128
# Temporary memory this small is not worth splitting.
_SMALL_BYTES = 64 << 10


def matmul(x: jax.Array, q: QuantizedTensor, activations: Activations, platform: str) -> jax.Array:
    """`[M, K] @ [K, N]` in x's dtype."""
    layout, rows, (depth, columns) = q.layout, len(x), q.shape
    out = jnp.zeros((rows, columns), x.dtype)
    if rows * depth * columns == 0:
        return out
    integers = isinstance(q.format, IntFormat)
    int8 = activations == "int8" and integers and not layout.swapped
    budget = max(4 * depth * columns // 9, _SMALL_BYTES)  # Under 1/8 of the float32 matrix.

    # Unpacking again for each row beats writing tiles out, up to a row count that depends on how
    # cheap the unpacking is. In 16-bit lanes it keeps up with the float dot at any count.
    cheap = integers and q.format.bits in (1, 2, 4)
    few_rows = (int8 or rows <= 5) if cheap else rows <= 2
    if platform == "cpu" and few_rows and not layout.swapped and layout.block_size >= 8:
        kernel = int8_rows if int8 else float_rows

        def fill(out: jax.Array, start: Index, size: int) -> jax.Array:
            return paste(out, kernel(*_tie(cut(x, start, size, 0), q)), start, 0)

        if at_once := budget // row_bytes(q, int8):
            return in_pieces(fill, out, rows, at_once)

    tiling = _tiling(depth, budget, 1 + int8, platform)
    if layout.swapped:
        return across_groups(*_tie(x, q), tiling)
    return along_groups(*_tie(x, q), tiling, int8)


def _tiling(depth: int, budget: int, copies: int, platform: str) -> Tiling:
    """Share `budget` bytes between a tile and the rows in hand, `copies` times in float32."""
    width = min(max(_TILE_BYTES // (4 * depth), _TILE_COLUMNS), max(budget // (5 * depth), 1))
    tile_bytes = 4 * depth * width
    # Even beside a small matrix, too few rows at once would not pay for dequantizing it again.
    spare = max(budget - tile_bytes, _TILE_BYTES)
    rows = max(spare // (4 * (copies * depth + 3 * width)), 1)
    # A CPU is exact by default, and JAX 0.12 takes a slow path there when asked for more.
    precision = lax.Precision.DEFAULT if platform == "cpu" else lax.Precision.HIGHEST
    return Tiling(rows, width, 2 if tile_bytes >= _TILE_BYTES // 2 else 1, precision)


def _tie(x: jax.Array, q: QuantizedTensor) -> tuple[jax.Array, QuantizedTensor]:
    """Make `q` seem to depend on `x`.

    XLA would otherwise unpack all of it ahead of any loop around the product, and JAX 0.10 would
    fold a closed-over `q` into a float constant.
    """
    return lax.optimization_barrier((x, q))
