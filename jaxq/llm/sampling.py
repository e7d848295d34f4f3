"""Choosing the next token from its logits."""

import math
import numbers
import secrets
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.codes import checks
from jaxq.codes.rounding import TINY, from_bits

_SEEDS = 2**32


class Sampler(NamedTuple):
    """Its values are traced, so only a change of which ones are None compiles again."""

    temperature: Any
    top_k: Any
    top_p: Any
    seed: Any


def make_sampler(
    temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None
) -> Sampler | None:
    """None stands for the likeliest token."""
    if temperature is None:
        temperature = 0 if top_k is None and top_p is None else 1
    if not isinstance(temperature, numbers.Real) or not 0 <= temperature < math.inf:
        raise ValueError(f"temperature is {temperature!r}; pass 0 or a positive number")
    if top_k is not None and checks.integer(top_k, "top_k") < 1:
        raise ValueError(f"top_k is {top_k}; pass 1 or more, or None for every token")
    if top_p is not None and not (isinstance(top_p, numbers.Real) and 0 < top_p <= 1):
        raise ValueError(f"top_p is {top_p!r}; pass a number above 0 and up to 1")
    if seed is not None and not 0 <= checks.integer(seed, "seed") < _SEEDS:
        raise ValueError(f"seed is {seed}; pass 0 to {_SEEDS - 1}")
    if temperature < TINY:
        return None
    return Sampler(
        np.float32(temperature),
        None if top_k is None else np.float32(min(top_k, 2**31)),
        None if top_p in (None, 1) else np.float32(top_p),
        np.uint32(secrets.randbelow(_SEEDS) if seed is None else seed),
    )


def sample(
    logits: jax.Array, sampler: Sampler | None, sequence: jax.Array, position: jax.Array
) -> jax.Array:
    """As in transformers, the temperature comes first, then `top_k`, and then `top_p`."""
    if sampler is None:
        return _first(~(logits < logits.max()))
    odds = jnp.exp((logits - logits.max()) / sampler.temperature)
    if sampler.top_k is not None:
        odds = _likeliest(odds, jnp.ones_like(odds), sampler.top_k)
    if sampler.top_p is not None:
        odds = _likeliest(odds, odds, jnp.maximum(sampler.top_p * odds.sum(), TINY))
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(sampler.seed), sequence), position)
    return jax.random.categorical(key, jnp.log(odds)).astype(jnp.int32)


def _first(marked: jax.Array) -> jax.Array:
    """XLA:CPU leaves `argmax` scalar, where it takes 5% of a small model's step."""
    places = jnp.arange(len(marked), dtype=jnp.float32)
    return jnp.where(marked, places, len(marked) - 1).min().astype(jnp.int32)


def _likeliest(odds: jax.Array, weights: jax.Array, total: jax.Array) -> jax.Array:
    """The fewest of the highest `odds` whose `weights` reach `total`, and zeros for the others.

    Sorting would take as long as a small model's step. The threshold is found bit by bit instead,
    as positive floats are ordered like their bits. Odds are at most 1, which leaves 30 bits.
    """

    def refine(index: jax.Array, bits: jax.Array) -> jax.Array:
        higher = bits | (1 << 29) >> jnp.int32(index)
        reached = jnp.where(odds >= from_bits(higher), weights, 0).sum()
        return jnp.where(reached >= total, higher, bits)

    return jnp.where(odds >= from_bits(lax.fori_loop(0, 30, refine, jnp.int32(0))), odds, 0)
