"""Making XLA store an intermediate result, rather than fuse it into the loops that read it."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Arrays = TypeVar("Arrays")

# Before JAX 0.11, XLA:CPU removes barriers ahead of fusion.
FUSES_THROUGH_BARRIERS = jax.__version_info__ < (0, 11)


def stored(arrays: Arrays) -> Arrays:
    if not FUSES_THROUGH_BARRIERS:
        return lax.optimization_barrier(arrays)
    always = lax.optimization_barrier(True)  # A conditional is a fence too.
    return lax.cond(always, lambda x: x, lambda x: jax.tree.map(jnp.zeros_like, x), arrays)
