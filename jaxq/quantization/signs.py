"""The scales with the least squared error for ternary and binary codes."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.codes.formats import Format, SignFormat
from jaxq.codes.rounding import absmax, divide, from_bits, inverse_power, magnitude_bits

# XLA:CPU sorts slowly, but vectorizes a sorting network. Longer ones take too long to compile.
_LONGEST_NETWORK = 32


def best_sign_scale(groups: jax.Array, axis: int, format: SignFormat) -> jax.Array:
    """The mean of the magnitudes that get a code other than 0, keeping `axis`.

    In ternary these are the k largest, for the k that makes `sum**2 / k` greatest. Sums are taken
    relative to the largest magnitude, so that squares neither overflow nor vanish.
    """
    size = groups.shape[axis]
    if in_one_pass(format, size):
        return _by_network([lax.index_in_dim(groups, i, axis) for i in range(size)])
    largest = absmax(groups, axis)
    shares = lax.optimization_barrier(divide(jnp.abs(groups), largest))
    if not format.zero:
        return largest * divide(shares.sum(axis, keepdims=True), size)
    # Integers compare faster than floats, and the last axis sorts faster than the others.
    ordered = -lax.sort(-magnitude_bits(jnp.moveaxis(shares, axis, -1)), is_stable=False)
    sums = jnp.cumsum(from_bits(ordered), -1)
    means = divide(sums, lax.broadcasted_iota(jnp.float32, sums.shape, sums.ndim - 1) + 1)
    best = jnp.take_along_axis(means, (sums * means).argmax(-1, keepdims=True), -1)
    return largest * jnp.moveaxis(best, -1, axis)


def in_one_pass(format: Format, size: int) -> bool:
    """Whether `best_sign_scale` is a single loop, which needs no temporary memory."""
    return isinstance(format, SignFormat) and format.zero and size <= _LONGEST_NETWORK


def _by_network(members: list[jax.Array]) -> jax.Array:
    bits = [magnitude_bits(member.astype(jnp.float32)) for member in members]
    for i, j in _comparisons(len(bits)):
        bits[i], bits[j] = lax.max(bits[i], bits[j]), lax.min(bits[i], bits[j])
    unit = inverse_power(from_bits(bits[0]))
    total = best = mean = jnp.zeros_like(unit)
    for count, member in enumerate(bits, 1):
        total += from_bits(member) * unit
        gain = total * (total * (1 / count))
        mean, best = lax.select(gain > best, total * (1 / count), mean), lax.max(gain, best)
    return mean / unit


def _comparisons(size: int) -> Iterator[tuple[int, int]]:
    """The pairs of Batcher's odd-even merge sort."""
    for level in range((size - 1).bit_length()):
        run = 1 << level
        for gap in (run >> shift for shift in range(level + 1)):
            for start in range(gap % run, size - gap, 2 * gap):
                for i in range(start, min(start + gap, size - gap)):
                    if i // (2 * run) == (i + gap) // (2 * run):
                        yield i, i + gap
