"""How much a kernel takes on at once, so that its temporaries stay small."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.kernels.loops import Index, after_prefetching, cut, in_pieces, paste, tie
from jaxq.kernels.sums import STREAMS, largest_divisor
from jaxq.kernels.tiles.plain import FEW_ROWS, VECTOR, Tiling, cut_columns, empty_result
from jaxq.tensors.tensor import QuantizedTensor

NARROWEST_TILE = 64
_WIDE_TILE = 256
# A tile fits a CPU's cache. On other platforms it is as large as the budget allows.
_TILE_BYTES = 2 << 20
# Temporary memory this small is not worth splitting.
_SMALL_BYTES = 128 << 10
# A small matrix has fewer weights than this for each entry of a row of x and of the result.
_FEW_WEIGHTS_A_VALUE = 480
# XLA shares out a loop between threads once it writes this much.
_SHARED_BYTES = 512 << 10
# One thread does this many multiplications before two have passed tiles between their caches.
_ONE_THREAD_PRODUCTS = 40_000_000
# Row kernels take this many columns of a very wide matrix at a time.
_PIECE_COLUMNS = 3072
# The system allocator maps a larger buffer afresh on each call, at a page fault for every 4 KB.
_REUSED_BYTES = 36 << 20
# The partial sums that `by_strips` writes in one loop.
_SLAB_BYTES = 3 << 20
_FEWEST_RUNS, _MOST_RUNS = 6, 64
_REGISTERS = 32


class Slab(NamedTuple):
    """The most that one loop of `by_strips` takes: `runs` runs of `span` blocks, and `columns`."""

    span: int
    runs: int
    columns: int


def is_small(q: QuantizedTensor, few_weights: int = _FEW_WEIGHTS_A_VALUE) -> bool:
    """Whether a pass over a row of x and of the result costs much beside their product."""
    return q.size < few_weights * sum(q.shape) and q.size < _TILE_BYTES // 2


def _budget(q: QuantizedTensor) -> int:
    """The temporary memory to aim for: under 1/8 of the float32 matrix.

    A small matrix gets more, or its pieces would be too short to share between threads.
    """
    if is_small(q):
        return max(min(4 * q.size * 5 // 8, 3 * _TILE_BYTES // 4), _SMALL_BYTES)
    return max(4 * q.size // 9, min(4 * q.size // 5, 5 * _TILE_BYTES // 8), _SMALL_BYTES)


def rows_at_once(q: QuantizedTensor, row_bytes: int) -> int:
    """How many rows fit, at `row_bytes` each. Some kernels take them two at a time."""
    rows = _budget(q) // row_bytes
    return rows if rows < 2 else rows - rows % 2


def is_too_wide(q: QuantizedTensor, rows: int, row_bytes: int) -> bool:
    """Whether a row kernel gains by copying out some columns at a time, as for a vocabulary."""
    return q.shape[1] > 4 * _PIECE_COLUMNS and rows * row_bytes > min(_budget(q), _REUSED_BYTES)


def in_column_pieces(
    kernel: Callable[..., jax.Array], x: jax.Array, q: QuantizedTensor
) -> jax.Array:
    def fill(out: jax.Array, start: Index, size: int) -> jax.Array:
        return paste(out, kernel(x, cut_columns(q, start, size)), 0, start)

    return in_pieces(fill, empty_result(x, q.shape[1]), q.shape[1], _PIECE_COLUMNS, NARROWEST_TILE)


def in_row_pieces(
    kernel: Callable[..., jax.Array], at_once: int, x: jax.Array, q: QuantizedTensor, *more: Any
) -> jax.Array:
    """`kernel(x, q, *more)`, a few rows of `x` and of `more` at a time."""
    if q.shape[1] <= 1024 and _SMALL_BYTES <= q.nbytes <= 4 * _SMALL_BYTES:
        # Rows of words this short end before the CPU's prefetcher has picked them up.
        x = after_prefetching(*tie(x, q))

    def fill(out: jax.Array, start: Index, size: int) -> jax.Array:
        piece, *others = (cut(array, start, size, 0) for array in (x, *more))
        return paste(out, kernel(*tie(piece, q), *others), start, 0)

    return in_pieces(fill, empty_result(x, q.shape[1]), len(x), at_once, align=2)


def slab(rows: int, q: QuantizedTensor) -> Slab:
    """How `by_strips` cuts `q`. A slab has enough runs to pay for adding it to the total."""
    sums = _SLAB_BYTES // (4 * rows)
    columns = min(q.shape[1], sums // _FEWEST_RUNS)
    # A longer run spills, but halves the partial sums, so that no thread is woken to add them.
    weights = 2 * _REGISTERS if is_small(q) else _REGISTERS
    span = largest_divisor(q.layout.blocks, weights // q.layout.block_size)
    runs = min(sums // columns, _MOST_RUNS)
    # Many runs are slow to add up. They pay only if they make one slab, or their sums are few.
    is_cut = rows > 2 and span * runs < q.layout.blocks
    return Slab(span, min(runs, STREAMS) if is_cut else runs, columns)


def tiling(
    rows: int,
    length: int,
    q: QuantizedTensor,
    platform: str,
    itemsize: int,
    share: float = 1,
    caches: int = 1,
) -> Tiling:
    """Divide a `share` of the budget between a tile with lines of `length`, and some rows of x.

    On a CPU, the tile may be `caches` times the size that fits its cache.
    """
    budget = int(share * _budget(q))
    size = max(budget // (itemsize * length * 5 // 4), 1)
    if platform == "cpu" and not is_small(q):
        cached = caches * _TILE_BYTES // _line_bytes(rows, length, itemsize)
        size = min(size, max(cached, 2 * NARROWEST_TILE))
    tile_bytes = itemsize * length * size
    # Even beside a small matrix, too few rows at once would not pay for dequantizing it again.
    spare = max(budget - tile_bytes, _TILE_BYTES)
    at_once = max(spare // (itemsize * length + 12 * size), 1)
    if platform != "cpu":
        return Tiling(at_once, size, 1, lax.Precision.HIGHEST)
    # A CPU is exact by default, and JAX 0.12 takes a slow path there when asked for more.
    return Tiling(at_once, size, 2 if tile_bytes >= _TILE_BYTES // 2 else 1, lax.Precision.DEFAULT)


def wide_tiling(x: jax.Array, length: int, lines: int, q: QuantizedTensor) -> Tiling:
    """`tiling` for float x on a CPU with fast dots, where `q` has `lines` lines of `length`."""
    rows, layout = len(x), q.layout
    size = _wide_size(rows, length, lines, q)
    spare = max(_wide_budget(q) - 4 * length * size, _TILE_BYTES)
    in_place = x.dtype == jnp.float32 and layout.blocks * layout.block_size == layout.length
    fits = in_place and (size == lines or 4 * size * rows <= spare)
    at_once = rows if fits else max(spare // (4 * (length + size)), 1)
    return Tiling(at_once, size, 1, lax.Precision.DEFAULT)


def _wide_size(rows: int, length: int, lines: int, q: QuantizedTensor) -> int:
    """Arithmetic is so quick with fast dots that what counts is how threads share it."""
    # Once the result is half as large as a small matrix, two tiles take more memory than one.
    if 4 * q.size <= (_wide_budget(q) if is_small(q) and 2 * rows >= length else _SMALL_BYTES):
        return lines
    line_bytes = _line_bytes(rows, length, 4)
    brief = rows <= FEW_ROWS and rows * q.size <= _ONE_THREAD_PRODUCTS
    brief &= q.layout.format.ladder is not None  # Other formats take long to decode.
    if brief and NARROWEST_TILE * line_bytes < _SHARED_BYTES:
        step, most = NARROWEST_TILE, (_SHARED_BYTES - 1) // line_bytes
    else:
        step = _shared_lines(rows) if lines >= 2 * _WIDE_TILE else VECTOR
        affordable = max(_wide_budget(q) // (4 * length), 1)
        most = min(max(_TILE_BYTES // line_bytes, _WIDE_TILE), affordable)
    most = min(most, -(-lines // (2 * VECTOR)) * VECTOR)

    def cost(size: int) -> int:
        """The last tile overlaps the one before it, and starting a tile takes time too."""
        return -(-lines // size) * (size + NARROWEST_TILE)

    return min(range(step, most + 1, step), key=cost, default=most)


def is_narrow(rows: int, q: QuantizedTensor) -> bool:
    """Whether `wide_tiling` cannot afford enough columns to share between threads."""
    depth, columns = q.shape
    return 4 * depth * min(_shared_lines(rows), columns // 2 + 1) > _wide_budget(q)


def _line_bytes(rows: int, length: int, itemsize: int) -> int:
    """Where lines are short, it is the tile's product that has to fit the cache."""
    return max(itemsize * length, 12 * min(rows, 256))


def _shared_lines(rows: int) -> int:
    """The columns that give each of two threads one of the library's tasks."""
    return _WIDE_TILE if rows <= FEW_ROWS else _WIDE_TILE // 2


def _wide_budget(q: QuantizedTensor) -> int:
    return max(4 * q.size // 8, 3 * _TILE_BYTES // 2)
