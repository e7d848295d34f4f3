"""`quantize`: from floats to a `QuantizedTensor`."""

import dataclasses
import functools
from typing import Any, NoReturn, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxq.codes import checks
from jaxq.codes.formats import FormatLike, SuperGroupSize
from jaxq.codes.packing import codes_to_fields, resize
from jaxq.codes.rounding import FLOAT32_MAX, Rounding
from jaxq.quantization.assembly import assemble
from jaxq.quantization.fitting import Fit, Method
from jaxq.quantization.given import given_grid, given_super_grid
from jaxq.quantization.pieces import by_groups, tile_width
from jaxq.quantization.planning import GroupSize, Plan, make_plan
from jaxq.quantization.tensor_fitting import fit_scales, group_ranges
from jaxq.support.fences import stored
from jaxq.tensors.dequantization import values_of_fields
from jaxq.tensors.grid import Grid, to_fields
from jaxq.tensors.layout import Layout
from jaxq.tensors.tensor import QuantizedTensor, per_column, plain_grid

_HOST_TILE_SIZE = 1 << 21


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
    importance: ArrayLike | None = None,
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
        importance: For "mse", what each value's squared error counts for. It broadcasts to `x`.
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
    checks.percentile(percentile)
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

    parts = scale, zero_point, super_scale, _checked_importance(importance, x.shape, fit)
    if isinstance(x, np.ndarray) and key is None and all(part is None for part in parts):
        q, usable = _quantize_host(x, plan, how, rounding)
    else:
        q, usable = _quantize(checks.to_device(x), parts, key, plan, how, rounding)
    if checks.is_concrete(usable, x) and not usable:
        _explain_failure(x, how if scale is None and super_scale is None else None, plan)
    return q


def on_same_grid(x: jax.Array, q: QuantizedTensor) -> QuantizedTensor:
    """`x` rounded to the scales of `q`."""
    return dataclasses.replace(q, words=_to_words(x, _grid_of(q), q.layout, "even", None))


def values_on_same_grid(
    x: jax.Array, q: QuantizedTensor, rounding: Rounding, key: jax.Array | None
) -> jax.Array:
    """`x` rounded to the scales of `q`, as floats. Nothing is packed, and `q.words` is not read."""
    layout, axis = q.layout, q.axis
    fields_of = functools.partial(_group_fields, layout=layout, rounding=rounding, key=key)
    fields = by_groups(fields_of, x, _grid_of(q), layout.group_size, axis, axis - 1)
    values = values_of_fields(fields, q, q.dtype)
    # XLA would drop a cast to a short float if it could fuse it with one back.
    return layout.merge(values if q.dtype.itemsize >= 4 else lax.optimization_barrier(values), axis)


def _grid_of(q: QuantizedTensor) -> Grid:
    return stored(jax.tree.map(q.layout.swap, plain_grid(per_column(q))))


def _checked_importance(importance: Any, shape: tuple[int, ...], fit: Method) -> jax.Array | None:
    if importance is None:
        return None
    if fit != "mse":
        raise ValueError(f"importance has no effect with fit={fit!r}; pass fit='mse'")
    array = checks.real_array(importance, "importance").astype(jnp.float32)
    checks.finite(array, "importance")
    if array.ndim != len(shape) or any(
        n not in (1, m) for n, m in zip(array.shape, shape, strict=True)
    ):
        raise ValueError(
            f"importance has shape {array.shape}, but needs the rank of x, {shape}, and each size "
            "or 1; for a value per input of an [in, out] weight, pass importance[:, None]"
        )
    if checks.is_concrete(array) and (np.asarray(array) < 0).any():
        raise ValueError("importance holds a negative number; pass mean squares of the inputs")
    return array


def _explain_failure(x: checks.AnyArray, fit: Fit | None, plan: Plan) -> NoReturn:
    checks.finite(x, "x")
    largest = float(np.abs(np.asarray(x)).max())
    if fit is None and largest <= FLOAT32_MAX:
        raise ValueError("scale is 0 for a group of x that is not all zeros; pass its scale")
    if fit is None or largest > FLOAT32_MAX / 4:
        raise ValueError(f"x reaches {largest:g}, too large for float32 arithmetic; scale x down")
    kind = f"scale_dtype={fit.scale_dtype}"
    if plan.scaling.format and not plan.two_level:
        kind = f"scale_format={plan.scaling.format.name!r}"
    raise ValueError(
        f"x reaches {largest:g}, too large for scales of {kind}; use a wider type, or scale x down"
    )


