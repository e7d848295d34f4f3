"""Checking the scales, zero points and offsets that a caller gives, and shaping them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.codes import checks, minifloat
from jaxq.codes.formats import FloatFormat, IntFormat
from jaxq.quantization.planning import Plan


def given_grid(shape: tuple[int, ...], plan: Plan, scale: Any, zero_point: Any, offset: Any) -> Any:
    """The three in one shape. Under a small scale format, scale and offset become float32 codes."""
    layout, scaling = plan.layout, plan.scaling
    if not isinstance(layout.format, IntFormat):
        _check_zero(zero_point, offset, layout.format.name)
        zero_point = None
    if offset is not None and scaling.format and not isinstance(scaling.format, IntFormat):
        raise ValueError(f"{scaling.format.name} scales take no offset; pass a zero_point")

    def checked(value: Any, name: str) -> jax.Array | None:
        if value is None:
            return None
        if scaling.format and name != "zero_point":
            array = _scale_codes(checks.as_array(value), name, plan)
        else:
            array = _numbers(value, name)
        stacks = scale is not None
        return _shaped(array, name, shape, plan, layout.groups, plan.shared, stacks)

    return _one_shape(
        checked(scale, "scale"), checked(zero_point, "zero_point"), checked(offset, "offset")
    )


def given_super_grid(shape: tuple[int, ...], plan: Plan, scale: Any, offset: Any) -> Any:
    """The second level's scale and offset, in one shape."""
    runs = -(-plan.layout.groups // plan.scaling.run)

    def checked(value: Any, name: str) -> jax.Array | None:
        if value is None:
            return None
        return _shaped(_numbers(value, name), name, shape, plan, runs, plan.super_shared, True)

    return _one_shape(checked(scale, "super_scale"), checked(offset, "super_offset"))


def _check_zero(zero_point: Any, offset: Any, format: str) -> None:
    """A symmetric format takes a zero point only if it is known to be zero, as in ONNX."""
    if zero_point is not None:
        zero_point = checks.as_array(zero_point)
        if checks.is_concrete(zero_point) and not np.asarray(zero_point).astype(np.float32).any():
            zero_point = None
    if zero_point is not None or offset is not None:
        raise ValueError(f"{format} is symmetric, and takes no zero_point or offset; leave it out")


def _numbers(value: Any, name: str) -> jax.Array:
    array = checks.real_array(value, name)
    checks.finite(array, name)
    if name == "zero_point" and jnp.issubdtype(array.dtype, jnp.integer):
        return _narrow(array, checks.as_array(value))
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(jnp.float32)
    # A bad group is marked by a NaN scale, and must not be mistaken for a number.
    return array if checks.has_nan(array.dtype) else array.astype(jnp.float32)


def _scale_codes(array: checks.AnyArray, name: str, plan: Plan) -> jax.Array:
    format = plan.scaling.format
    assert format is not None
    if isinstance(format, FloatFormat) and checks.holds_codes(array, format):
        bits = checks.code_array(array, name, format)
        values = minifloat.to_values(bits, format)
        checks.finite(values, name)
        return jnp.where(jnp.isfinite(values), bits.astype(jnp.float32), jnp.nan)
    values = _numbers(array, name)
    codes = plan.scaling.to_codes(values)
    if checks.is_concrete(codes) and (bad := np.isnan(np.asarray(codes))).any():
        raise ValueError(
            f"{name} holds {np.asarray(values)[bad][0]}, which scale_format={format.name!r} "
            f"cannot store; round it, or use format={plan.layout.format.name!r} with float scales"
        )
    return codes


def _shaped(
    array: jax.Array,
    name: str,
    shape: tuple[int, ...],
    plan: Plan,
    count: int,
    shared: bool,
    stacks: bool,
) -> jax.Array:
    """Broadcast `array` to `count` entries along the grouped axis, and one for each channel.

    With `stacks`, a shared scale may differ between the tensors of a stack, as `q.scale` does.
    """
    layout, columns, given = plan.layout, plan.scaling.columns, array.shape
    axis = layout.tensor_axis
    target = [1] * len(shape) if shared else list(shape)
    target[axis] = count
    if columns and not shared:
        target[-3 - axis] = -(-shape[-3 - axis] // columns)
    if count == 1 and array.ndim == len(shape) - 1:
        array = jnp.expand_dims(array, axis)
    if array.size == 1:
        array = array.reshape([1] * len(shape))
    if shared and stacks and array.shape[: layout.axis] == shape[: layout.axis]:
        target[: layout.axis] = shape[: layout.axis]
    if array.ndim != len(shape) or any(
        size not in (1, wanted) for size, wanted in zip(array.shape, target, strict=True)
    ):
        option, size = "group_size", plan.scaling.group_size(layout)
        if name.startswith("super"):
            option, size = "super_group_size", layout.group_size * plan.scaling.run
        raise ValueError(
            f"{name} has shape {given}, but shape {shape} with axis={axis} and "
            f"{option}={'tensor' if shared else size!r} needs {tuple(target)} or a scalar; "
            f"check axis and {option}"
        )
    return array if array.shape == tuple(target) else jnp.broadcast_to(array, target)


def _one_shape(*parts: jax.Array | None) -> Any:
    shapes = {part.shape for part in parts if part is not None}
    if len(shapes) < 2:
        return parts
    common = jnp.broadcast_shapes(*shapes)
    return jax.tree.map(lambda part: jnp.broadcast_to(part, common), parts)


def _narrow(zero_points: jax.Array, given: checks.AnyArray) -> jax.Array:
    """Integer zero points in a byte each, where they are known to fit."""
    if checks.is_concrete(given):  # Under `jit`, a Python int is known and its array is not.
        known = np.asarray(given)
        for dtype in (np.uint8, np.int8):
            if (known.astype(dtype) == known).all():
                return zero_points.astype(dtype)
    return zero_points
