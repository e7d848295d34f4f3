"""Choosing each group's scale and offset.

Groups are float32 arrays whose members lie along `axis`. Results keep that axis, with size 1.
"""

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.codes.formats import Format, IntFormat, SignFormat, is_asymmetric
from jaxq.codes.rounding import (
    TINY,
    as_bits,
    divide,
    from_bits,
    inverse_power,
    largest_value,
    round_magnitude,
    sortable,
)
from jaxq.quantization.ranges import value_range
from jaxq.quantization.signs import best_sign_scale
from jaxq.tensors.grid import Grid, apply_grid, nearest_values

Method = Literal["minmax", "percentile", "mse"]

# The search tries these shares of a group's range, then these multiples of the best one.
_COARSE_SHARES = np.float32(0.9) ** np.arange(15, dtype=np.float32)
_FINE_FACTORS = np.float32(1 + 0.0125 * np.array([*range(-6, 0), *range(1, 9)]))
# Each multiple moves an offset by its own part of a step. The golden ratio spreads these evenly.
_FINE_SHIFTS = np.arange(len(_FINE_FACTORS)) * 0.618 % 1 - 0.5

# `top_k` is fastest for short tails, but takes seconds to find a million values.
_LONGEST_TOP_K = 2**17


@dataclasses.dataclass(frozen=True)
class Fit:
    method: Method
    percentile: float
    scale_dtype: np.dtype[Any]
    # Whether scales may be negative.
    signed: bool = True
    # If scales are powers of two, the smallest of them.
    least_power: float | None = None


def fit_grid(
    groups: jax.Array,
    axis: int,
    format: Format,
    fit: Fit,
    zero_point: jax.Array | None,
    importance: jax.Array | None = None,
) -> Grid:
    """Fit a grid to each group. Scale and offset are values of `fit.scale_dtype`, in float32."""
    if isinstance(format, SignFormat) and importance is None:
        scale = best_sign_scale(groups, axis, format)
        if fit.least_power:  # Rounding 4/3 of it down gives the nearest power.
            return Grid(_power_below(scale * (4 / 3), format, fit.least_power), None, None)
        return Grid(round_magnitude(scale, fit.scale_dtype), None, None)
    symmetric = not is_asymmetric(format)
    low, high = value_range(groups, axis)
    if fit.method == "percentile" and symmetric:
        limit = _percentile(jnp.abs(groups), axis, fit.percentile)
        low, high = jnp.clip(low, -limit, limit), jnp.clip(high, -limit, limit)
    elif fit.method == "percentile":
        low = -_percentile(-groups, axis, fit.percentile)
        high = _percentile(groups, axis, fit.percentile)
    if fit.method != "mse":
        return cover(low, high, format, fit, zero_point)
    return _least_error(groups, axis, (low, high), format, fit, zero_point, importance)