def _quantize_host(
    x: np.ndarray[Any, Any], plan: Plan, fit: Fit, rounding: Rounding
) -> tuple[QuantizedTensor, jax.Array]:
    """Copy a NumPy array to the device a few columns at a time, where no scale spans them."""
    axis, tiles = plan.layout.column_axis, [x]
    if x.ndim > 1 and x.size > 2 * _HOST_TILE_SIZE and not plan.super_shared:
        width = tile_width(x.shape, axis, _HOST_TILE_SIZE, plan.scaling.columns or 1)
        tiles = np.split(x, range(width, x.shape[axis], width), axis)
    results: list[Any] = []
    for tile in tiles:
        on_device = checks.to_device(tile)
        jax.block_until_ready(results[-1:])  # Copies would otherwise pile up.
        results.append(_quantize(on_device, (None,) * 4, None, plan, fit, rounding))
    return results[0] if len(results) == 1 else _join(*zip(*results, strict=True))


@jax.jit
def _join(tensors: Any, usable: Any) -> tuple[QuantizedTensor, jax.Array]:
    return jax.tree.map(lambda *a: jnp.concatenate(a, -1), *tensors), jnp.stack(usable).all()


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _quantize(
    x: jax.Array, given: Any, key: jax.Array | None, plan: Plan, fit: Fit, rounding: Rounding
) -> tuple[QuantizedTensor, jax.Array]:
    layout, scaling = plan.layout, plan.scaling
    scale, zero_point, super_scale, importance = given
    low, high = ends = group_ranges(lax.stop_gradient(x), layout)
    if scale is None:
        grid, super_grid = fit_scales(
            lax.stop_gradient(x),
            ends,
            plan,
            fit,
            zero_point,
            super_scale,
            lax.stop_gradient(importance),
        )
    else:
        grid = Grid(scale, zero_point, None)
        super_grid = None if super_scale is None else Grid(super_scale, None, None)
    grid, super_grid = lax.optimization_barrier((grid, super_grid))
    plain = grid
    if scaling.format or scaling.columns:
        plain = scaling.widen(scaling.store(grid), super_grid, layout.tensor_axis)
        plain = stored(scaling.repeat_columns(plain, x.shape, layout.column_axis))
    usable = jnp.isfinite(low) & jnp.isfinite(high)
    if scale is not None or super_scale is not None:
        usable &= (plain.scale != 0) | (low == 0) & (high == 0)
    words = _to_words(x, plain, layout, rounding, key)
    return assemble(words, grid, super_grid, usable, plan, x.dtype)


def _to_words(
    x: jax.Array, grid: Grid, layout: Layout, rounding: Rounding, key: jax.Array | None
) -> jax.Array:
    """Round `x` to a plain grid in the tensor's orientation, and pack it."""

    def pack(groups: jax.Array, grid: Grid) -> jax.Array:
        return layout.pack(_group_fields(groups, grid, layout, rounding, key))

    return by_groups(pack, x, grid, layout.group_size, layout.tensor_axis, layout.axis)


def _group_fields(
    groups: jax.Array, grid: Grid, layout: Layout, rounding: Rounding, key: jax.Array | None
) -> jax.Array:
    """Round groups of one length, and pad them to the layout's."""
    axis, format = layout.tensor_axis, layout.format
    size = groups.shape[axis]
    grid = jax.tree.map(lambda part: jnp.expand_dims(part, axis), grid)
    own_key = None if key is None else jax.random.fold_in(key, size)
    fields = to_fields(groups.astype(jnp.float32), grid, format, rounding, own_key)
    if size == layout.group_size:
        return fields
    zero = codes_to_fields(0, format)  # Pad with code 0, so that equal tensors have equal words.
    return resize(fields - zero, layout.group_size, axis) + zero
