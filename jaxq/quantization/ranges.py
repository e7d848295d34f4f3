"""The least and greatest value of each group, in one pass over memory, and never losing a NaN.

Floats are compared as integers: XLA:CPU vectorizes those reductions even when they are fused.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.codes.rounding import as_bits, from_bits, sortable
from jaxq.quantization.pieces import by_groups

_LEAST, _MOST = np.int32(-(2**31)), np.int32(2**31 - 1)
_RUN = 32
# Up to this many values stay in the cache for a second pass, which is quicker to compile.
_CACHED = 1 << 20


def value_range(x: jax.Array, axis: int, whole: bool = False) -> tuple[jax.Array, jax.Array]:
    """The two float32 ends along a negative `axis`, which is kept. A NaN ends up in one of them.

    Pass `whole` if `x` is already in memory: XLA would copy a slice for the fastest way.
    """
    if axis == -1:
        ends = lax.reduce((_keys(x),) * 2, (_MOST, _LEAST), _widen, [x.ndim - 1])
    else:
        lows = highs = _keys(x)
        if x.size > _CACHED:  # XLA would store the keys before a long reduction.
            unroll = whole and x.dtype == jnp.float32 and x.shape[axis] % _RUN == 0
            ends_of = functools.partial(_unrolled if unroll else _reduced, axis=axis)
            lows, highs = by_groups(lambda runs, _: ends_of(runs), x, None, _RUN, axis)
        ends = lows.min(axis, initial=_MOST), highs.max(axis, initial=_LEAST)
    low, high = (jnp.expand_dims(from_bits(sortable(end)), axis) for end in ends)
    return low, high


def _keys(x: jax.Array) -> jax.Array:
    return sortable(as_bits(x.astype(jnp.float32)))


def _widen(a: tuple[jax.Array, ...], b: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    return lax.min(a[0], b[0]), lax.max(a[1], b[1])


def _reduced(runs: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    ends = _keys(runs).min(axis, initial=_MOST), _keys(runs).max(axis, initial=_LEAST)
    return lax.optimization_barrier(ends)  # XLA would merge this with the reduction that follows.


def _unrolled(runs: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """`_reduced` in one pass. Off the last axis, a reduction with two results would be scalar."""
    members = [_keys(lax.index_in_dim(runs, i, axis)) for i in range(_RUN)]
    low, high = (from_bits(functools.reduce(pick, members)) for pick in (lax.min, lax.max))
    both = lax.optimization_barrier(lax.complex(low, high)).squeeze(axis)  # One loop, one result.
    return as_bits(both.real), as_bits(both.imag)
