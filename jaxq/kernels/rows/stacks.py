"""A few rows times each small float matrix of a stack, as attention has them on a CPU.

These loops widen 16-bit matrices as they read them. XLA's dot would copy them first.
"""

import jax
import jax.numpy as jnp

from jaxq.kernels.loops import own_loop
from jaxq.kernels.sums import add, largest_divisor


def each_product(rows: jax.Array, matrices: jax.Array) -> jax.Array:
    """`[..., M, K] @ [..., K, N]` in float32. K is unrolled, so it has to be short."""

    def product(rows: jax.Array, matrices: jax.Array) -> jax.Array:
        lines = (matrices[..., index, None, :] for index in range(matrices.shape[-2]))
        return add([rows[..., i, None] * line.astype(jnp.float32) for i, line in enumerate(lines)])

    return own_loop(product, rows, matrices)


def summed_inner_products(rows: jax.Array, matrices: jax.Array) -> jax.Array:
    """`([S, ..., M, K] @ [S, ..., N, K].mT).sum(0)`. Several matrices add up before K does."""
    count = largest_divisor(len(rows), 12)

    def partial_sums(rows: jax.Array, matrices: jax.Array) -> jax.Array:
        return add(
            [rows[:, i, ..., None, :] * matrices[:, i, ..., None, :, :] for i in range(count)]
        )

    runs = (array.reshape(-1, count, *array.shape[1:]) for array in (rows, matrices))
    return own_loop(partial_sums, *runs).sum((0, -1))
