"""Conversion between float32 and the small floats, in bitwise operations on a format's fields."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.codes.formats import FloatFormat
from jaxq.codes.rounding import (
    FLOAT32_BIAS,
    FLOAT32_MANTISSA_BITS,
    Rounding,
    as_bits,
    from_bits,
    magnitude_bits,
)

_INFINITY_BITS = 0x7F800000
_ONE = 1 << FLOAT32_MANTISSA_BITS  # A normal significand's leading bit.
_LONGEST_SHIFT = 30  # A significand and a nudge of this many bits still add up within int32.


@functools.partial(jax.jit, static_argnames=("format", "saturate", "rounding"))
def to_codes(
    x: jax.Array,
    format: FloatFormat,
    saturate: bool = True,
    rounding: Rounding = "even",
    key: jax.Array | None = None,
) -> jax.Array:
    """`encode` without the checks, and with a choice of rounding."""
    x = x.astype(jnp.float32)
    magnitude, negative = magnitude_bits(x), as_bits(x) < 0
    code = _round_magnitude(magnitude, format, rounding, key)

    sign_bit = format.magnitude_mask + 1
    nan = sign_bit if format.specials in ("fnuz", "none") else format.magnitude_mask
    beyond = {"ieee": format.max_code + 1, "none": format.max_code}.get(format.specials, nan)
    code = jnp.minimum(code, format.max_code if saturate else beyond)
    if format.specials == "ieee":
        code = jnp.where(magnitude == _INFINITY_BITS, beyond, code)
    if not format.subnormals:
        code = jnp.where(magnitude == 0, nan, code)

    if format.signed:
        keeps_sign = negative & (code != 0) if format.specials == "fnuz" else negative
        code |= jnp.where(keeps_sign, sign_bit, 0)
    else:
        code = jnp.where(negative & (magnitude != 0), nan, code)
    if format.specials == "none":  # With no NaN to give, ml_dtypes gives a zero of the other sign.
        return jnp.where(magnitude > _INFINITY_BITS, ~negative * nan, code).astype(jnp.uint8)
    return jnp.where(magnitude > _INFINITY_BITS, nan, code).astype(jnp.uint8)


def _round_magnitude(
    magnitude: jax.Array, format: FloatFormat, rounding: Rounding, key: jax.Array | None
) -> jax.Array:
    """Round float32 magnitude bits to the format's, as if its exponent had no upper limit."""
    exponent = magnitude >> FLOAT32_MANTISSA_BITS
    significand = jnp.where(exponent == 0, 2 * magnitude, magnitude & _ONE - 1 | _ONE)
    exponent += format.bias - FLOAT32_BIAS
    lowest = int(format.subnormals)  # The exponent whose spacing continues down to zero.
    shift = FLOAT32_MANTISSA_BITS - format.mantissa_bits + jnp.maximum(lowest - exponent, 0)
    significand >>= jnp.maximum(shift - _LONGEST_SHIFT, 0)
    shift = jnp.minimum(shift, _LONGEST_SHIFT)
    half = 1 << shift - 1
    if rounding == "stochastic":
        assert key is not None
        nudge = jax.random.bits(key, magnitude.shape, jnp.uint32).view(jnp.int32) & 2 * half - 1
    else:
        nudge = half if rounding == "away" else half - 1 + (significand >> shift & 1)
    # The significand's leading one, and any carry out of it, add to the exponent field.
    field = jnp.maximum(exponent, lowest) - 1 << format.mantissa_bits
    return jnp.maximum(field + (significand + nudge >> shift), 0)


@functools.partial(jax.jit, static_argnames="format")
def to_values(codes: jax.Array, format: FloatFormat) -> jax.Array:
    """`decode` without the checks."""
    codes = codes.astype(jnp.int32)
    values = finite_values(codes, format)
    magnitude = codes & format.magnitude_mask
    is_nan = magnitude > format.max_code
    if format.specials == "fnuz":
        is_nan = codes == format.magnitude_mask + 1
    elif format.specials == "ieee":
        is_nan = magnitude > format.max_code + 1
        values = jnp.where(magnitude == format.max_code + 1, values * jnp.inf, values)
    return jnp.where(is_nan, jnp.nan, values)


def finite_values(codes: jax.Array, format: FloatFormat) -> jax.Array:
    """The float32 values of int32 `codes` that are known to be neither NaN nor Inf."""
    bits = (codes & format.magnitude_mask) << FLOAT32_MANTISSA_BITS - format.mantissa_bits
    bits += FLOAT32_BIAS - format.bias << FLOAT32_MANTISSA_BITS
    if format.subnormals:
        # Exponent 0 was read as 2**-bias * (1 + m), and means 2**(1 - bias) * m. The second
        # expression gives that, and is the larger of the two for every other exponent.
        bits = lax.min(bits, as_bits(2 * from_bits(bits) - 2.0 ** (1 - format.bias)))
    elif format.bias == FLOAT32_BIAS:  # 2**-127 is a float32 subnormal.
        bits = jnp.maximum(bits, 1 << FLOAT32_MANTISSA_BITS - 1)
    if format.signed:
        bits |= codes << 32 - format.bits & -(1 << 31)
    return from_bits(bits)


def fits_float16(format: FloatFormat) -> bool:
    """Whether `through_float16` serves a tensor's format. Exponent 31 would be Inf there."""
    return max(format.max_code >> format.mantissa_bits, abs(format.bias)) < 31


def through_float16(tops: jax.Array, format: FloatFormat) -> jax.Array:
    """`finite_values` over `2**(15 - bias)`, for codes in the top bits of 16.

    They are moved into a float16, which a CPU widens in one instruction.
    """
    mask = np.uint16(0x8000 | format.magnitude_mask << 10 - format.mantissa_bits).view(np.int16)
    halves = lax.bitcast_convert_type(tops, jnp.int16) >> 5 - format.exponent_bits & mask
    return lax.bitcast_convert_type(halves, jnp.float16).astype(jnp.float32)
