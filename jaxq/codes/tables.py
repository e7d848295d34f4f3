"""From a table format's fields to their values, by arithmetic where a gather would be slow."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

# A gather is 30 times slower than a tree of 16 entries on a CPU, but the tree grows with the table.
_LARGEST_TREE = 32
_HIGHEST_DEGREE = 6


def look_up(fields: jax.Array, values: Sequence[float]) -> jax.Array:
    """`values[fields]` in float32. A field past the end gives some finite number."""
    if (coefficients := polynomial(tuple(map(float, values)))) is not None:
        x = fields.astype(jnp.float32)
        total = coefficients[0] * x + coefficients[1]
        return jnp.floor(functools.reduce(lambda total, c: total * x + c, coefficients[2:], total))
    if len(values) > _LARGEST_TREE:
        return jnp.take(np.array(values, np.float32), fields, mode="clip")
    nodes: list[jax.Array | np.float32] = [np.float32(value) for value in values]
    for bit in range((len(values) - 1).bit_length()):
        is_set = fields & 1 << bit != 0
        pairs = (nodes[start : start + 2] for start in range(0, len(nodes), 2))
        nodes = [jnp.where(is_set, pair[1], pair[0]) if pair[1:] else pair[0] for pair in pairs]
    return jnp.broadcast_to(nodes[0], fields.shape)


@functools.cache
def polynomial(values: tuple[float, ...]) -> tuple[float, ...] | None:
    """A short polynomial whose floor is the table, as IQ4_NL has. The highest power is first."""
    if not all(value.is_integer() for value in values):
        return None
    fields, middles = np.arange(len(values)), np.add(values, 0.5)
    for degree in range(1, min(_HIGHEST_DEGREE, len(values) // 2) + 1):
        coefficients = np.polyfit(fields, middles, degree)
        # This covers float32's rounding, whether or not multiplies and adds are fused.
        slack = np.polyval(np.abs(coefficients), fields) * 2.0**-20
        if (np.abs(np.polyval(coefficients, fields) - middles) + slack < 0.5).all():
            return tuple(coefficients.tolist())
    return None
