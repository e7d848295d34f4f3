"""Which kernel serves a product."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.codes.formats import Format, TableFormat
from jaxq.codes.tables import polynomial
from jaxq.kernels import budget
from jaxq.kernels.gpu import fits_hopper, has_hopper, hopper_dot
from jaxq.kernels.loops import tie
from jaxq.kernels.rows.blocks import in_half_blocks
from jaxq.kernels.rows.floats import float_row_bytes, float_rows, is_small_int8_by_channel
from jaxq.kernels.rows.integers import (
    fits_rounded_rows,
    int32_row_bytes,
    int32_rows,
    rounded_row_bytes,
    rounded_rows,
)
from jaxq.kernels.rows.lookup import fits_lookup, lookup_bytes, lookup_row
from jaxq.kernels.tiles import plain
from jaxq.kernels.tiles.across import across_groups
from jaxq.kernels.tiles.int8 import LONGEST_DEPTH, int8_tiles
from jaxq.kernels.tiles.sharded import by_slabs
from jaxq.tensors.tensor import QuantizedTensor, per_column

Activations = Literal["int8"] | None
Kernel = Callable[[jax.Array, QuantizedTensor], jax.Array]

_MOST_INT32_ROWS = 6
_MOST_SMALL_ROUNDED_ROWS = 96
# Beside a short side, the passes of `int8_tiles` over x and the result only pay from more rows.
_SHORT_SIDE, _SHORT_ROWS = 768, 48


@dataclasses.dataclass(frozen=True)
class _RowKernel:
    """A kernel for a few rows, run on as many at once as the budget allows."""

    run: Kernel
    row_bytes: Callable[[QuantizedTensor], int]
    most_rows: int = 32

    def rows_at_once(self, q: QuantizedTensor) -> int:
        return min(budget.rows_at_once(q, self.row_bytes(q)), self.most_rows)

    def __call__(self, x: jax.Array, q: QuantizedTensor) -> jax.Array:
        whole = x, q
        # Lines of words that are 4 KB apart share one set of the cache, which holds eight.
        if q.shape[1] % 2048 == 0 and q.layout.format.bits == 8 and q.layout.block_size == 32:
            halves = in_half_blocks(x, q)
            if self.rows_at_once(halves[1]) >= min(len(x), 2):
                x, q = halves
        if budget.is_too_wide(q, len(x), self.row_bytes(q)):
            return budget.in_column_pieces(self, *whole)
        # A piece of columns has a budget of its own, which one row's tables may pass.
        return budget.in_row_pieces(self.run, max(self.rows_at_once(q), 1), x, q)


_INT32 = _RowKernel(int32_rows, int32_row_bytes)
_ROUNDED = _RowKernel(rounded_rows, rounded_row_bytes)
_LOOKUP = _RowKernel(lookup_row, lookup_bytes, most_rows=1)
_FLOAT = _RowKernel(float_rows, float_row_bytes)


class _Crossovers(NamedTuple):
    """The most rows for `lookup_row` and for `float_rows`, and the fewest for `int8_tiles`."""

    lookup: int
    float_rows: int
    int8_tiles: int


def matmul(
    x: jax.Array, q: QuantizedTensor, activations: Activations, platform: str, devices: int = 1
) -> jax.Array:
    """`[M, K] @ [K, N]` in x's dtype. For int8 x it is `x @ (fields - middle)`, in int32.

    `devices` is how many of them the compiler may split the operands over.
    """
    q = per_column(q)
    if 0 in (len(x), *q.shape):
        return plain.zero_result(x, q.shape[1])
    return choose_kernel(x, q, activations, platform, devices)(x, q)


def choose_kernel(
    x: jax.Array, q: QuantizedTensor, activations: Activations, platform: str, devices: int
) -> Kernel:
    """The fastest kernel whose temporary memory is within the budget."""
    layout, rows, (depth, columns) = q.layout, len(x), q.shape
    codes = x.dtype == jnp.int8
    if devices > 1:
        tiling = budget.tiling(1, q.layout.length, q, platform, itemsize=4)
        return _tied(functools.partial(by_slabs, devices=devices), tiling=tiling)
    if platform == "cuda" and not codes and has_hopper() and fits_hopper(q):
        return hopper_dot

    if platform == "cpu" and not layout.swapped:
        rounds = activations == "int8" and not codes
        crossovers = _crossovers(layout.format)
        if is_small_int8_by_channel(q) and not has_fast_dots():
            crossovers = crossovers._replace(float_rows=2 * crossovers.float_rows)
        if min(depth, columns) <= _SHORT_SIDE and has_fast_dots():
            crossovers = crossovers._replace(int8_tiles=max(crossovers.int8_tiles, _SHORT_ROWS))
        if budget.is_small(q) and not has_fast_dots():
            # Rounding many rows would cost more than it saves.
            rounds &= rows < min(crossovers.int8_tiles, _MOST_SMALL_ROUNDED_ROWS)
        if rounds and rows >= crossovers.int8_tiles and depth <= LONGEST_DEPTH:
            # A fast dot ends so soon that handing each tile to the threads costs more than misses.
            caches, share = (3, 0.55) if has_fast_dots() else (1, 0.8)
            tiling = budget.tiling(rows, depth, q, platform, 1, share, caches)
            if tiling.size >= min(columns, budget.NARROWEST_TILE):
                fallback = budget.tiling(1, depth, q, platform, itemsize=4, share=0.2)
                # The library's dot takes several times as long on some widths, such as 80.
                fallback = fallback._replace(size=min(fallback.size, budget.NARROWEST_TILE))
                return _tied(int8_tiles, tiling=tiling, fallback=fallback)

        candidates = {
            _INT32: codes and rows <= _MOST_INT32_ROWS,
            _ROUNDED: rounds and fits_rounded_rows(q),
            _LOOKUP: not codes and rows <= crossovers.lookup and fits_lookup(layout),
            _FLOAT: not codes and rows <= crossovers.float_rows,
        }
        for kernel, applies in candidates.items():
            if applies and layout.block_size >= 8 and kernel.rows_at_once(q):
                return kernel

    return _exact_tiles(x, q, platform)


def _exact_tiles(x: jax.Array, q: QuantizedTensor, platform: str) -> Kernel:
    (depth, columns), itemsize = q.shape, 1 if x.dtype == jnp.int8 else 4
    if platform == "cpu" and itemsize == 4 and has_fast_dots():
        tiling = budget.wide_tiling(x, depth, columns, q)
        deep, narrow = budget.wide_tiling(x, columns, depth, q), budget.is_narrow(len(x), q)
    else:
        tiling = budget.tiling(len(x), depth, q, platform, itemsize)
        deep = budget.tiling(1, columns, q, platform, itemsize)
        narrow = tiling.size < min(columns, budget.NARROWEST_TILE)
    if q.layout.swapped:
        return _tied(across_groups, tiling=tiling)
    if narrow and depth >= 2 * columns:
        return _tied(plain.by_depth, tiling=deep)
    return _tied(plain.by_columns, tiling=tiling)


def _crossovers(format: Format) -> _Crossovers:
    """The cheaper the unpacking, and the slower the library's dots, the later tiles take over."""
    if format.ladder is not None:
        crossovers = _Crossovers(0, 16, 192) if format.bits <= 4 else _Crossovers(0, 8, 64)
    elif isinstance(format, TableFormat):
        crossovers = _Crossovers(1, 6, 32) if polynomial(format.values) else _Crossovers(5, 2, 32)
    else:
        crossovers = _Crossovers(0, 8, 32)
    if not has_fast_dots():
        return crossovers
    # With VNNI, an int8 dot takes 2.5 times as long on JAX 0.10 as on 0.12.
    int8_tiles = 16 if jax.__version_info__ >= (0, 12) else 48
    return _Crossovers(min(crossovers.lookup, 2), max(crossovers.float_rows // 2, 2), int8_tiles)


@functools.cache
def has_fast_dots() -> bool:
    """Whether the library's dots have instructions that XLA's own loops do not use."""
    extensions = np.show_config(mode="dicts").get("SIMD Extensions", {})
    present = {*extensions.get("baseline", ()), *extensions.get("found", ())}
    return not present.isdisjoint({"X86_V4", "AVX512_SKX", "ASIMDDP"})


def _tied(kernel: Callable[..., jax.Array], **options: plain.Tiling) -> Kernel:
    return lambda x, q: kernel(*tie(x, q), **options)
