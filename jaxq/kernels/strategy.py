"""Which kernel serves a product."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxq.kernels import budget, cpus
from jaxq.kernels.hopper import has_hopper
from jaxq.kernels.loops import compiled_once, tie
from jaxq.kernels.rows.blocks import halved, in_half_blocks
from jaxq.kernels.rows.floats import float_row_bytes, float_rows
from jaxq.kernels.rows.integers import (
    fits_rounded_rows,
    int32_row_bytes,
    int32_rows,
    rounded_row_bytes,
    rounded_rows,
)
from jaxq.kernels.rows.lookup import fits_lookup, lookup_bytes, lookup_row
from jaxq.kernels.rows.strips import by_strips, fits_strips
from jaxq.kernels.tiles import plain
from jaxq.kernels.tiles.across import across_groups
from jaxq.kernels.tiles.bfloat16 import bfloat16_tiles
from jaxq.kernels.tiles.int8 import LONGEST_DEPTH, int8_tiles
from jaxq.kernels.tiles.sharded import by_slabs
from jaxq.tensors.tensor import QuantizedTensor, per_column

Activations = Literal["int8"] | None
Kernel = Callable[[jax.Array, QuantizedTensor], jax.Array]

_MOST_INT32_ROWS = 6
_MOST_SMALL_ROUNDED_ROWS = 96


class _RowKernel(NamedTuple):
    """A kernel for a few rows, with the temporary memory that each of them costs."""

    run: Kernel
    row_bytes: Callable[[QuantizedTensor], int]
    most_rows: int = 32

    def rows_at_once(self, q: QuantizedTensor) -> int:
        return min(budget.rows_at_once(q, self.row_bytes(q)), self.most_rows)


_INT32 = _RowKernel(int32_rows, int32_row_bytes)
_ROUNDED = _RowKernel(rounded_rows, rounded_row_bytes)
_LOOKUP = _RowKernel(lookup_row, lookup_bytes, most_rows=1)
_FLOAT = _RowKernel(float_rows, float_row_bytes)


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
    if devices > 1:
        tiling = budget.tiling(1, q.layout.length, q, platform, itemsize=4)
        return _tied(functools.partial(by_slabs, devices=devices), tiling=tiling)
    if platform == "cuda" and (kernel := _for_gpu(x, q)):
        return kernel
    if platform == "cpu" and not q.layout.swapped and (kernel := _for_cpu(x, q, activations)):
        return kernel
    return _exact_tiles(x, q, platform)


def _for_gpu(x: jax.Array, q: QuantizedTensor) -> Kernel | None:
    if has_hopper():
        from jaxq.kernels.hopper.products import hopper_kernel

        if kernel := hopper_kernel(x, q):
            return kernel
    if x.dtype != jnp.bfloat16 or len(x) <= plain.FEW_ROWS:
        return None
    return _tied(bfloat16_tiles, tiling=budget.tiling(1, len(q), q, "cuda", itemsize=4))


def _for_cpu(x: jax.Array, q: QuantizedTensor, activations: Activations) -> Kernel | None:
    """A kernel that beats exact tiles, if there is one. Groups run along the contracted axis."""
    cpu, rows, codes = cpus.this_cpu(), len(x), x.dtype == jnp.int8
    crossovers = cpus.crossovers(q, cpu)
    rounds = activations == "int8" and not codes
    if budget.is_small(q, cpu.few_weights):
        # Rounding many rows would cost more than it saves.
        rounds &= rows < min(crossovers.int8_tiles, _MOST_SMALL_ROUNDED_ROWS)
    if rounds and rows >= crossovers.int8_tiles and (kernel := _int8_tiles(rows, q, cpu)):
        return kernel

    strips = not codes and crossovers.strips <= rows <= cpu.strip_rows
    strips &= fits_strips(q)
    rounds &= not (strips and rows >= crossovers.unrounded_strips)
    floats = not codes and not strips
    candidates = {
        _INT32: codes and rows <= _MOST_INT32_ROWS,
        _ROUNDED: rounds and fits_rounded_rows(q),
        _LOOKUP: floats and rows <= crossovers.lookup and fits_lookup(q.layout),
        _FLOAT: floats and rows <= crossovers.float_rows,
    }
    for row_kernel, applies in candidates.items():
        if applies and q.layout.block_size >= 8 and row_kernel.rows_at_once(q):
            return compiled_once(_in_pieces(row_kernel, rows, q))
    return compiled_once(_tied(by_strips, slab=budget.slab(rows, q))) if strips else None


def _in_pieces(kernel: _RowKernel, rows: int, q: QuantizedTensor) -> Kernel:
    """A row kernel, run on as many rows and columns at once as the budget allows."""
    # Lines of words that are 4 KB apart share one set of the cache, which holds eight.
    crowded = q.shape[1] % 2048 == 0 and q.layout.format.bits == 8 and q.layout.block_size == 32
    halve = crowded and kernel.rows_at_once(halved(q)) >= min(rows, 2)
    q = halved(q) if halve else q
    if budget.is_too_wide(q, rows, kernel.row_bytes(q)):
        return functools.partial(
            budget.in_column_pieces, lambda x, piece: _in_pieces(kernel, rows, piece)(x, piece)
        )
    # A piece of columns has a budget of its own, which one row's tables may pass.
    run = functools.partial(budget.in_row_pieces, kernel.run, max(kernel.rows_at_once(q), 1))
    return (lambda x, q: run(*in_half_blocks(x, q))) if halve else run


def _int8_tiles(rows: int, q: QuantizedTensor, cpu: cpus.Cpu) -> Kernel | None:
    depth, columns = q.shape
    tiling = budget.tiling(rows, depth, q, "cpu", 1, cpu.int8_share, cpu.int8_caches)
    if depth > LONGEST_DEPTH or tiling.size < min(columns, budget.NARROWEST_TILE):
        return None
    fallback = budget.tiling(1, depth, q, "cpu", itemsize=4, share=0.2)
    # The library's dot takes several times as long on some widths, such as 80.
    fallback = fallback._replace(size=min(fallback.size, budget.NARROWEST_TILE))
    return _tied(int8_tiles, tiling=tiling, fallback=fallback)


def _exact_tiles(x: jax.Array, q: QuantizedTensor, platform: str) -> Kernel:
    (depth, columns), itemsize = q.shape, 1 if x.dtype == jnp.int8 else 4
    if platform == "cpu" and itemsize == 4 and cpus.this_cpu().fast_dots:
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


def _tied(kernel: Callable[..., jax.Array], **options: Any) -> Kernel:
    return lambda x, q: kernel(*tie(x, q), **options)
