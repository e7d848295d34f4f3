"""Rounding numbers to the entries of a table."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.codes.rounding import TINY, Rounding
from jaxq.codes.tables import look_up


def nearest_entry(
    x: jax.Array, values: Sequence[float], rounding: Rounding, key: jax.Array | None
) -> jax.Array:
    """The int32 index of the entry nearest to float32 `x`. Of equal entries, the first serves."""
    ordered, indices = np.unique(np.array(values, np.float64), return_index=True)
    if rounding == "stochastic":
        assert key is not None
        rank = _count_below(ordered[1:-1].astype(np.float32), x)
        below, above = (look_up(rank, ends.tolist()) for ends in (ordered[:-1], ordered[1:]))
        rank += jax.random.uniform(key, x.shape, x.dtype) < (x - below) / (above - below)
    else:
        rank = _count_below(_borders(ordered, rounding), x)
    if np.array_equal(indices, np.arange(len(indices))):
        return rank
    return look_up(rank, indices.tolist()).astype(jnp.int32)


def nearest_value(x: jax.Array, values: Sequence[float]) -> jax.Array:
    """The entry that `nearest_entry` finds, in float32."""
    ordered = np.unique(np.array(values, np.float64))
    found = jnp.full_like(x, ordered[0])
    for border, value in zip(_borders(ordered, "even"), np.float32(ordered[1:]), strict=True):
        found = jnp.where(x > border, value, found)
    return found


def _borders(ordered: np.ndarray[Any, Any], rounding: Rounding) -> np.ndarray[Any, Any]:
    """For each two neighbours, the largest float32 that goes to the lower one."""
    middles = (ordered[:-1] + ordered[1:]) / 2
    odd = np.arange(len(middles)) % 2 == 1
    tie_goes_up = (middles == 0) | (odd if rounding == "even" else middles > 0)
    borders = middles.astype(np.float32)
    too_high = (borders > middles) | (borders == middles) & tie_goes_up
    # The number below zero is subnormal, and XLA would take it for zero.
    lower = np.where(borders == 0, -TINY, np.nextafter(borders, -np.inf))
    return np.where(too_high, lower, borders)


def _count_below(borders: np.ndarray[Any, Any], x: jax.Array) -> jax.Array:
    """Comparisons vectorize. A binary search needs gathers, and a large temporary for each."""
    return sum((x > border for border in borders), jnp.zeros_like(x, jnp.int32))
