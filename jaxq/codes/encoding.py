"""`encode` and `decode`: between numbers and the codes of a small float or a table, unscaled."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxq.codes import checks, minifloat
from jaxq.codes.formats import FloatFormat, FormatLike, TableFormat, get_element
from jaxq.codes.nearest import nearest_entry
from jaxq.codes.rounding import FLOAT32_MAX
from jaxq.codes.tables import look_up


def encode(x: ArrayLike, format: FormatLike, saturate: bool = True) -> jax.Array:
    """Round `x` to a small float or a table, ties to even, and return the codes as uint8.

    Args:
        x: Real numbers. They are taken as float32. A table has no code for NaN.
        format: A float format, such as "float8_e4m3fn", or a table, such as "nf4".
        saturate: If true, overflow gives the largest finite value, NaN stays NaN, and Inf stays
            Inf in a format that has one. If false, the result is that of the `ml_dtypes` cast.
            Tables always saturate.

    >>> encode(jnp.array([1.0, 1e4]), "float8_e4m3fn").tolist()
    [56, 126]
    """
    x, format = checks.as_array(x), _encodable(format)
    if x.dtype == np.float64:  # In float32, an overflow would pass for Inf.
        xp = np if isinstance(x, np.ndarray) else jnp
        x = xp.where(xp.isinf(x), x, x.clip(-FLOAT32_MAX, FLOAT32_MAX))
    x = checks.real_array(x, "x")
    if isinstance(format, FloatFormat):
        return minifloat.to_codes(x, format, saturate)
    if checks.is_concrete(x) and np.isnan(np.asarray(x)).any():
        raise ValueError(f"x holds NaN, for which {format.name} has no code; use jnp.nan_to_num")
    return _table_codes(x, format)


def decode(bits: ArrayLike, format: FormatLike) -> jax.Array:
    """Return the float32 values of a small float's bit patterns, or of a table's indices.

    >>> decode(jnp.array([56, 126]), "float8_e4m3fn").tolist()
    [1.0, 448.0]
    """
    format = _encodable(format)
    codes = checks.code_array(bits, "bits", format)
    if isinstance(format, FloatFormat):
        return minifloat.to_values(codes, format)
    return _table_values(codes, format)


def _encodable(format: FormatLike) -> FloatFormat | TableFormat:
    element = get_element(format)
    if not isinstance(element, FloatFormat | TableFormat):
        raise ValueError(
            f"format={element.name!r} is not a float format or a table; use one such as "
            "'float8_e4m3fn', or jaxq.pack and jaxq.unpack for integers"
        )
    return element


@functools.partial(jax.jit, static_argnums=1)
def _table_codes(x: jax.Array, format: TableFormat) -> jax.Array:
    return nearest_entry(x.astype(jnp.float32), format.values, "even", None).astype(jnp.uint8)


@functools.partial(jax.jit, static_argnums=1)
def _table_values(codes: jax.Array, format: TableFormat) -> jax.Array:
    codes = codes.astype(jnp.int32)
    known = (codes >= 0) & (codes < len(format.values))
    return jnp.where(known, look_up(codes, format.values), jnp.nan)
