"""Which kernel serves a product, and in what pieces."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.formats import IntFormat
from jaxq.kernels.gpu import fits_hopper, has_hopper, hopper_dot
from jaxq.kernels.loops import Index, after_prefetching, cut, in_pieces, paste
from jaxq.kernels.rows import float_rows, int8_rows, row_bytes
from jaxq.kernels.tiles import Tiling, across_groups, by_columns, by_depth
from jaxq.tensor import QuantizedTensor, per_column, plain_grid

Activations = Literal["int8"] | None

# A tile fits a CPU's cache. On other platforms it is as large as the budget allows.
_TILE_BYTES = 2 << 20
_TILE_COLUMNS = 128
# Temporary memory this small is not worth splitting.
_SMALL_BYTES = 128 << 10


def matmul(x: jax.Array, q: QuantizedTensor, activations: Activations, platform: str) -> jax.Array:
    """`[M, K] @ [K, N]` in x's dtype."""
    layout, rows, (depth, columns) = q.layout, len(x), q.shape
    out = jnp.zeros_like(x, shape=(rows, columns))
    if rows * depth * columns == 0:
        return out
    q = _with_plain_grid(q)
    if platform == "cuda" and has_hopper() and fits_hopper(q):
        return hopper_dot(x, q)
    integers = isinstance(layout.format, IntFormat)
    int8 = activations == "int8" and integers and not layout.swapped
    budget = max(4 * depth * columns // 9, _SMALL_BYTES)  # Under 1/8 of the float32 matrix.

    # Unpacking again for each row beats writing tiles out, up to a row count that depends on how
    # cheap the unpacking is. In 16-bit lanes it keeps up with an AVX2 float dot at any count.
    cheap = integers and q.format.bits in (1, 2, 4)
    most_rows = 10 if budget > _TILE_BYTES else 5
    few_rows = (int8 or rows <= most_rows) if cheap else rows <= 2
    by_rows = platform == "cpu" and few_rows and not layout.swapped and layout.block_size >= 8
    if by_rows and (at_once := budget // row_bytes(q, int8)):
        kernel = int8_rows if int8 else float_rows
        if columns <= 1024 and _SMALL_BYTES <= q.nbytes <= 4 * _SMALL_BYTES:
            # Rows of words this short end before the CPU's prefetcher has picked them up.
            x = after_prefetching(*_tie(x, q))

        def fill(out: jax.Array, start: Index, size: int) -> jax.Array:
            return paste(out, kernel(*_tie(cut(x, start, size, 0), q)), start, 0)

        return in_pieces(fill, out, rows, at_once)

    x, q = _tie(x, q)
    if layout.swapped:
        return across_groups(x, q, _tiling(rows, depth, budget, 1, platform))
    tiling = _tiling(rows, depth, budget, 1 + int8, platform)
    if tiling.size < min(columns, _TILE_COLUMNS // 2) and depth >= 2 * columns:
        return by_depth(x, q, _tiling(1, columns, budget, 0, platform), int8)
    return by_columns(x, q, tiling, int8)


def _with_plain_grid(q: QuantizedTensor) -> QuantizedTensor:
    q = per_column(q)
    return QuantizedTensor(q.words, plain_grid(q) if q.scale_format else q.grid, q.layout, q.dtype)


def _tiling(rows: int, length: int, budget: int, copies: int, platform: str) -> Tiling:
    """Share `budget` bytes between a tile with lines of `length`, and `copies` of some rows."""
    size = max(budget // (5 * length), 1)
    if platform == "cpu":
        # Where lines are short, it is the tile's product that has to fit the cache.
        size = min(size, max(_TILE_BYTES // (4 * max(length, 3 * min(rows, 256))), _TILE_COLUMNS))
    tile_bytes = 4 * length * size
    # Even beside a small matrix, too few rows at once would not pay for dequantizing it again.
    spare = max(budget - tile_bytes, _TILE_BYTES)
    at_once = max(spare // (4 * (copies * length + 3 * size)), 1)
    if platform != "cpu":
        return Tiling(at_once, size, 1, lax.Precision.HIGHEST)
    # A CPU is exact by default, and JAX 0.12 takes a slow path there when asked for more.
    return Tiling(at_once, size, 2 if tile_bytes >= _TILE_BYTES // 2 else 1, lax.Precision.DEFAULT)


def _tie(x: jax.Array, q: QuantizedTensor) -> tuple[jax.Array, QuantizedTensor]:
    """Make `q` seem to depend on `x`.

    XLA would otherwise unpack all of it ahead of any loop around the product, and JAX 0.10 would
    fold a closed-over `q` into a float constant.
    """
    return lax.optimization_barrier((x, q))
