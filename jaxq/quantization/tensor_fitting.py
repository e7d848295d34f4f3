"""Fitting all of a tensor's scales, whichever values share them and however they are stored.

Arrays are in the tensor's own orientation.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.codes.formats import FloatFormat, SignFormat, is_power_of_two
from jaxq.codes.rounding import TINY, divide, largest_value
from jaxq.quantization.fitting import Fit, cover, fit_grid, fits
from jaxq.quantization.levels import to_levels
from jaxq.quantization.pieces import by_groups, by_tiles
from jaxq.quantization.planning import Plan
from jaxq.quantization.ranges import value_range
from jaxq.quantization.signs import in_one_pass
from jaxq.tensors.grid import Grid
from jaxq.tensors.layout import Layout

Range = tuple[jax.Array, jax.Array]


def group_ranges(x: jax.Array, layout: Layout) -> Range:
    """The least and greatest value of each group of each column."""
    axis, whole = layout.tensor_axis, layout.length % layout.group_size == 0

    def ends(groups: jax.Array, _: None) -> list[jax.Array]:
        return [end.squeeze(axis) for end in value_range(groups, axis, whole)]

    low, high = by_groups(ends, x, None, layout.group_size, axis)
    return low, high


def fit_scales(
    x: jax.Array,
    ends: Range,
    plan: Plan,
    fit: Fit,
    zero_point: jax.Array | None,
    super_scale: jax.Array | None,
    importance: jax.Array | None,
) -> tuple[Grid, Grid | None]:
    """Fit both levels of scales, given `group_ranges`. One that cannot be stored is NaN."""
    element, format, float32 = plan.layout.format, plan.scaling.format, np.dtype(np.float32)
    first = fit
    if format is not None:
        first = dataclasses.replace(fit, scale_dtype=float32, signed=format.signed)
    if isinstance(format, FloatFormat) and is_power_of_two(format):
        least = max(plan.scaling.unit * 2.0**-format.bias, TINY)
        first = dataclasses.replace(first, least_power=least)

    if x.size == 0 or (fit.method == "minmax" and not isinstance(element, SignFormat)):
        if plan.shared and zero_point is not None:
            zero_point = zero_point.ravel()[:1].reshape([1] * x.ndim)
        grid = cover(*_pool(ends, plan), element, first, zero_point)
    else:
        grid = _search(x, importance, plan, first, zero_point)
    grid = _cast(grid, first.scale_dtype, fits(grid, element, first.scale_dtype))
    if format is None:
        return grid, None

    dtype = float32 if plan.super_shared else fit.scale_dtype  # One number costs nothing.
    fitted = plan.two_level and super_scale is None
    if fitted and plan.super_shared and fit.method == "minmax" and isinstance(element, FloatFormat):
        # NVFP4's rule. Dividing in two steps could be a bit off.
        largest = jnp.maximum(-ends[0], ends[1]).max(keepdims=True, initial=0)
        super_scale = jnp.maximum(divide(largest, element.max * format.max), TINY)
    covers = fit.method != "mse" and not isinstance(element, SignFormat)
    grid, super_grid = to_levels(grid, plan, dtype, super_scale, covers)
    if fitted and super_grid is not None:
        sizes = jnp.abs(jnp.stack(jax.tree.leaves(super_grid)))
        super_grid = _cast(super_grid, dtype, (sizes <= largest_value(dtype)).all(0))
    return grid, super_grid


def _cast(grid: Grid, dtype: np.dtype[Any], storable: jax.Array) -> Grid:
    offset = None if grid.offset is None else grid.offset.astype(dtype)
    return Grid(jnp.where(storable, grid.scale, jnp.nan).astype(dtype), grid.zero_point, offset)


def _pool(ends: Range, plan: Plan) -> Range:
    """The range of all the groups that share each scale."""
    low, high = ends
    if plan.shared and low.size:
        return low.min(keepdims=True), high.max(keepdims=True)
    if plan.shared:
        shape = [1] * low.ndim
        shape[plan.layout.tensor_axis] = plan.layout.groups
        return jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32)
    if columns := plan.scaling.columns:
        axis = plan.layout.column_axis
        low = by_groups(lambda run, _: run.min(axis), low, None, columns, axis)
        high = by_groups(lambda run, _: run.max(axis), high, None, columns, axis)
    return low, high


def _search(
    x: jax.Array, importance: jax.Array | None, plan: Plan, fit: Fit, zero_point: jax.Array | None
) -> Grid:
    """Fit grids in a way that looks at every value many times, and so a tile at a time."""
    layout, columns = plan.layout, plan.scaling.columns
    axis, format = layout.axis, layout.format
    both = x, None if importance is None else jnp.broadcast_to(importance, x.shape)
    if plan.shared:
        first = None if zero_point is None else zero_point.ravel()[:1]
        values, importance = jax.tree.map(lambda a: a.astype(jnp.float32).ravel(), both)
        grid = fit_grid(values, -1, format, fit, first, importance)
        return jax.tree.map(lambda a: a.reshape([1] * x.ndim), grid)

    def fit_groups(groups: Any, zero: Any) -> Grid:
        # Three axes, because a product and a sum over seven crash JAX 0.10.
        before, after = groups[0].shape[:axis], groups[0].shape[axis:][1:]
        outer, inner = math.prod(before), math.prod(after)
        groups = jax.tree.map(
            lambda a: a.astype(jnp.float32).reshape(outer, a.shape[axis], inner), groups
        )
        values, importance = lax.optimization_barrier(groups)
        zero = None if zero is None else zero.reshape(outer, 1, inner)
        grid = fit_grid(values, -2, format, fit, zero, importance)
        return jax.tree.map(lambda part: part.reshape(*before, *after), grid)

    def fit_in_place(groups: jax.Array, _: None) -> Grid:
        grid = fit_grid(groups, layout.tensor_axis, format, fit, None)
        return jax.tree.map(lambda part: part.squeeze(layout.tensor_axis), grid)

    def fit_blocks(blocks: Any, zero: Any) -> Grid:
        return fit_groups(
            jax.tree.map(lambda a: lax.collapse(a.mT, a.ndim - 3, a.ndim - 1), blocks), zero
        )

    def fit_tile(tile: Any, zero: Any) -> Grid:
        stored = jax.tree.map(layout.swap, lax.optimization_barrier(tile))
        fit_run: Any = fit_groups
        if columns:
            fit_run = functools.partial(by_groups, fit_blocks, size=columns, axis=-1)
        return by_groups(fit_run, stored, zero, layout.group_size, axis)

    ragged = layout.length % layout.group_size
    if in_one_pass(format, layout.group_size) and not (columns or ragged) and importance is None:
        return by_groups(fit_in_place, x, None, layout.group_size, layout.tensor_axis)
    if x.ndim == 1:
        return fit_tile(both, zero_point)
    zero_point = jax.tree.map(layout.swap, zero_point)
    grid = by_tiles(fit_tile, both, zero_point, layout.column_axis, columns or 1)
    return jax.tree.map(layout.swap, grid)
