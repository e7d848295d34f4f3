"""Checks on what callers pass in. Values are checked when they are known, so not under `jit`."""

import operator
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxq.codes import minifloat
from jaxq.codes.formats import FloatFormat, Format, TableFormat

AnyArray = jax.Array | np.ndarray[Any, Any]

_ALIGNMENT = 64


def is_concrete(*arrays: object) -> bool:
    return not any(isinstance(array, jax.core.Tracer) for array in arrays)


def as_array(x: Any) -> AnyArray:
    """`x` as an array. What is on the host stays there, so that 64-bit values are still whole."""
    if isinstance(x, jax.Array):
        return x
    return np.asarray(x) if is_concrete(*jax.tree.leaves(x)) else jnp.asarray(x)


def to_device(x: AnyArray) -> jax.Array:
    """`x` as a JAX array. Host memory is copied first: JAX may read it after the call returns."""
    if isinstance(x, jax.Array):
        return x
    # On a CPU, JAX takes over memory that is aligned, and would copy any other again.
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    memory = np.empty(x.size * dtype.itemsize + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    copy = memory[start : start + x.size * dtype.itemsize].view(dtype).reshape(x.shape)
    copy[...] = x
    return jnp.asarray(jax.device_put(copy))


def real_array(x: Any, name: str) -> jax.Array:
    x = as_array(x)
    if not any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool)):
        raise TypeError(f"{name} has dtype {x.dtype}, but must hold real numbers; pass floats")
    if isinstance(x, np.ndarray) and x.dtype.kind in "iu" and (x.astype(np.int32) != x).any():
        x = x.astype(np.float64)  # JAX would narrow them by wrapping.
    return to_device(x)


def integer_array(x: Any, name: str, format: Format) -> AnyArray:
    """`x` as integers of at least 8 bits. An array of the format's own dtype gives its bits."""
    x = as_array(x)
    if isinstance(format, FloatFormat) and x.dtype.name == format.name:
        if isinstance(x, jax.Array) and format.bits < 8:  # JAX cannot view these as bytes.
            return minifloat.to_codes(x, format)
        return x.view(np.uint8)
    if x.size and not (jnp.issubdtype(x.dtype, jnp.integer) or x.dtype == bool):
        raise TypeError(
            f"{name} has dtype {x.dtype}, but {format.name} codes are integers; "
            "use jaxq.quantize or jaxq.encode to turn values into codes"
        )
    return x if x.dtype.kind in "iu" else x.astype(np.int8)


def holds_codes(x: AnyArray, format: Format) -> bool:
    """Whether scales are given as a small float's bits: in uint8, or in that float's own dtype."""
    return isinstance(format, FloatFormat) and x.dtype.name in ("uint8", format.name)


def code_range(format: Format) -> tuple[int, int]:
    """The lowest and highest code. A float's code is its bit pattern."""
    if isinstance(format, FloatFormat):
        return 0, (1 << format.bits) - 1
    if isinstance(format, TableFormat):
        return 0, len(format.values) - 1
    return format.min, format.max


def may_exceed(dtype: np.dtype[Any], format: Format) -> bool:
    """Whether integers of `dtype` can be something other than codes of `format`."""
    (low, high), limits = code_range(format), np.iinfo(dtype)
    return limits.min < low or high < limits.max


def extremes(integers: AnyArray) -> tuple[int, int]:
    """The least and the greatest. NumPy finds them without a compilation for each shape."""
    known = np.asarray(integers)
    return int(known.min()), int(known.max())


def code_array(x: Any, name: str, format: Format) -> jax.Array:
    """`x` as an array of codes that `format` has."""
    x = integer_array(x, name, format)
    low, high = code_range(format)
    if is_concrete(x) and x.size and may_exceed(x.dtype, format):
        least, most = extremes(x)
        if least < low or most > high:
            raise ValueError(
                f"{name} range from {least} to {most}, but {format.name} codes range from {low} "
                f"to {high}; check the format and whether the codes are signed"
            )
    return to_device(x)


def finite(x: AnyArray, name: str) -> None:
    if is_concrete(x) and (bad := np.argwhere(~np.isfinite(values := np.asarray(x)))).shape[0]:
        index = tuple(bad[0].tolist())
        raise ValueError(
            f"{name} must be finite, but holds {len(bad)} NaN or Inf value(s), the first "
            f"{values[index]} at index {index}; replace them, for example with jnp.nan_to_num"
        )


def float_dtype(dtype: DTypeLike, name: str) -> np.dtype[Any]:
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{name}={np.dtype(dtype)} is not a float type; use one such as float32")
    return jax.dtypes.canonicalize_dtype(dtype)


def has_nan(dtype: DTypeLike) -> bool:
    return bool(np.isnan(np.float32(np.nan).astype(dtype)))


def scale_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """A type for fitted scales, which may be negative, zero, or NaN for a group that failed."""
    checked, needed = float_dtype(dtype, "scale_dtype"), np.array([-1, 0, np.nan], np.float32)
    if not np.array_equal(needed.astype(checked).astype(np.float32), needed, equal_nan=True):
        raise ValueError(f"scale_dtype={checked} lacks a sign, a zero or a NaN; use bfloat16")
    return checked


def integer(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name}={value!r} is not an integer; pass an int")
    return operator.index(value)


def percentile(value: float) -> None:
    if not 50 < value <= 100:
        raise ValueError(f"percentile={value} is out of range; use above 50 and up to 100")


def choice(value: object, name: str, options: Collection[object]) -> None:
    if value not in options:
        raise ValueError(f"{name}={value!r} is unknown; use {' or '.join(map(repr, options))}")
