"""Rounding and division that give the same result eagerly, under `jit` and in NumPy."""

import itertools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

Rounding = Literal["even", "away", "stochastic"]

FLOAT32_MANTISSA_BITS = 23
FLOAT32_BIAS = 127
TINY = 2.0 ** (1 - FLOAT32_BIAS)  # XLA takes anything smaller for zero.
FLOAT32_MAX = float(jnp.finfo(jnp.float32).max)


def largest_value(dtype: DTypeLike) -> float:
    """The largest number that both `dtype` and float32, in which we compute, can hold."""
    return min(float(jnp.finfo(dtype).max), FLOAT32_MAX)


def at_least_float32(dtype: DTypeLike) -> DTypeLike:
    return dtype if jnp.dtype(dtype).itemsize > 4 else jnp.float32


def as_bits(x: jax.Array) -> jax.Array:
    """The bits of float32 `x`, as int32."""
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def magnitude_bits(x: jax.Array) -> jax.Array:
    """The bits of `abs(x)`. They sort as the values do, with NaN above Inf."""
    return as_bits(x) & 0x7FFFFFFF


def absmax(x: jax.Array, axis: int) -> jax.Array:
    """The largest magnitude, keeping `axis`. Unlike `jnp.max` in JAX 0.10, it never drops a NaN."""
    return from_bits(magnitude_bits(x).max(axis, keepdims=True, initial=0))


def sortable(bits: jax.Array) -> jax.Array:
    """Float32 bits to integers in the same order, or back. NaNs lie beyond the infinities."""
    return bits ^ bits >> 31 & 0x7FFFFFFF


def inverse_power(x: jax.Array) -> jax.Array:
    """A power of two near `1 / abs(x)`, and always finite. Multiplying by it is exact."""
    return from_bits(jnp.maximum(0x7F000000 - (as_bits(x) & 0x7F800000), 0x00800000))


def divide(x: jax.Array, divisor: ArrayLike) -> jax.Array:
    """`x / divisor`, correctly rounded, and 0 where the divisor is 0.

    XLA multiplies by the reciprocal of a constant or broadcast divisor, which moves rounding
    ties. A divisor that depends on `x` rules that out.
    """
    divisor = jnp.where(jnp.isnan(x), x, jnp.where(divisor == 0, jnp.inf, divisor))
    return lax.platform_dependent(
        x / divisor, x, divisor, cuda=refine_quotient, default=lambda quotient, *_: quotient
    )


@jax.custom_jvp
@jax.jit
def refine_quotient(quotient: jax.Array, x: jax.Array, divisor: jax.Array) -> jax.Array:
    """Correct a float32 `quotient` that is a few units in the last place off, as a GPU's is."""
    if quotient.dtype != jnp.float32:
        return quotient

    def halves(value: jax.Array) -> tuple[jax.Array, jax.Array]:
        high = _leading_bits(value, 12)
        return high, value - high

    # Products of 12-bit halves are exact, so the remainder loses nothing to cancellation.
    remainder = x
    for first, second in itertools.product(halves(quotient), halves(divisor)):
        remainder -= first * second
    refined = quotient + remainder / divisor
    return jnp.where(jnp.isfinite(refined) & (quotient != 0), refined, quotient)


refine_quotient.defjvp(lambda primals, tangents: (refine_quotient(*primals), tangents[0]))


def bfloat16_terms(x: jax.Array, count: int) -> list[jax.Array]:
    """Arrays that add up to float32 `x`. Each holds 8 more of its 24 bits."""
    if count == 1:
        return [x.astype(jnp.bfloat16)]
    top = _leading_bits(x, 8)
    return [top.astype(jnp.bfloat16), *bfloat16_terms(x - top, count - 1)]


def _leading_bits(x: jax.Array, count: int) -> jax.Array:
    """Float32 `x` with its significand cut off. XLA may delete a cast there and back."""
    return from_bits(as_bits(x) & -(1 << FLOAT32_MANTISSA_BITS + 1 - count))


def round_to_integer(x: jax.Array, rounding: Rounding, key: jax.Array | None) -> jax.Array:
    if rounding == "stochastic":
        assert key is not None
        below = jnp.floor(x)
        return below + (jax.random.uniform(key, x.shape, x.dtype) < x - below)
    methods = lax.RoundingMethod
    return lax.round(x, methods.TO_NEAREST_EVEN if rounding == "even" else methods.AWAY_FROM_ZERO)


def round_magnitude(x: jax.Array, dtype: DTypeLike, up: ArrayLike | None = None) -> jax.Array:
    """Round float32 `x` to a value of `dtype`, held in float32. No number rounds to zero.

    The magnitude goes up where `up` is true, down where it is false, and by default to the
    nearest. This works on bits because XLA may delete a cast there and back.
    """
    info = jnp.finfo(dtype)
    smallest = max(float(info.smallest_subnormal), TINY)
    bits = as_bits(jnp.maximum(jnp.abs(x), smallest))
    below_normal = jnp.maximum(info.minexp + FLOAT32_BIAS - (bits >> FLOAT32_MANTISSA_BITS), 0)
    dropped = (1 << max(FLOAT32_MANTISSA_BITS - info.nmant, 0) + below_normal) - 1
    bits += dropped >> 1 if up is None else jnp.where(up, dropped, 0)
    return jnp.where(jnp.isfinite(x), from_bits(bits & ~dropped) * jnp.sign(x), x)
