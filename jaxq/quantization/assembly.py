"""Putting a `QuantizedTensor` together from codes and scales."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxq.codes import checks, minifloat
from jaxq.codes.formats import FloatFormat, FormatLike, SignFormat, SuperGroupSize, get_element
from jaxq.codes.packing import codes_to_fields, in_runs, saturate
from jaxq.quantization.given import given_grid, given_super_grid
from jaxq.quantization.planning import GroupSize, Plan, make_plan
from jaxq.tensors.basis import Basis
from jaxq.tensors.grid import Grid
from jaxq.tensors.tensor import QuantizedTensor, spread


def from_codes(
    codes: ArrayLike,
    format: FormatLike,
    scale: ArrayLike,
    zero_point: ArrayLike | None = None,
    axis: int | None = None,
    group_size: GroupSize | None = None,
    *,
    offset: ArrayLike | None = None,
    dtype: DTypeLike = jnp.float32,
    scale_format: FormatLike | None = None,
    super_group_size: SuperGroupSize | None = None,
    super_scale: ArrayLike | None = None,
    super_offset: ArrayLike | None = None,
    order: ArrayLike | None = None,
) -> QuantizedTensor:
    """Build the tensor `scale * (codes - zero_point)`, or `scale * codes + offset`, losing nothing.

    Args:
        codes: Unpacked integers. A float format takes bit patterns, or an array of its dtype.
        offset: Shaped like `scale`.
        dtype: The float type that the tensor stands for.
        super_offset: What multiplies `offset`, as `super_scale` does `scale`.
        order: The index along `axis` that each position of `codes` holds, where groups were formed
            after a permutation, as in GPTQ's act-order.

    The other arguments are those of `quantize`.

    >>> from_codes(jnp.array([3, 8, 15]), "uint4", scale=0.5, zero_point=8)[:].tolist()
    [-2.5, 0.0, 3.5]
    """
    codes = checks.code_array(codes, "codes", get_element(format))
    if zero_point is not None and offset is not None:
        raise ValueError("zero_point and offset are two ways to say one thing; pass only one")
    if scale is None:
        raise TypeError("scale is None, but codes need one; pass 1.0 to leave them unscaled")
    given, shape = (scale, zero_point, offset), codes.shape
    plan = make_plan(
        shape, format, axis, group_size, scale_format, super_group_size, given, super_scale
    )
    if (super_offset is not None) != (plan.two_level and offset is not None):
        raise ValueError("super_offset goes with offset and super_scale; pass all three")
    grid, super_grid = Grid(*given_grid(shape, plan, *given)), None
    if plan.two_level:
        super_scale = 1.0 if super_scale is None else super_scale
        parts = given_super_grid(shape, plan, super_scale, super_offset)
        super_grid = Grid(parts[0], None, parts[1])
    q, usable = _from_codes(codes, grid, super_grid, plan, checks.float_dtype(dtype, "dtype"))
    if checks.is_concrete(usable) and not usable:
        element = plan.layout.format
        what = "the bits of a NaN or Inf" if isinstance(element, FloatFormat) else "a 0"
        raise ValueError(f"codes holds {what}, which a {element.name} tensor cannot; replace them")
    if order is None:
        return q
    length, axis = q.layout.length, q.layout.axis
    stored = _permutation(order, length).reshape(length, *[1] * (-axis - 1))
    return dataclasses.replace(q, basis=Basis(length, spread(stored, q.words.shape, axis)))


def _permutation(order: ArrayLike, length: int) -> jax.Array:
    array = checks.as_array(order)
    fits = array.shape == (length,) and jnp.issubdtype(array.dtype, jnp.integer)
    if not fits or (checks.is_concrete(array) and (np.sort(array) != np.arange(length)).any()):
        raise ValueError(
            f"order is {array.dtype}{list(array.shape)}, but must hold each integer from 0 to "
            f"{length - 1} once; pass np.argsort of each index's group"
        )
    return checks.to_device(array.astype(np.int32))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _from_codes(
    codes: jax.Array, grid: Grid, super_grid: Grid | None, plan: Plan, dtype: np.dtype[Any]
) -> tuple[QuantizedTensor, jax.Array]:
    layout, format = plan.layout, plan.layout.format
    axis = layout.tensor_axis
    within = jnp.asarray(saturate(codes, format))
    fields = codes_to_fields(layout.split(within, axis), format)
    # XLA would take seconds to fold a comparison that is never true.
    invalid = [within != codes] if checks.may_exceed(codes.dtype, format) else []
    if isinstance(format, SignFormat) and not format.zero:
        invalid.append(codes == 0)
    if isinstance(format, FloatFormat):
        invalid.append(~jnp.isfinite(minifloat.to_values(codes, format)))
    usable = jnp.ones([1] * codes.ndim, bool)
    if invalid:
        usable = ~layout.split(functools.reduce(jnp.logical_or, invalid), axis).any(axis)
    return assemble(layout.pack(fields), grid, super_grid, usable, plan, dtype)


def assemble(
    words: jax.Array,
    grid: Grid,
    super_grid: Grid | None,
    usable: jax.Array,
    plan: Plan,
    dtype: np.dtype[Any],
) -> tuple[QuantizedTensor, jax.Array]:
    """Make the tensor, and say whether all of it is usable.

    Only `words` is in the stored orientation. `usable` has an entry for each group of each column,
    and a scale turns NaN if a group that it serves is not. Under a small scale format, `grid` holds
    float32 codes.
    """
    layout, axis, scaling = plan.layout, plan.layout.tensor_axis, plan.scaling
    bad = ~usable
    if scaling.columns:
        bad = in_runs(bad, scaling.columns, layout.column_axis).any(layout.column_axis)
    for part in jax.tree.leaves(grid):  # Under `jit`, given ones have not been checked.
        bad |= ~jnp.isfinite(part)
    if super_grid is None:
        grid = _spoil(grid, bad)
    else:
        bad = in_runs(bad, scaling.run, axis).any(axis)
        for part in jax.tree.leaves(super_grid):
            bad |= ~jnp.isfinite(part)
        super_grid = _spoil(super_grid, bad)
    grids = jax.tree.map(layout.swap, (scaling.store(grid), super_grid))
    grid, super_grid = jax.tree.map(lambda part: spread(part, words.shape, layout.axis), grids)
    return QuantizedTensor(words, grid, layout, dtype, super_grid, scaling), ~bad.any()


def _spoil(grid: Grid, bad: jax.Array) -> Grid:
    sharing = [axis for axis, size in enumerate(grid.scale.shape) if size == 1]
    return grid._replace(scale=jnp.where(bad.any(sharing, keepdims=True), jnp.nan, grid.scale))
