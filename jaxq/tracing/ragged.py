"""`ragged_dot` for a mixture of experts. An expert that has no rows is never read."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.tracing.mapping import anywhere
from jaxq.tracing.products import Matmul, dot_general
from jaxq.tracing.view import View

_MOST_ROWS = 128


def ragged_dot(x: jax.Array, view: View, group_sizes: jax.Array, matmul: Matmul) -> jax.Array:
    """`[M, K]` times `[experts, K, N]`, where expert e has the next `group_sizes[e]` rows."""
    rows, (experts, _, columns) = len(x), view.shape
    # Each expert's rows are cut into runs of one length, so that one loop body serves them all.
    length = min(max(rows // experts, 1), _MOST_ROWS)
    ends = jnp.minimum(jnp.cumsum(group_sizes.astype(jnp.int32)), rows)
    starts = jnp.concatenate([jnp.zeros_like(ends[:1]), ends[:-1]])
    counts = -((starts - ends) // length)
    last_runs = jnp.cumsum(counts)
    runs = jnp.arange(min(rows, rows // length + experts), dtype=jnp.int32)
    owners = jnp.minimum(jnp.searchsorted(last_runs, runs, side="right"), experts - 1)
    firsts = starts[owners] + (runs - (last_runs - counts)[owners]) * length
    used = jnp.where(runs < last_runs[-1], jnp.minimum(ends[owners] - firsts, length), 0)

    @jax.checkpoint  # Differentiating the loop then keeps no copy of each expert.
    def run(piece: jax.Array, owner: jax.Array, used: jax.Array) -> jax.Array:
        def product(piece: jax.Array) -> jax.Array:
            expert = view.slice(0, owner, 1).reshape(view.shape[1:])
            return dot_general(piece, expert, (([1], [0]), ([], [])), matmul)

        def nothing(piece: jax.Array) -> jax.Array:
            return jnp.zeros_like(piece, shape=(length, columns))

        return lax.cond(anywhere(used > 0), product, nothing, piece)

    def step(_: None, inputs: Any) -> tuple[None, jax.Array]:
        return None, run(*inputs)

    offsets = jnp.arange(length)[None]
    places = jnp.where(offsets < used[:, None], firsts[:, None] + offsets, rows)
    pieces = x.at[places].get(mode="fill", fill_value=0)
    _, products = lax.scan(step, None, (pieces, owners, used))
    return jnp.zeros_like(x, shape=(rows, columns)).at[places].set(products, mode="drop")
