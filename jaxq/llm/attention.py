"""Causal attention, for a whole sequence, a chunk of a prompt, or one new token.

Queries are `[kv_heads, heads for each key, T, head_width]`, already scaled, and so are the results.
The heads that share a key become rows of one product, so keys are never repeated.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jaxq
from jaxq.kernels.rows.stacks import each_product, summed_inner_products
from jaxq.llm.cache import TILE, LayerCache, read

# Scores are taken for this many queries and keys at once, which keeps them in a CPU's cache.
_QUERIES = 128
_KEYS = 128
# A quantized layer with more keys than this is dequantized a few slots at a time.
_MOST_DEQUANTIZED = 1 << 21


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
    whole = isinstance(cache.keys, jax.Array) or cache.keys.size <= _MOST_DEQUANTIZED
    if count == 1 and whole and jax.default_backend() == "cpu":
        return _one_token(queries[:, :, 0], cache, start, window)[:, :, None]
    if count <= _QUERIES:
        return _by_keys(queries, cache, start, window)
    size = count // -(-count // _QUERIES)  # It divides each size that a chunk can have.

    def attend_some(first: jax.Array) -> jax.Array:
        some = lax.dynamic_slice_in_dim(queries, first, size, 2)
        return _by_keys(some, cache, start + first, window)

    results = lax.map(attend_some, jnp.arange(0, count, size))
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
    size = math.gcd(cache.slots, _KEYS if 2 * count > _QUERIES else 2 * _KEYS)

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
    """Reads every slot, in a few long loops."""
    keys, values = cache
    ages = position - jnp.arange(cache.slots).reshape(-1, 1, 1, TILE)
    keys = jaxq.dequantize(keys) if isinstance(keys, jaxq.QuantizedTensor) else keys
    scores = jnp.where(_visible(ages, window), each_product(queries[None], keys), -jnp.inf)
    shares = jnp.exp(scores - scores.max((0, 3), keepdims=True))
    if isinstance(values, jaxq.QuantizedTensor):  # It is stored with its slots innermost.
        mixed = summed_inner_products(shares, jaxq.dequantize(values.mT))
    else:
        mixed = each_product(shares, values).sum(0)
    return mixed / shares.sum((0, 3))[..., None]


def _visible(ages: jax.Array, window: int | None) -> jax.Array:
    return ages >= 0 if window is None else (ages >= 0) & (ages < window)


def _scores(queries: jax.Array, keys: jax.Array, visible: jax.Array) -> jax.Array:
    return jnp.where(visible, _mixed(queries, keys), -jnp.inf)


def _mixed(rows: jax.Array, matrices: jax.Array) -> jax.Array:
    """`[kv_heads, heads, T, K] @ [kv_heads, K, N]`."""
    product = jnp.matmul(lax.collapse(rows, 1, 3), matrices, precision=full_precision())
    return product.reshape(*rows.shape[:3], -1)