def _least_error(
    groups: jax.Array,
    axis: int,
    ends: tuple[jax.Array, jax.Array],
    format: Format,
    fit: Fit,
    zero_point: jax.Array | None,
    importance: jax.Array | None,
) -> Grid:
    """Search among parts of each group's range, then refit the best one's codes."""
    low, high = ends
    has_offset = is_asymmetric(format) and zero_point is None
    centre = low / 2 + high / 2 if has_offset else 0.0
    # Sums are relative to the group's size, so that squares neither overflow nor vanish.
    unit = inverse_power(jnp.maximum(-low, high))

    size: Any = groups.shape[axis]
    slightest: Any = 1
    if importance is not None:  # A group in which nothing matters is fitted as if all did.
        importance = jnp.maximum(divide(importance, importance.max(axis, keepdims=True)), 2.0**-30)
        importance = lax.optimization_barrier(importance)
        size, slightest = importance.sum(axis, keepdims=True), importance.min(axis, keepdims=True)

    def total(x: jax.Array) -> jax.Array:
        weighted = x if importance is None else x * importance
        return lax.optimization_barrier(weighted).sum(axis, keepdims=True)

    def candidate(share: jax.Array, shift: jax.Array) -> Grid:
        move = shift * share * (high / format.max - low / format.max) if has_offset else 0.0
        ends = (end + (share - 1) * (end - centre) + move for end in (low, high))
        return cover(next(ends), next(ends), format, fit, zero_point)

    def error(grid: Grid) -> jax.Array:
        grid = lax.optimization_barrier(grid)
        misses = (apply_grid(nearest_values(groups, grid, format), grid) - groups) * unit
        return jnp.where(fits(grid, format, fit.scale_dtype), total(misses * misses), jnp.inf)

    def better(new: Any, old: Any) -> Any:
        return jax.tree.map(lambda a, b: jnp.where(new[-1] < old[-1], a, b), new, old)

    def clipped(grid: Grid) -> jax.Array:
        """The error at the range's ends alone, which only grows as the share shrinks."""
        first, last = (apply_grid(jnp.float32(end), grid) for end in (format.min, format.max))
        beyond = jnp.maximum(high - jnp.maximum(first, last), jnp.minimum(first, last) - low)
        return jnp.square(jnp.maximum(beyond, 0) * unit) * slightest

    def search(best: Any, factors: Any, shifts: Any, shrinking: bool = False) -> Any:
        trials = jnp.array([factors, shifts], jnp.float32).T

        def step(state: Any) -> Any:
            index, found, _ = state
            share, shift = best[0] * trials[index, 0], trials[index, 1]
            grid = candidate(share, shift)
            found = better((share, shift, error(grid)), found)
            return index + 1, found, (clipped(grid) < found[-1]).any() if shrinking else True

        start = 0, best, (best[-1] > 0).any() if shrinking else True
        return lax.while_loop(lambda state: (state[0] < len(trials)) & state[2], step, start)[1]

    best = jnp.ones_like(low), jnp.zeros_like(low), jnp.full_like(low, jnp.inf)
    if fit.least_power:
        return candidate(*search(best, [1, 2, 0.5], [0, 0, 0])[:2])
    best = search(best, _COARSE_SHARES, 0 * _COARSE_SHARES, shrinking=True)
    share, shift, least = search(best, _FINE_FACTORS, _FINE_SHIFTS)
    grid = lax.optimization_barrier(candidate(share, shift))

    values = nearest_values(groups, grid, format)
    if zero_point is not None:
        values -= zero_point.astype(jnp.float32)
    mean = total(values) / size if has_offset else 0.0
    values -= mean
    scale = divide(total(values * ((groups - centre) * unit)), total(values * values)) / unit
    refit = Grid(round_magnitude(scale, fit.scale_dtype), zero_point, None)
    if has_offset:
        offset = total(groups * unit) / size / unit - refit.scale * mean
        refit = refit._replace(offset=round_magnitude(offset, fit.scale_dtype))
    keeps_sign = jnp.sign(refit.scale) * jnp.sign(grid.scale) > 0
    return better((refit, jnp.where(keeps_sign, error(refit), jnp.inf)), (grid, least))[0]


def fits(grid: Grid, format: Format, dtype: np.dtype[Any]) -> jax.Array:
    """Whether a fitted grid can be stored in `dtype`, and applied in float32."""
    limit = largest_value(dtype)
    storable = jnp.abs(grid.scale) <= limit
    if grid.offset is None:
        return storable
    return storable & (jnp.abs(grid.offset) <= limit) & jnp.isfinite(grid.scale * format.max)


