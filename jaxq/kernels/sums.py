"""Sums as unrolled expressions. XLA:CPU vectorizes those, and leaves a fused reduction scalar."""

import functools
import operator
from collections.abc import Callable, Sequence

import jax

from jaxq.kernels.loops import own_loop

Combine = Callable[[jax.Array, jax.Array], jax.Array]

# The most slices that one loop reads from an array. From 16 on, XLA stops fusing their producer.
STREAMS = 15
# Short chains of additions overlap better than long ones.
_CHAIN = 4


def largest_divisor(size: int, limit: int) -> int:
    return next(n for n in range(limit, 0, -1) if size % n == 0)


def fold(combine: Combine, terms: Sequence[jax.Array]) -> jax.Array:
    chains = (terms[start : start + _CHAIN] for start in range(0, len(terms), _CHAIN))
    return functools.reduce(combine, (functools.reduce(combine, chain) for chain in chains))


def fold_leading(combine: Combine, x: jax.Array) -> jax.Array:
    """Reduce the first axis of `x`, in vector loops."""
    if len(x) <= STREAMS:
        return fold(combine, list(x))
    count = largest_divisor(len(x), STREAMS)
    if count < 4:  # Taking the odd ones out last beats many short steps.
        whole = len(x) // 8 * 8
        return fold(combine, [fold_leading(combine, x[:whole]), *x[whole:]])

    def each_run(runs: jax.Array) -> jax.Array:
        return fold(combine, [runs[:, index : index + 1] for index in range(count)])

    return fold_leading(combine, own_loop(each_run, x.reshape(-1, count, *x.shape[1:])).squeeze(1))


add = functools.partial(fold, operator.add)
sum_leading = functools.partial(fold_leading, operator.add)
