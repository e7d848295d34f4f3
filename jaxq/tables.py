"""From a table format's fields to their values."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

# A gather is 30 times slower than a tree of 16 entries on a CPU, but the tree grows with the table.
_LARGEST_TREE = 32


def look_up(fields: jax.Array, values: Sequence[float]) -> jax.Array:
    """`values[fields]` in float32. A field past the end gives some entry of the table."""
    if len(values) > _LARGEST_TREE:
        return jnp.take(np.array(values, np.float32), fields, mode="clip")
    nodes: list[jax.Array | np.float32] = [np.float32(value) for value in values]
    for bit in range((len(values) - 1).bit_length()):
        is_set = fields & 1 << bit != 0
        pairs = (nodes[start : start + 2] for start in range(0, len(nodes), 2))
        nodes = [jnp.where(is_set, pair[1], pair[0]) if pair[1:] else pair[0] for pair in pairs]
    return jnp.broadcast_to(nodes[0], fields.shape)
