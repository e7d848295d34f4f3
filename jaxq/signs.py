"""The scales with the least squared error for ternary and binary codes."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.formats import SignFormat
from jaxq.rounding import absmax, divide


def best_sign_scale(groups: jax.Array, axis: int, format: SignFormat) -> jax.Array:
    """The mean of the magnitudes that get a code other than 0, keeping `axis`.

    In ternary these are the k largest, for the k that makes `sum**2 / k` greatest.
    """
    largest = absmax(groups, axis)
    shares = divide(jnp.abs(groups), largest)  # So that squares neither overflow nor vanish.
    if not format.zero:
        return largest * shares.mean(axis, keepdims=True)
    sums = jnp.cumsum(jnp.sort(shares, axis, descending=True), axis)
    means = sums / (lax.broadcasted_iota(jnp.float32, sums.shape, sums.ndim + axis) + 1)
    return largest * jnp.take_along_axis(means, (sums * means).argmax(axis, keepdims=True), axis)
