"""The product of two quantized tensors. The smaller is unpacked, and the larger stays packed.

Integer codes are summed in int32 and scaled at the end, as long as the scales are the same along
the contracted axis. Otherwise each block is scaled as it is summed.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.codes import checks
from jaxq.codes.packing import repeat
from jaxq.codes.rounding import divide
from jaxq.contraction import matmul, result_shape, turned
from jaxq.kernels import budget
from jaxq.kernels.fields import centred_ladder
from jaxq.kernels.hopper import has_hopper
from jaxq.kernels.rows.integers import coded_rows, fits_coded_rows, rounded_row_bytes
from jaxq.kernels.shortcut import with_shortcut
from jaxq.tensors.dequantization import dequantize
from jaxq.tensors.grid import Grid, apply_grid, code_nearest_zero
from jaxq.tensors.tensor import QuantizedTensor, per_column, plain_grid

_INT32_MAX = 2**31 - 1
# What a raw result holds where a scale is NaN. No sum reaches it.
_NOT_A_NUMBER = np.int32(-(2**31))
# The sum of one operand's codes must fit int32.
_LONGEST_SUM = _INT32_MAX // 255


class _Sums(NamedTuple):
    """Along the contracted axis, in int32: the sum of `a * b`, and those of `a` and of `b`."""

    products: jax.Array
    a: jax.Array
    b: Any


def float_product(a: QuantizedTensor, b: QuantizedTensor, dtype: Any, has_bias: bool) -> jax.Array:
    """`a @ b` in float32, on its way to `dtype`. Without a bias, a kernel may cast it."""
    if has_hopper():
        from jaxq.kernels.hopper.products import fits_pair, pair_dot

        if fits_pair(a, b, dtype):
            return with_shortcut(
                _as_dtype, pair_dot, a, b, dtype=jnp.float32 if has_bias else dtype
            )
    if a.size > b.size:
        return turned(functools.partial(float_product, dtype=dtype, has_bias=has_bias), a, b)
    return _in_float32(a, b)


def _as_dtype(a: QuantizedTensor, b: QuantizedTensor, dtype: Any) -> jax.Array:
    return (turned(_in_float32, a, b) if a.size > b.size else _in_float32(a, b)).astype(dtype)


def _in_float32(a: QuantizedTensor, b: QuantizedTensor) -> jax.Array:
    if a.size and not _obstacle(a, b) and a.shape[-1] <= _LONGEST_SUM:
        return _scaled_sums(a, b)
    if not _fits_blocks(a, b):
        return _by_floats(a, b)
    return lax.platform_dependent(a, b, cpu=_by_blocks, default=_by_floats)


def int32_product(a: QuantizedTensor, b: QuantizedTensor, bias: jax.Array | None) -> jax.Array:
    """`(a.codes - a.zero_point) @ (b.codes - b.zero_point) + bias`, once `check_int32` passes."""

    def product(a: QuantizedTensor, b: QuantizedTensor) -> jax.Array:
        grids = _grids(a, b)
        sums = _sums(a, b, *(0 if grid.zero_point is None else grid.zero_point for grid in grids))
        failed = jnp.isnan(grids[0].scale) | jnp.isnan(grids[1].scale)
        return _like_matmul(jnp.where(failed, _NOT_A_NUMBER, sums.products), a, b)

    if a.shape[-1] == 0:
        total = jnp.zeros(result_shape(a.shape, b.shape), jnp.int32)
    else:
        total = turned(product, a, b) if a.size > b.size else product(a, b)
    if bias is None:
        return total
    # A bias that is traced could not be checked, so the sum saturates.
    low, high = -_INT32_MAX - jnp.minimum(total, 0), _INT32_MAX - jnp.maximum(total, 0)
    bias = jnp.clip(jnp.broadcast_to(bias.astype(jnp.int32), total.shape), low, high)
    return jnp.where(total == _NOT_A_NUMBER, total, total + bias)


def check_int32(a: QuantizedTensor, b: QuantizedTensor, bias: checks.AnyArray | None) -> None:
    """Raise unless `int32_product` is sure to be exact."""
    problem = "cannot give preferred_element_type=int32"
    if obstacle := _obstacle(a, b):
        raise ValueError(f"{problem}: {obstacle}, or leave it out for a float result")
    largest = a.shape[-1]
    for name, q in (("a", a), ("b", b)):
        if _real_zero(q):
            raise ValueError(
                f"{problem}: {name} has an offset or a float zero point; quantize it with an "
                "integer zero_point, or leave it out for a float result"
            )
        largest *= max(_reach(q, zero) for zero in _extremes(q.grid.zero_point))
    if bias is not None and checks.is_concrete(bias):
        largest += max(map(abs, _extremes(bias)))
    elif bias is not None and not np.can_cast(bias.dtype, np.int32):
        raise TypeError(f"bias has dtype {bias.dtype}, which int32 cannot hold; cast it to int32")
    if largest > _INT32_MAX:
        zero_points = [q.grid.zero_point for q in (a, b)]
        traced = "" if checks.is_concrete(*zero_points) else " pass zero points as int8 or uint8,"
        raise ValueError(
            f"{problem}: a sum of {a.shape[-1]} products of {a.format.name} and {b.format.name} "
            f"could reach {largest}, which overflows;{traced} split the contracted axis, or leave "
            "it out for a float result"
        )


def _obstacle(a: QuantizedTensor, b: QuantizedTensor) -> str | None:
    """Why the whole contracted axis cannot be summed in integers, and the remedy."""
    for name, q, axis in (("a", a, -1), ("b", b, max(-2, -b.ndim))):
        if q.basis is not None:
            return f"{name} is stored reordered, scaled or rotated; quantize it plainly"
        if q.layout.format.ladder is None:
            return (
                f"{name} is {q.format.name}, whose values are not integers; use an integer format"
            )
        if jax.eval_shape(lambda q: q.scale, q).shape[axis] > 1:
            return (
                f"the scales of {name} vary along the contracted axis; quantize it with "
                f"axis={axis} and group_size='channel' or 'tensor'"
            )
    return None


def _has_integer_zero(q: QuantizedTensor) -> bool:
    return q.grid.zero_point is not None and jnp.issubdtype(q.grid.zero_point.dtype, jnp.integer)


def _real_zero(q: QuantizedTensor) -> bool:
    """Whether the place of zero may lie between two codes."""
    grid = jax.eval_shape(plain_grid, q)
    return grid.offset is not None or not (grid.zero_point is None or _has_integer_zero(q))


def _extremes(integers: checks.AnyArray | None) -> tuple[int, int]:
    if integers is None or integers.size == 0:
        return 0, 0
    if not checks.is_concrete(integers):
        return int(jnp.iinfo(integers.dtype).min), int(jnp.iinfo(integers.dtype).max)
    return checks.extremes(integers)


def _reach(q: QuantizedTensor, zero: int) -> int:
    """The largest distance from `zero` to a code."""
    return int(max(q.layout.format.max - zero, zero - q.layout.format.min))


def _sure_reach(q: QuantizedTensor) -> int:
    """`_reach` from whichever code `_scaled_sums` takes as zero."""
    has_zero = _has_integer_zero(q) or _real_zero(q)
    return _reach(q, int(q.layout.format.min) if has_zero else 0)


def _grids(a: QuantizedTensor, b: QuantizedTensor) -> list[Grid]:
    """Both grids, as `[..., M, 1]` and `[..., 1, N]`. Zero points keep their dtype."""

    def grid(q: QuantizedTensor, axis: int) -> Grid:
        layout, q = q.layout, per_column(q)

        def oriented(part: jax.Array) -> jax.Array:
            if layout.groups > 1:
                part = repeat(part, layout.group_size, layout.length, layout.axis)
            part = layout.swap(part) if q.ndim > 1 else part[:, None]
            return part[..., :1] if axis == -1 else part[..., :1, :]

        return jax.tree.map(oriented, plain_grid(q)._replace(zero_point=q.grid.zero_point))

    return [grid(a, -1), grid(b, -2)]


def _sums(a: QuantizedTensor, b: QuantizedTensor, zero_a: Any, zero_b: Any) -> _Sums:
    """Sums of `code - zero`. They may wrap around on the way, but not if the result fits."""
    (base_a, _), (base_b, rung) = (centred_ladder(q.layout.format) for q in (a, b))
    depth = a.shape[-1]
    x = jnp.atleast_2d(a.codes.astype(jnp.int32) - base_a)
    shift_a, shift_b = (
        base - (zero if isinstance(zero, int) else zero.astype(jnp.int32))
        for base, zero in ((base_a, zero_a), (base_b, zero_b))
    )
    of_b = not isinstance(shift_a, int) or shift_a != 0
    # A row of ones gives the sums of b.
    rows = (
        jnp.concatenate([x, jnp.ones_like(x, shape=(*x.shape[:-2], 1, depth))], -2) if of_b else x
    )
    totals = rung * matmul(rows.astype(jnp.int8), b)
    totals = totals[..., None] if b.ndim == 1 else totals
    x_sums = x.sum(-1, keepdims=True, dtype=jnp.int32)
    b_sums = totals[..., -1:, :] + depth * shift_b if of_b else 0
    products = totals[..., : x.shape[-2], :] + shift_b * x_sums + shift_a * b_sums
    return _Sums(products, x_sums + depth * shift_a, b_sums)


def _scaled_sums(a: QuantizedTensor, b: QuantizedTensor) -> jax.Array:
    def split(q: QuantizedTensor, grid: Grid) -> tuple[Any, Any]:
        """A whole code near zero, and the value that it stands for, if that may not be 0."""
        zero = code_nearest_zero(grid, q.layout.format)
        return (0, None) if zero is None else (zero, apply_grid(zero, grid))

    grid_a, grid_b = _grids(a, b)
    (zero_a, offset_a), (zero_b, offset_b) = split(a, grid_a), split(b, grid_b)
    sums = _sums(a, b, zero_a, zero_b)
    total = sums.products * grid_a.scale * grid_b.scale
    if offset_b is not None:
        total += sums.a * grid_a.scale * offset_b
    if offset_a is not None:
        total += offset_a * sums.b * grid_b.scale
    if offset_a is not None and offset_b is not None:
        total += offset_a * offset_b * a.shape[-1]
    total = _like_matmul(total, a, b)
    if a.shape[-1] * _sure_reach(a) * _sure_reach(b) <= _INT32_MAX:
        return total
    # The sums may have wrapped around. A float product is precise enough to tell how often.
    turn = _like_matmul(2.0**32 * grid_a.scale * grid_b.scale, a, b)
    return total + turn * jnp.round(divide(_by_floats(a, b) - total, turn))


def _like_matmul(product: jax.Array, a: QuantizedTensor, b: QuantizedTensor) -> jax.Array:
    """Drop the axes that were added to vectors."""
    return product.squeeze([axis for axis, q in ((-2, a), (-1, b)) if q.ndim == 1])


def _fits_blocks(a: QuantizedTensor, b: QuantizedTensor) -> bool:
    """Whether each of b's blocks meets one scale of a, whose codes the 16-bit kernel can take."""
    format, layout = a.layout.format, b.layout
    if b.ndim != 2 or layout.swapped or a.axis != -1 or a.size == 0 or a.basis or b.basis:
        return False
    symmetric = format.ladder is not None and format.min < 0 and a.grid.zero_point is None
    aligned = a.layout.groups == 1 or a.layout.group_size % layout.group_size == 0
    fits = symmetric and not _real_zero(a) and fits_coded_rows(layout, int(-format.min))
    return aligned and fits and budget.rows_at_once(b, rounded_row_bytes(b)) > 0


def _by_blocks(a: QuantizedTensor, b: QuantizedTensor) -> jax.Array:
    a, b = per_column(a), per_column(b)
    run = -(-a.layout.group_size // b.layout.group_size)
    scales = repeat(a.layout.swap(plain_grid(a).scale), run, b.layout.groups, -1)
    scales = jnp.broadcast_to(scales, (*a.shape[:-1], b.layout.groups))
    codes, scales = (x.reshape(-1, x.shape[-1]) for x in (a.codes.astype(jnp.float32), scales))
    at_once = budget.rows_at_once(b, rounded_row_bytes(b))
    return budget.in_row_pieces(coded_rows, at_once, codes, b, scales).reshape(*a.shape[:-1], -1)


def _by_floats(a: QuantizedTensor, b: QuantizedTensor) -> jax.Array:
    return matmul(dequantize(a, jnp.float32), b)