def cover(
    low: jax.Array,
    high: jax.Array,
    format: Format,
    fit: Fit,
    zero_point: jax.Array | None,
) -> Grid:
    """The grid that brings everything from `low` to `high` within half a step of a code."""
    dtype, largest, opposite = fit.scale_dtype, jnp.maximum(-low, high), jnp.minimum(-low, high)
    if fit.least_power:
        return Grid(_power_below(largest, format, fit.least_power), zero_point, None)

    def at_least(scale: jax.Array) -> jax.Array:
        # A quotient may have been flushed to zero; only a group of zeros gets a zero scale.
        scale = jnp.maximum(scale, TINY)
        return jnp.where((low == 0) & (high == 0), 0, round_magnitude(scale, dtype, up=True))

    if zero_point is not None:
        zero = zero_point.astype(jnp.float32)
        scale = jnp.maximum(divide(high, format.max - zero), divide(low, format.min - zero))
        return Grid(at_least(scale), zero_point, None)
    if is_asymmetric(format):
        offset = round_magnitude(low, dtype, up=low < 0)
        offset = jnp.where(offset > low, 0, offset)  # `dtype` has nothing between 0 and `low`.
        scale = 2 * divide(high / 2 - offset / 2, format.max)
        # Even a constant group gets a step, so that its offset can be stated as a zero point.
        return Grid(at_least(jnp.maximum(scale, jnp.abs(offset) * 2.0**-24)), None, offset)
    if format.min == -format.max or format == IntFormat(8, signed=True):
        return Grid(at_least(divide(largest, format.max)), None, None)
    if not fit.signed:
        scale = jnp.maximum(divide(high, max(format.max, 0)), divide(low, min(format.min, 0)))
        return Grid(at_least(scale), None, None)
    if not isinstance(format, IntFormat):  # The largest value goes on the table's longer side.
        shorter, longer = sorted((-format.min, format.max))
        scale = at_least(jnp.maximum(divide(largest, longer), divide(opposite, max(shorter, 0))))
        flip = high > -low if longer > format.max else high < -low
        return Grid(jnp.where(flip, -scale, scale), None, None)
    # A signed scale puts the largest value on the lowest code, which has no positive twin. At 8
    # bits that would gain under 1%, and scales stay positive as other libraries expect.
    scale = round_magnitude(largest / -format.min, dtype)
    needed = jnp.maximum(divide(opposite, format.max + 0.5), divide(largest, 0.5 - format.min))
    scale = jnp.maximum(scale, at_least(needed))
    return Grid(jnp.where(high > -low, -scale, scale), None, None)


def _power_below(largest: jax.Array, format: Format, least: float) -> jax.Array:
    """The MX rule: `largest` lands among the values that have the format's highest exponent."""
    _, exponent = math.frexp(
        format.max if isinstance(format, IntFormat) else max(format.max, -format.min)
    )
    scale = from_bits(as_bits(largest) & 0x7F800000) * 2.0 ** (1 - exponent)
    return jnp.where(largest == 0, 0, jnp.maximum(scale, least))


def _percentile(groups: jax.Array, axis: int, percentile: float) -> jax.Array:
    """NumPy's linear percentile, without a sort, which XLA does slowly on CPUs."""
    size = groups.shape[axis]
    rank, weight = divmod((size - 1) * (1 - percentile / 100), 1)
    ranks = [int(rank), min(int(rank) + 1, size - 1)]
    if rank < _LONGEST_TOP_K:
        members_last = jnp.moveaxis(groups, axis, -1)
        top, _ = lax.optimization_barrier(lax.top_k(members_last.reshape(-1, size), ranks[1] + 1))
        above, below = (
            jnp.expand_dims(top[:, i].reshape(members_last.shape[:-1]), axis) for i in ranks
        )
    else:
        above, below = (_nth_largest(groups, axis, i) for i in ranks)
    return above * (1 - weight) + below * weight


def _nth_largest(groups: jax.Array, axis: int, n: int) -> jax.Array:
    """The member with `n` others above it, found a bit at a time by counting."""

    def try_bit(found: jax.Array, bit: jax.Array) -> tuple[jax.Array, None]:
        trial = found ^ 1 << bit
        count = (keys >= trial).sum(axis, jnp.int32, keepdims=True)
        return jnp.where(count > n, trial, found), None

    keys = sortable(as_bits(groups))
    lowest = jnp.full_like(lax.slice_in_dim(keys, 0, 1, axis=axis), -(2**31))
    found, _ = lax.scan(try_bit, lowest, lax.iota(jnp.int32, 32), reverse=True)
    return from_bits(sortable(found))
