"""Which kernel serves a product."""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.formats import Format, TableFormat
from jaxq.kernels import budget, tiles
from jaxq.kernels.blocks import in_half_blocks
from jaxq.kernels.float_rows import float_row_bytes, float_rows
from jaxq.kernels.gpu import fits_hopper, has_hopper, hopper_dot
from jaxq.kernels.int8_tiles import LONGEST_DEPTH, int8_tiles
from jaxq.kernels.integer_rows import int32_row_bytes, int32_rows, rounded_row_bytes, rounded_rows
from jaxq.kernels.lookup_row import fits_lookup, lookup_bytes, lookup_row
from jaxq.kernels.loops import tie
from jaxq.tables import polynomial
from jaxq.tensor import QuantizedTensor, per_column

Activations = Literal["int8"] | None
Kernel = Callable[[jax.Array, QuantizedTensor], jax.Array]

_INT32_ROWS = 6


class _Crossovers(NamedTuple):
    """The most rows for `lookup_row` and for `float_rows`, and the fewest for `int8_tiles`."""

    lookup: int
    float_rows: int
    int8_tiles: int


def matmul(x: jax.Array, q: QuantizedTensor, activations: Activations, platform: str) -> jax.Array:
    """`[M, K] @ [K, N]` in x's dtype. For int8 x it is `x @ (fields - middle)`, in int32."""
    q = per_column(q)
    if 0 in (len(x), *q.shape):
        return tiles.empty_result(x, q.shape[1])
    return choose_kernel(x, q, activations, platform)(x, q)


def choose_kernel(
    x: jax.Array, q: QuantizedTensor, activations: Activations, platform: str
) -> Kernel:
    """The fastest kernel whose temporary memory is within the budget."""
    layout, rows, (depth, columns) = q.layout, len(x), q.shape
    codes = x.dtype == jnp.int8
    if platform == "cuda" and not codes and has_hopper() and fits_hopper(q):
        return hopper_dot

    if platform == "cpu" and not layout.swapped:
        rounds = activations == "int8" and not codes
        crossovers = _crossovers(layout.format)
        if rounds and rows >= crossovers.int8_tiles and depth <= LONGEST_DEPTH:
            tiling = budget.tiling(rows, depth, q, platform, itemsize=1, share=0.8)
            if tiling.size >= min(columns, budget.NARROWEST_TILE):
                fallback = budget.tiling(rows, depth, q, platform, itemsize=4, share=0.2)
                return _tied(int8_tiles, tiling=tiling, fallback=fallback._replace(rows=32))

        for applies, kernel, row_bytes in (
            (codes and rows <= _INT32_ROWS, int32_rows, int32_row_bytes),
            (rounds and layout.format.ladder, rounded_rows, rounded_row_bytes),
            (
                not codes and rows <= crossovers.lookup and fits_lookup(layout),
                lookup_row,
                lookup_bytes,
            ),
            (not codes and rows <= crossovers.float_rows, float_rows, float_row_bytes),
        ):
            if applies and layout.block_size >= 8 and budget.rows_at_once(q, row_bytes(q)):
                return functools.partial(_by_rows, kernel, row_bytes)

    itemsize = 1 if codes else 4
    tiling = budget.tiling(rows, depth, q, platform, itemsize)
    if layout.swapped:
        return _tied(tiles.across_groups, tiling=tiling)
    if tiling.size < min(columns, budget.NARROWEST_TILE) and depth >= 2 * columns:
        return _tied(tiles.by_depth, tiling=budget.tiling(1, columns, q, platform, itemsize))
    return _tied(tiles.by_columns, tiling=tiling)


def _crossovers(format: Format) -> _Crossovers:
    """The cheaper the unpacking, and the slower the library's dots, the later tiles take over."""
    if format.ladder is not None:
        crossovers = _Crossovers(0, 16, 192) if format.bits <= 4 else _Crossovers(0, 8, 64)
    elif isinstance(format, TableFormat):
        crossovers = _Crossovers(1, 4, 32) if polynomial(format.values) else _Crossovers(3, 2, 32)
    else:
        crossovers = _Crossovers(0, 8, 32)
    if not has_fast_dots():
        return crossovers
    # JAX 0.10 does not use VNNI, and takes 2.5 times as long for an int8 dot.
    int8_tiles = 24 if jax.__version_info__ >= (0, 12) else 48
    return _Crossovers(min(crossovers.lookup, 2), max(crossovers.float_rows // 2, 2), int8_tiles)


@functools.cache
def has_fast_dots() -> bool:
    """Whether the library's dots have instructions that XLA's own loops do not use."""
    extensions = np.show_config(mode="dicts").get("SIMD Extensions", {})
    present = {*extensions.get("baseline", ()), *extensions.get("found", ())}
    return not present.isdisjoint({"X86_V4", "AVX512_SKX", "ASIMDDP"})


def _by_rows(
    kernel: Kernel, row_bytes: Callable[[QuantizedTensor], int], x: jax.Array, q: QuantizedTensor
) -> jax.Array:
    # At such a width, lines of words share one set of the cache, which holds eight.
    if q.shape[1] % 2048 == 0 and q.layout.format.bits == 8 and q.layout.block_size == 32:
        halved = in_half_blocks(x, q)
        if budget.rows_at_once(q, row_bytes(halved[1])) >= min(len(x), 2):
            x, q = halved
    at_once = 1 if kernel is lookup_row else budget.rows_at_once(q, row_bytes(q))
    return budget.in_row_pieces(kernel, at_once, x, q)


def _tied(kernel: Callable[..., jax.Array], **options: tiles.Tiling) -> Kernel:
    return lambda x, q: kernel(*tie(x, q), **options)
