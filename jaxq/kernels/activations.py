"""Rounding activations to int8, with a scale for each block of a row."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.layout import Layout
from jaxq.packing import resize, split_axis
from jaxq.rounding import absmax, divide

INT8_MAX = 127


def split_blocks(x: jax.Array, layout: Layout) -> jax.Array:
    """`[M, K]` as `[M, group, block, member]`, with zeros where the weights are padded."""
    groups = resize(layout.split(x, -1), layout.padded_group_size, -1)
    return split_axis(groups, layout.group_blocks, layout.block_size, -1)


def to_int8(blocks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """int32 codes along the last axis, and their float32 steps. A NaN ends up in the step."""
    blocks = blocks.astype(jnp.float32)
    steps = jnp.maximum(absmax(blocks, -1) * np.float32(1 / INT8_MAX), np.finfo(np.float32).tiny)
    return jnp.round(divide(blocks, steps)).astype(jnp.int32), steps
