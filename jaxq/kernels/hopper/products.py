"""Which products the Hopper kernel takes, and the form that it needs their operands in."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.codes.formats import FORMATS, FloatFormat, IntFormat
from jaxq.codes.rounding import bfloat16_terms
from jaxq.kernels.fields import centred_ladder, split_blocks
from jaxq.kernels.hopper.pipeline import multiply
from jaxq.kernels.hopper.weights import (
    BLOCKS_ABREAST,
    TILE,
    Weights,
    as_bytes,
    as_codes,
    as_values,
)
from jaxq.kernels.tiles.int8 import LONGEST_DEPTH
from jaxq.tensors.grid import Grid, apply_grid
from jaxq.tensors.layout import Layout
from jaxq.tensors.scaling import Scaling
from jaxq.tensors.tensor import QuantizedTensor, plain_grid

_BYTE_DTYPES = {FORMATS[name]: jnp.dtype(name) for name in ("int8", "float8_e4m3fn", "float8_e5m2")}
_LARGEST_BFLOAT16_INTEGER = 256


def hopper_kernel(
    x: jax.Array, q: QuantizedTensor
) -> Callable[[jax.Array, QuantizedTensor], jax.Array] | None:
    """What gives `x @ q`, if the kernel can."""
    layout = q.layout
    if layout.swapped or q.shape[1] % TILE or layout.word_bits != 16:
        return None
    unpadded = layout.length % TILE == 0 and layout.group_size % 32 == 0
    if x.dtype == jnp.int8:
        return _by_bytes if unpadded and layout.format.bits == 8 else None
    if unpadded and _has_quick_codes(layout):
        return _by_codes
    fits = layout.blocks % BLOCKS_ABREAST == 0 and layout.block_size in (16, 32)
    return _by_values if fits else None


def fits_pair(a: QuantizedTensor, b: QuantizedTensor, dtype: Any) -> bool:
    """Whether `pair_dot` serves `a @ b`, with a result of `dtype`."""

    def is_bytes(q: QuantizedTensor) -> bool:
        only_scales = len(jax.tree.leaves(q)) == 2 and q.scaling == Scaling()
        return q.size > 0 and only_scales and q.layout.groups == 1 and q.format in _BYTE_DTYPES

    is_tiled = b.ndim == 2 and not any(size % TILE for size in b.shape)
    if not (is_tiled and (a.axis, b.axis) == (-1, -2) and is_bytes(a) and is_bytes(b)):
        return False
    integers = [isinstance(q.format, IntFormat) for q in (a, b)]
    if all(integers):
        return len(b) <= LONGEST_DEPTH and jnp.dtype(dtype).itemsize in (2, 4)
    return not any(integers) and dtype == jnp.bfloat16  # Sums of FP8 keep about 14 bits.


def pair_dot(a: QuantizedTensor, b: QuantizedTensor, dtype: Any) -> jax.Array:
    """`a @ b` on 8-bit tensor cores. Both keep their codes in the order of memory."""
    words, scale = a.layout.swap(a.words), a.layout.swap(_grid(a).scale)
    x = lax.bitcast_convert_type(words, _BYTE_DTYPES[a.format]).reshape(-1, len(b))
    x = x ^ -128 if x.dtype == jnp.int8 else x  # On bytes, XLA fuses this with the transpose.
    row_scale = scale if scale.size == 1 else jnp.broadcast_to(scale, (*a.shape[:-1], 1))
    weights = as_bytes(b.words, _grid(b).scale.ravel(), _BYTE_DTYPES[b.format])
    return multiply(x, weights, dtype, row_scale.ravel()).reshape(*a.shape[:-1], -1)


def _by_bytes(x: jax.Array, q: QuantizedTensor) -> jax.Array:
    in_memory_order = x.reshape(len(x), -1, 2, q.layout.streams).mT.reshape(x.shape)
    return multiply(in_memory_order, as_bytes(q.words, None, jnp.int8), jnp.int32)


def _has_quick_codes(layout: Layout) -> bool:
    format = layout.format
    decodes = isinstance(format, IntFormat)
    if isinstance(format, FloatFormat):
        # Its decoding multiplies by 2**(121 - bias), and large codes could overflow a sum.
        in_range = 0 <= format.bias < 113 and format.max < 2**16
        decodes = format.signed and format.subnormals and in_range
    fills_runs = layout.groups == 1 or layout.group_size.bit_count() == 1
    return format.bits in (4, 8) and decodes and fills_runs


def _by_codes(x: jax.Array, q: QuantizedTensor) -> jax.Array:
    layout, grid, each = q.layout, _grid(q), (q.layout.groups, q.shape[1])
    scale = grid.scale if layout.groups == 1 else jnp.broadcast_to(grid.scale, each)
    if grid.offset is None and _has_near_zero(q):
        zero = 0 if q.grid.zero_point is None else jnp.broadcast_to(q.grid.zero_point, each)
        return _in_terms(x, as_codes(q.words, scale, zero, layout), x.dtype)

    # Codes count from the middle one, and what that stands for is the same for a whole group.
    middle, _ = centred_ladder(layout.format)
    product = _in_terms(x, as_codes(q.words, scale, middle, layout), jnp.float32)
    sums = layout.split(x.astype(jnp.float32), -1).sum(-1)
    values = apply_grid(jnp.full(each, middle, jnp.float32), grid)
    return (product + jnp.matmul(sums, values, precision=lax.Precision.HIGHEST)).astype(x.dtype)


def _has_near_zero(q: QuantizedTensor) -> bool:
    """Whether each code less its zero point is sure to be exact in bfloat16."""
    zero_point, format = q.grid.zero_point, q.layout.format
    if zero_point is None or not jnp.issubdtype(zero_point.dtype, jnp.integer):
        return zero_point is None
    limits = jnp.iinfo(zero_point.dtype)
    return max(format.max - limits.min, limits.max - format.min) <= _LARGEST_BFLOAT16_INTEGER


def _by_values(x: jax.Array, q: QuantizedTensor) -> jax.Array:
    layout, terms = q.layout, 2 if x.dtype == jnp.bfloat16 else 3
    weights = as_values(q.words, _grid(q), layout, terms)
    abreast = split_blocks(x, layout).reshape(len(x), -1, BLOCKS_ABREAST, layout.block_size).mT
    return _in_terms(abreast.reshape(len(x), -1), weights, x.dtype)


def _grid(q: QuantizedTensor) -> Grid:
    """In float32, but for 16-bit floats, which the kernel reads as they are stored."""

    def loadable(part: jax.Array) -> jax.Array:
        return part if part.dtype in (jnp.bfloat16, jnp.float16) else part.astype(jnp.float32)

    return jax.tree.map(loadable, q.grid if q.scaling.format is None else plain_grid(q))


def _in_terms(x: jax.Array, weights: Weights, dtype: Any) -> jax.Array:
    """Wider floats are split exactly into bfloat16 terms, which become more rows."""
    if x.dtype == jnp.bfloat16:
        return multiply(x, weights, dtype)
    terms = bfloat16_terms(x.astype(jnp.float32), 2 if x.dtype == jnp.float16 else 3)
    products = multiply(jnp.concatenate(terms), weights, jnp.float32)
    return products.reshape(len(terms), len(x), -1).sum(0).astype(dtype)
