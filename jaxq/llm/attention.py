"""Causal attention, for a whole sequence, a chunk of a prompt, or one new token.

Queries are `[kv_heads, heads for each key, T, head_width]`, already scaled, and so are the results.
The heads that share a key become rows of one product, so keys are never repeated.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.kernels.loops import own_loop
from jaxq.kernels.sums import add
from jaxq.llm.cache import TILE, LayerCache, read

# Scores are taken for this many queries and keys at once, which keeps them in a CPU's cache.
_QUERIES = 128
_KEYS = 128


class _Sums(NamedTuple):
    """Softmax over some of the keys: the largest score, and sums relative to it."""

    largest: jax.Array
    shares: jax.Array
    values: jax.Array


def attend_directly(
    queries: jax.Array, keys: jax.Array, values: jax.Array, window: int | None
) -> jax.Array:
    """Without a cache or a loop, so that it can be differentiated."""
    positions = jnp.arange(queries.shape[2])
    scores = _scores(queries, keys.mT, _visible(positions[:, None] - positions, window))
    return _mixed(jax.nn.softmax(scores), values)


def attend(
    queries: jax.Array, cache: LayerCache, start: jax.Array, window: int | None
) -> jax.Array:
    """For the tokens from `start` on, whose keys and values are in the cache."""
    count = queries.shape[2]
    if count == 1 and isinstance(cache.keys, jax.Array) and jax.default_backend() == "cpu":
        return _one_token(queries[:, :, 0], cache, start, window)[:, :, None]
    if count <= _QUERIES:
        return _by_keys(queries, cache, start, window)

    def attend_some(first: jax.Array) -> jax.Array:
        some = lax.dynamic_slice_in_dim(queries, first, _QUERIES, 2)
        return _by_keys(some, cache, start + first, window)

    results = lax.map(attend_some, jnp.arange(0, count, _QUERIES))
    return jnp.moveaxis(results, 0, 2).reshape(queries.shape)


def full_precision() -> lax.Precision:
    # GPUs and TPUs round a dot's operands by default. CPUs do not, and there JAX 0.12.2 runs a
    # one-row dot at least 4 times slower with HIGHEST.
    return lax.Precision.DEFAULT if jax.default_backend() == "cpu" else lax.Precision.HIGHEST


def _by_keys(
    queries: jax.Array, cache: LayerCache, start: jax.Array, window: int | None
) -> jax.Array:
    """Reads only the slots that the queries can see, a few at a time."""
    count = queries.shape[2]
    size = math.gcd(cache.slots, _KEYS if count == _QUERIES else 2 * _KEYS)

    def include(index: jax.Array, sums: _Sums) -> _Sums:
        keys, values = read(cache, index * size, size)
        ages = start + jnp.arange(count)[:, None] - index * size - jnp.arange(size)
        scores = _scores(queries, keys, _visible(ages, window))
        largest = jnp.maximum(sums.largest, scores.max(-1, keepdims=True))
        shares, earlier = jnp.exp(scores - largest), jnp.exp(sums.largest - largest)
        return _Sums(
            largest,
            sums.shares * earlier + shares.sum(-1, keepdims=True),
            sums.values * earlier + _mixed(shares, values),
        )

    zeros = jnp.zeros_like(queries[..., :1])
    nothing = _Sums(zeros + jnp.finfo(jnp.float32).min, zeros, jnp.zeros_like(queries))
    first = 0 if window is None else jnp.maximum(start - window + 1, 0) // size
    sums = lax.fori_loop(first, (start + count - 1) // size + 1, include, nothing)
    return sums.values / sums.shares


def _one_token(
    queries: jax.Array, cache: LayerCache, position: jax.Array, window: int | None
) -> jax.Array:
    """Loops of our own widen a 16-bit cache as they read it. XLA's dot would copy it first."""

    def product(rows: jax.Array, tiles: jax.Array) -> jax.Array:
        lines = (tiles[:, :, index, None] for index in range(tiles.shape[2]))
        return add([rows[..., i, None] * line.astype(jnp.float32) for i, line in enumerate(lines)])

    ages = position - jnp.arange(cache.slots).reshape(-1, 1, 1, TILE)
    scores = own_loop(product, queries[None], cache.keys)
    scores = jnp.where(_visible(ages, window), scores, -jnp.inf)
    shares = jnp.exp(scores - scores.max((0, 3), keepdims=True))
    return own_loop(product, shares, cache.values).sum(0) / shares.sum((0, 3))[..., None]


def _visible(ages: jax.Array, window: int | None) -> jax.Array:
    return ages >= 0 if window is None else (ages >= 0) & (ages < window)


def _scores(queries: jax.Array, keys: jax.Array, visible: jax.Array) -> jax.Array:
    return jnp.where(visible, _mixed(queries, keys), -jnp.inf)


def _mixed(rows: jax.Array, matrices: jax.Array) -> jax.Array:
    """`[kv_heads, heads, T, K] @ [kv_heads, K, N]`."""
    product = jnp.matmul(lax.collapse(rows, 1, 3), matrices, precision=full_precision())
    return product.reshape(*rows.shape[:3], -1)
