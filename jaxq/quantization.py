"""Making a `QuantizedTensor`, from floats or from existing codes."""

import functools
from typing import Any, Literal, NoReturn, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxq import checks, minifloat
from jaxq.fitting import Fit, Method, fit_grid, fits
from jaxq.formats import FloatFormat, Format, FormatLike, get_format
from jaxq.grid import Grid, to_fields
from jaxq.layout import Layout
from jaxq.packing import saturate, split_axis
from jaxq.rounding import FLOAT32_MAX, Rounding, absmax
from jaxq.tensor import QuantizedTensor, spread

GroupSize = int | Literal["channel", "tensor"]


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
) -> QuantizedTensor:
    """Round a float array to a few bits a value.

    Args:
        x: Finite floats. Under `jit`, where nothing can raise, a NaN or Inf makes its group NaN.
        format: A name such as "int4", a dtype such as `jnp.int4`, or a format value.
        axis: The axis that groups run along, normally the one that a product contracts.
            By default -2, or -1 for a vector.
        group_size: How many values share a scale: a length, which need not divide the axis,
            "channel" for the whole axis, or "tensor". By default 32, or "channel" at 8 bits; a
            given `scale` that is a scalar, or has one entry per channel, implies its own.
        scale: Scales to use in place of fitted ones, with an entry per group along `axis`.
        zero_point: The code that means zero, shaped like `scale`. With a given `scale` it
            defaults to 0. If neither is given, unsigned formats fit an offset.
        rounding: "even" or "away" for ties, or "stochastic", which needs `key`.
        fit: "minmax" covers each group's range, "percentile" clips it at `percentile`, and "mse"
            searches for the least squared error.
        scale_dtype: The type of fitted scales and offsets. Codes are chosen after rounding them.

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
    layout, shared = _plan(x.shape, format, axis, group_size, (scale, zero_point))
    scale, zero_point, _ = _given_grid(x.shape, layout, shared, scale, zero_point, None)

    q, usable = _quantize(
        checks.to_device(x), scale, zero_point, key, layout, shared, how, rounding
    )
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
) -> QuantizedTensor:
    """Build the tensor `scale * (codes - zero_point)`, or `scale * codes + offset`, losing nothing.

    Args:
        codes: Unpacked integers. A float format takes bit patterns, or an array of its dtype.
        dtype: The float type that the tensor stands for.

    The other arguments are those of `quantize`; `offset` is shaped like `scale`.

    >>> from_codes(jnp.array([3, 8, 15]), "uint4", scale=0.5, zero_point=8)[:].tolist()
    [-2.5, 0.0, 3.5]
    """
    codes = checks.code_array(codes, "codes", get_format(format))
    if zero_point is not None and offset is not None:
        raise ValueError("zero_point and offset are two ways to say one thing; pass only one")
    if scale is None:
        raise TypeError("scale is None, but codes need one; pass 1.0 to leave them unscaled")
    layout, shared = _plan(codes.shape, format, axis, group_size, (scale, zero_point, offset))
    grid = Grid(*_given_grid(codes.shape, layout, shared, scale, zero_point, offset))
    q, usable = _from_codes(codes, grid, layout, checks.float_dtype(dtype, "dtype"))
    if checks.is_concrete(usable) and not usable:
        raise ValueError(f"codes holds the bits of a {layout.format.name} NaN or Inf; replace them")
    return q


def _plan(
    shape: tuple[int, ...],
    format: FormatLike,
    axis: int | None,
    group_size: GroupSize | None,
    given: tuple[Any, ...],
) -> tuple[Layout, bool]:
    """Check and complete the arguments. Returns the layout, and whether all share one scale.

    `given` is the caller's scale, and then what goes with it.
    """
    format, rank = get_format(format), len(shape)
    if isinstance(format, FloatFormat) and not (format.signed and format.subnormals):
        raise ValueError(f"format={format.name!r} has no zero or no sign; use 'float8_e4m3fn'")
    if rank == 0:
        raise ValueError("a scalar has no axis to quantize along; reshape it to (1,)")
    axis = max(-2, -rank) if axis is None else checks.integer(axis, "axis")
    if not -rank <= axis < rank:
        raise ValueError(
            f"axis={axis} is out of range for shape {shape}; use {-rank} to {rank - 1}"
        )
    axis = axis % rank - rank

    if group_size is None:
        group_size = 32 if format.bits < 8 else "channel"
        parts = [] if given[0] is None else [checks.as_array(a) for a in given if a is not None]
        if parts and all(a.size == 1 for a in parts):
            group_size = "tensor"
        elif parts and all(a.ndim < rank or a.shape[axis] == 1 for a in parts):
            group_size = "channel"
    if isinstance(group_size, str):
        checks.choice(group_size, "group_size", ("channel", "tensor"))
        return Layout.for_shape(shape, format, axis, shape[axis]), group_size == "tensor"
    if checks.integer(group_size, "group_size") < 1:
        raise ValueError(f"group_size={group_size} is below 1; use a length, 'channel' or 'tensor'")
    return Layout.for_shape(shape, format, axis, int(group_size)), False


def _given_grid(
    shape: tuple[int, ...], layout: Layout, shared: bool, scale: Any, zero_point: Any, offset: Any
) -> Any:
    """Check the given scale, zero point and offset, and bring them to one shape."""
    if isinstance(layout.format, FloatFormat) and not (zero_point is None and offset is None):
        raise ValueError(
            f"{layout.format.name} is symmetric, and takes no zero_point or offset; leave it out"
        )
    axis = layout.tensor_axis
    full = [1] * len(shape) if shared else list(shape)
    full[axis] = layout.groups

    def checked(value: Any, name: str) -> jax.Array | None:
        if value is None:
            return None
        array = checks.real_array(value, name)
        checks.finite(array, name)
        given = array.shape
        if layout.groups == 1 and array.ndim == len(shape) - 1:
            array = jnp.expand_dims(array, axis)
        if array.size == 1:
            array = array.reshape([1] * len(shape))
        if shared and scale is not None and array.shape[: layout.axis] == shape[: layout.axis]:
            # A stack may have a scale for each of its tensors, as `q.scale` does.
            target = (*shape[: layout.axis], *full[layout.axis :])
        else:
            target = tuple(full)
        if array.ndim != len(shape) or any(
            size not in (1, wanted) for size, wanted in zip(array.shape, target, strict=True)
        ):
            groups = "'tensor'" if shared else layout.group_size
            raise ValueError(
                f"{name} has shape {given}, but shape {shape} with axis={axis} and "
                f"group_size={groups} needs {target} or a scalar; check axis and group_size"
            )
        if name == "zero_point" and jnp.issubdtype(array.dtype, jnp.integer):
            array = _narrow(array)
        elif not jnp.issubdtype(array.dtype, jnp.floating):
            array = array.astype(jnp.float32)
        return jnp.broadcast_to(array, target)

    grid = checked(scale, "scale"), checked(zero_point, "zero_point"), checked(offset, "offset")
    common = jnp.broadcast_shapes(*(part.shape for part in jax.tree.leaves(grid)))
    return jax.tree.map(lambda part: jnp.broadcast_to(part, common), grid)


def _narrow(zero_points: jax.Array) -> jax.Array:
    """Integer zero points in a byte each, where they are known to fit."""
    if checks.is_concrete(zero_points):
        known = np.asarray(zero_points)
        for dtype in (np.uint8, np.int8):
            if (known.astype(dtype) == known).all():
                return zero_points.astype(dtype)
    return zero_points


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7))
def _quantize(
    x: jax.Array,
    scale: jax.Array | None,
    zero_point: jax.Array | None,
    key: jax.Array | None,
    layout: Layout,
    shared: bool,
    fit: Fit,
    rounding: Rounding,
) -> tuple[QuantizedTensor, jax.Array]:
    stored = layout.swap(x).astype(jnp.float32)
    groups = layout.split(stored, layout.axis)
    largest = absmax(groups, layout.axis)
    given = _per_group((scale, zero_point), layout)
    if scale is None:
        grid = _fit(lax.stop_gradient(stored), layout, shared, fit, given[1])
        usable = fits(grid, layout.format, fit.scale_dtype)
        if grid.offset is not None:
            grid = grid._replace(offset=grid.offset.astype(fit.scale_dtype))
        grid = grid._replace(scale=grid.scale.astype(fit.scale_dtype))
    else:
        grid = Grid(given[0], given[1], None)
        usable = (grid.scale != 0) | (largest == 0)
    grid = lax.optimization_barrier(grid)
    fields = to_fields(groups, grid, layout.format, rounding, key)
    if layout.length % layout.group_size:  # Pad with code 0, so equal tensors have equal words.
        real = layout.split(jnp.ones(stored.shape, bool), layout.axis)
        fields = jnp.where(real, fields, -checks.code_range(layout.format)[0])
    return _assemble(fields, grid, usable & jnp.isfinite(largest), layout, x.dtype)


def _fit(
    stored: jax.Array, layout: Layout, shared: bool, fit: Fit, zero_point: jax.Array | None
) -> Grid:
    """Fit a grid to the real values alone: a short last group is fitted apart from the others."""
    axis, format = layout.axis, layout.format
    if stored.size == 0:
        nothing = absmax(layout.split(stored, axis), axis)
        return Grid(
            nothing, zero_point, None if format.signed or zero_point is not None else nothing
        )
    if shared:
        first = None if zero_point is None else zero_point.ravel()[:1]
        grid = fit_grid(stored.ravel(), -1, format, fit, first)
        return jax.tree.map(lambda a: a.reshape([1] * (stored.ndim + 1)), grid)

    def fit_run(first: int, count: int, size: int) -> Grid:
        start = first * layout.group_size
        run = lax.slice_in_dim(stored, start, start + count * size, axis=axis)
        zero = jax.tree.map(
            lambda a: lax.slice_in_dim(a, first, first + count, 1, axis - 1), zero_point
        )
        return fit_grid(split_axis(run, count, size, axis), axis, format, fit, zero)

    whole, rest = divmod(layout.length, layout.group_size)
    grids = [fit_run(0, whole, layout.group_size), *([fit_run(whole, 1, rest)] if rest else [])]
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis - 1), *grids)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _from_codes(
    codes: jax.Array, grid: Grid, layout: Layout, dtype: np.dtype[Any]
) -> tuple[QuantizedTensor, jax.Array]:
    format: Format = layout.format
    codes = layout.split(layout.swap(codes), layout.axis)
    valid = saturate(codes, format) == codes
    if isinstance(format, FloatFormat):
        valid &= jnp.isfinite(minifloat.to_values(codes, format))
    fields = codes.astype(jnp.int32) - checks.code_range(format)[0] & (1 << format.bits) - 1
    usable = valid.all(layout.axis, keepdims=True)
    return _assemble(fields, _per_group(grid, layout), usable, layout, dtype)


def _per_group(arrays: Any, layout: Layout) -> Any:
    """Given scales and the like, shaped to broadcast against stored groups."""
    return jax.tree.map(lambda a: jnp.expand_dims(layout.swap(a), layout.axis), arrays)


def _assemble(
    fields: jax.Array, grid: Grid, usable: jax.Array, layout: Layout, dtype: np.dtype[Any]
) -> tuple[QuantizedTensor, jax.Array]:
    """Pack grouped fields. A scale turns NaN if a group that it serves is not `usable`."""
    for part in jax.tree.leaves(grid):  # Under `jit`, given ones have not been checked.
        usable &= jnp.isfinite(part)
    sharing = [axis for axis, size in enumerate(grid.scale.shape) if size == 1]
    scale = jnp.where(usable.all(sharing, keepdims=True), grid.scale, jnp.nan)
    words = layout.pack(fields)
    grid = jax.tree.map(
        lambda a: spread(a.squeeze(layout.axis), words.shape, layout.axis),
        grid._replace(scale=scale),
    )
    return QuantizedTensor(words, grid, layout, dtype), usable.all()
