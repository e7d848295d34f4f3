"""`quantize`: from floats to a `QuantizedTensor`."""

import dataclasses
import functools
from typing import Any, NoReturn, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxq import checks
from jaxq.assembly import assemble
from jaxq.fitting import Fit, Method, fit_grid, fits
from jaxq.formats import FloatFormat, FormatLike, SuperGroupSize, is_asymmetric, is_power_of_two
from jaxq.given import given_grid, given_super_grid
from jaxq.grid import Grid, to_fields
from jaxq.levels import to_levels
from jaxq.packing import codes_to_fields, split_axis
from jaxq.planning import GroupSize, Plan, make_plan
from jaxq.rounding import FLOAT32_MAX, Rounding, absmax, largest_value
from jaxq.tensor import QuantizedTensor


def quantize(
    x: ArrayLike,
    format: FormatLike,
    *,
    axis: int | None = None,
    group_size: GroupSize | None = None,
    scale: ArrayLike | None = None,
    zero_point: ArrayLike | None = None,
    rounding: Rounding = "even",
    key: jax.Array | None = None,
    fit: Method = "minmax",
    percentile: float = 99.9,
    scale_dtype: DTypeLike = jnp.bfloat16,
    scale_format: FormatLike | None = None,
    super_group_size: SuperGroupSize | None = None,
    super_scale: ArrayLike | None = None,
) -> QuantizedTensor:
    """Round a float array to a few bits a value.

    Args:
        x: Finite floats. Under `jit`, where nothing can raise, a NaN or Inf makes its group NaN.
        format: A name such as "int4", a dtype such as `jnp.int4`, or a format value.
        axis: The axis that groups run along, normally the one that a product contracts.
            By default -2, or -1 for a vector.
        group_size: How many values share a scale: a length, which need not divide the axis,
            "channel" for the whole axis, "tensor", or `(rows, columns)` for 2-D blocks. By default
            the format's own, else 32, or "channel" at 8 bits; a given `scale` that is a scalar, or
            has one entry per channel, implies its own.
        scale: Scales to use in place of fitted ones, with an entry per group along `axis`.
        zero_point: The code that means zero, shaped like `scale`. With a given `scale` it
            defaults to 0. If neither is given, unsigned formats fit an offset.
        rounding: "even" or "away" for ties, or "stochastic", which needs `key`.
        fit: "minmax" covers each group's range, "percentile" clips it at `percentile`, and "mse"
            searches for the least squared error.
        scale_dtype: The type of fitted scales and offsets. Codes are chosen after rounding them.
        scale_format: A format of up to 8 bits to store each group's scale and offset in.
        super_group_size: How many values share a second-level scale of `scale_dtype`, which
            multiplies those small scales: a multiple of `group_size`, "channel" or "tensor".
        super_scale: Second-level scales to use in place of fitted ones.

    >>> quantize(jnp.array([0.1, 1.2, -2.5, 6.7]), "int4", scale=0.5).codes.tolist()
    [0, 2, -5, 7]
    """
    x = checks.as_array(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(
            f"x has dtype {x.dtype}, but only real floats can be quantized; cast it to float32, "
            "or use jaxq.from_codes if it holds codes"
        )
    checks.choice(rounding, "rounding", get_args(Rounding))
    if (rounding == "stochastic") != (key is not None):
        raise ValueError("rounding='stochastic' and key=jax.random.key(...) go together; pass both")
    checks.choice(fit, "fit", get_args(Method))
    if not 50 < percentile <= 100:
        raise ValueError(f"percentile={percentile} is out of range; use above 50 and up to 100")
    if scale is not None and fit != "minmax":
        raise ValueError(f"fit={fit!r} has nothing to fit, as scale is given; pass only one")
    how = Fit(fit, float(percentile), checks.scale_dtype(scale_dtype))
    given = scale, zero_point
    plan = make_plan(
        x.shape, format, axis, group_size, scale_format, super_group_size, given, super_scale
    )
    scale, zero_point, _ = given_grid(x.shape, plan, scale, zero_point, None)
    if plan.two_level and scale is not None and super_scale is None:
        super_scale = 1.0
    super_scale, _ = given_super_grid(x.shape, plan, super_scale, None)

    parts = scale, zero_point, super_scale
    q, usable = _quantize(checks.to_device(x), parts, key, plan, how, rounding)
    if checks.is_concrete(usable, x) and not usable:
        _explain_failure(x, how if scale is None else None)
    return q


def _explain_failure(x: checks.AnyArray, fit: Fit | None) -> NoReturn:
    checks.finite(x, "x")
    largest = float(np.abs(np.asarray(x)).max())
    if fit is None and largest <= FLOAT32_MAX:
        raise ValueError("scale is 0 for a group of x that is not all zeros; pass its scale")
    if fit is None or largest > FLOAT32_MAX / 4:
        raise ValueError(f"x reaches {largest:g}, too large for float32 arithmetic; scale x down")
    raise ValueError(
        f"x reaches {largest:g}, too large for scales of scale_dtype={fit.scale_dtype}; "
        "use a wider type, or scale x down"
    )


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _quantize(
    x: jax.Array, given: Any, key: jax.Array | None, plan: Plan, fit: Fit, rounding: Rounding
) -> tuple[QuantizedTensor, jax.Array]:
    layout, scaling, axis = plan.layout, plan.scaling, plan.layout.axis
    stored = layout.swap(x).astype(jnp.float32)
    scale, zero_point, super_scale = jax.tree.map(layout.swap, given)
    groups = layout.split(stored, axis)
    largest = absmax(groups, axis).squeeze(axis)
    if scale is None:
        grid, super_grid = _fit(lax.stop_gradient(stored), plan, fit, zero_point, super_scale)
    else:
        grid = Grid(scale, zero_point, None)
        super_grid = None if super_scale is None else Grid(super_scale, None, None)
    grid, super_grid = lax.optimization_barrier((grid, super_grid))
    plain = scaling.widen(scaling.store(grid), super_grid, axis)
    plain = scaling.repeat_columns(plain, stored.shape[-1])
    usable = jnp.isfinite(largest)
    if scale is not None or super_scale is not None:
        usable &= (plain.scale != 0) | (largest == 0)
    plain = jax.tree.map(lambda part: jnp.expand_dims(part, axis), plain)
    fields = to_fields(groups, plain, layout.format, rounding, key)
    if layout.length % layout.group_size:  # Pad with code 0, so equal tensors have equal words.
        real = layout.split(jnp.ones(stored.shape, bool), axis)
        fields = jnp.where(real, fields, codes_to_fields(0, layout.format))
    return assemble(layout.pack(fields), grid, super_grid, usable, plan, x.dtype)


def _fit(
    stored: jax.Array,
    plan: Plan,
    fit: Fit,
    zero_point: jax.Array | None,
    super_scale: jax.Array | None,
) -> tuple[Grid, Grid | None]:
    """Fit both levels of scales. One that cannot be stored is NaN."""
    element, format, float32 = plan.layout.format, plan.scaling.format, np.dtype(np.float32)

    def cast(grid: Grid, dtype: np.dtype[Any], storable: jax.Array) -> Grid:
        offset = None if grid.offset is None else grid.offset.astype(dtype)
        return Grid(jnp.where(storable, grid.scale, jnp.nan).astype(dtype), grid.zero_point, offset)

    if format is None:
        grid = _fit_groups(stored, plan, fit, zero_point)
        return cast(grid, fit.scale_dtype, fits(grid, element, fit.scale_dtype)), None
    first = dataclasses.replace(fit, scale_dtype=float32, signed=format.signed)
    if is_power_of_two(format):
        assert isinstance(format, FloatFormat)
        least, most = (plan.scaling.unit * end for end in (2.0**-format.bias, format.max))
        first = dataclasses.replace(first, powers=(max(least, 2.0**-126), most))
    grid = _fit_groups(stored, plan, first, zero_point)
    grid = cast(grid, float32, fits(grid, element, float32))
    dtype = float32 if plan.super_shared else fit.scale_dtype  # One number costs nothing.
    grid, super_grid = to_levels(grid, plan, dtype, super_scale, fit.method != "mse")
    if super_grid is not None and super_scale is None:
        sizes = jnp.abs(jnp.stack(jax.tree.leaves(super_grid)))
        super_grid = cast(super_grid, dtype, (sizes <= largest_value(dtype)).all(0))
    return grid, super_grid


def _fit_groups(stored: jax.Array, plan: Plan, fit: Fit, zero_point: jax.Array | None) -> Grid:
    """Fit a grid to the real values alone: a short last group is fitted apart from the others."""
    layout, columns = plan.layout, plan.scaling.columns
    axis, format = layout.axis, layout.format
    if stored.size == 0:
        shape = list(stored.shape)
        shape[-1] = -(-shape[-1] // (columns or 1))
        shape[axis] = layout.groups
        nothing = jnp.zeros(shape, jnp.float32)
        offset = nothing if is_asymmetric(format) and zero_point is None else None
        return Grid(nothing, zero_point, offset)
    if plan.shared:
        first = None if zero_point is None else zero_point.ravel()[:1]
        grid = fit_grid(stored.ravel(), -1, format, fit, first)
        return jax.tree.map(lambda a: a.reshape([1] * stored.ndim), grid)

    def by_runs(function: Any, x: jax.Array, zero: Any, size: int, axis: int) -> Grid:
        whole, rest = divmod(x.shape[axis], size)
        grids = []
        for first, count, length in [(0, whole, size), *([(whole, 1, rest)] if rest else [])]:
            run = lax.slice_in_dim(x, first * size, first * size + count * length, axis=axis)
            own = None if zero is None else lax.slice_in_dim(zero, first, first + count, axis=axis)
            grids.append(function(split_axis(run, count, length, axis), own))
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis), *grids)

    def fit_groups(groups: jax.Array, zero: Any) -> Grid:
        zero = None if zero is None else jnp.expand_dims(zero, axis)
        return jax.tree.map(lambda a: a.squeeze(axis), fit_grid(groups, axis, format, fit, zero))

    def fit_blocks(blocks: jax.Array, zero: Any) -> Grid:
        return fit_groups(lax.collapse(blocks.mT, blocks.ndim - 3, blocks.ndim - 1), zero)

    if columns is None:
        return by_runs(fit_groups, stored, zero_point, layout.group_size, axis)
    by_columns = functools.partial(by_runs, fit_blocks, size=columns, axis=-1)
    return by_runs(by_columns, stored, zero_point, layout.group_size, axis)
