"""Rounding a row to int8 with one step, once its largest values have been set aside.

Real activations have a few values 100 times the rest, in places that differ from row to row.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.codes.packing import resize
from jaxq.codes.rounding import TINY, as_bits, divide, from_bits, magnitude_bits

INT8_MAX = 127
_TINY_BITS, _LARGEST_BITS = 0x00800000, 0x7F7FFFFF


class Rounded(NamedTuple):
    """Rows as `codes * step`, plus `outliers` at `places`. A row with only outliers has step 0."""

    codes: jax.Array
    step: jax.Array
    outliers: jax.Array
    places: jax.Array
    rms: jax.Array


def round_rows(x: jax.Array) -> Rounded:
    """Set aside about one value in 64 of each row of float32 `x`, and round the others.

    A row is read as a table. Each line of it gives up its largest value, and then each
    column. That finds nearly what `top_k` would, in a fraction of the time.
    """
    rows, depth = x.shape
    buckets = 8 if depth < 1536 else -(-depth // 2048) * 16
    table = resize(x, -(-depth // buckets) * buckets, 1)
    # A key is a magnitude whose low bits are its place. The library's reductions take only floats,
    # and flush those below `TINY`.
    place_mask = (1 << table.shape[1].bit_length()) - 1
    magnitudes = jnp.clip(magnitude_bits(table), _TINY_BITS, _LARGEST_BITS) & ~place_mask
    keys = from_bits(magnitudes | lax.broadcasted_iota(jnp.int32, table.shape, 1))
    each_row, chosen = np.arange(rows)[:, None], []
    for shape, axis in (((rows, buckets, -1), 2), ((rows, -1, buckets), 1)):
        chosen.append(keys.reshape(shape).max(axis))
        taken = keys.at[each_row, as_bits(chosen[-1]) & place_mask]
        keys = taken.set(-jnp.abs(chosen[-1]), mode="promise_in_bounds")
    picks = jnp.concatenate(chosen, 1)
    places = as_bits(picks) & place_mask

    rest = as_bits(keys.max(1, keepdims=True, initial=0)) | place_mask
    step = jnp.maximum(from_bits(rest) * np.float32(1 / INT8_MAX), TINY)
    step = jnp.where(rest > _TINY_BITS | place_mask, step, 0)
    inverse = divide(jnp.ones_like(step), step)

    def to_codes(values: jax.Array) -> jax.Array:
        return round_to_int8(jnp.clip(values * inverse, -INT8_MAX, INT8_MAX))

    # An outlier keeps its clipped code, and is multiplied apart for what is left.
    values = jnp.take_along_axis(table, places, 1, mode="promise_in_bounds")
    outliers = jnp.where(picks > 0, values - to_codes(values) * step, 0)
    largest = chosen[0].max(1, keepdims=True)
    rms = largest * jnp.sqrt(jnp.square(x * (1 / largest)).mean(1, keepdims=True))
    return Rounded(to_codes(x), step, outliers, jnp.minimum(places, depth - 1), rms)


def round_to_int8(x: jax.Array) -> jax.Array:
    """For `x` within int8's range. The addition rounds, and leaves the integer in the low bits."""
    return as_bits(x + 1.5 * 2**23).astype(jnp.int8)
