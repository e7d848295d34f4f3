"""Control over the loops that XLA makes of an expression, and the order of their reads."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.support.fences import FUSES_THROUGH_BARRIERS

Index = jax.Array | int
Result = TypeVar("Result")

_LINE_BYTES = 64
_RUNS = 4


def own_loop(function: Callable[..., jax.Array], *args: Any) -> jax.Array:
    """Compute `function(*args)` into memory, as one loop in the shape of its result.

    Fused with a reshape that follows, a loop would need a division for each index and stay scalar.
    """
    if not FUSES_THROUGH_BARRIERS:
        return lax.optimization_barrier(function(*lax.optimization_barrier(args)))
    # A conditional is a fence too. It copies any operand whose axes of size 1 it would lay out
    # differently, so those axes stay outside.
    like = jax.eval_shape(function, *args)
    always, squeezed = lax.optimization_barrier((True, jax.tree.map(jnp.squeeze, args)))

    def compute(*squeezed: Any) -> jax.Array:
        restored = jax.tree.map(lambda x, arg: x.reshape(jnp.shape(arg)), squeezed, args)
        return function(*restored).squeeze()

    return lax.cond(always, compute, lambda *_: jnp.zeros_like(like).squeeze(), *squeezed).reshape(
        like.shape
    )


def compiled_once(function: Callable[..., Result]) -> Callable[..., Result]:
    """XLA optimizes `function` once, however many layers call it. No two calls then run at once."""
    if not hasattr(jax, "Inline"):  # Before JAX 0.11.
        return function
    return jax.jit(function, inline=jax.Inline.XLA_LATE)


def in_pieces(
    fill: Callable[[Result, Index, int], Result],
    out: Result,
    total: int,
    most: int,
    align: int = 1,
) -> Result:
    """Run `out = fill(out, start, size)` over equal pieces of `range(total)`.

    The last piece overlaps the one before it, so that one loop body serves them all. Sizes are
    multiples of `align` if `most` allows.
    """
    if total <= most:
        return fill(out, 0, total)
    align = align if align <= most else 1
    count = -(-total // (most // align * align))
    size = -(-total // (count * align)) * align

    @jax.checkpoint  # Differentiating the loop then keeps no piece of the float matrix.
    def step(index: jax.Array, out: Result) -> Result:
        return fill(out, jnp.minimum(index * size, total - size), size)

    return lax.fori_loop(0, count, step, out)


def cut(x: jax.Array, start: Index, size: int, axis: int) -> jax.Array:
    """A piece of `axis`, unless that is a broadcast axis of size 1."""
    if x.shape[axis] == 1:
        return x
    return lax.dynamic_slice_in_dim(x, start, size, axis, allow_negative_indices=False)


def paste(out: jax.Array, piece: jax.Array, *starts: Index) -> jax.Array:
    """Write `piece` into `out`, at `starts` along its last axes."""
    indices = [jnp.int32(start) for start in (0,) * (out.ndim - len(starts)) + starts]
    piece = piece.astype(out.dtype)
    return lax.dynamic_update_slice(out, piece, indices, allow_negative_indices=False)


def in_order(x: jax.Array) -> jax.Array:
    """While the array is flat, XLA cannot undo a transpose by its choice of layout."""
    return lax.optimization_barrier(x.ravel()).reshape(x.shape)


def tie(x: jax.Array, weights: Result) -> tuple[jax.Array, Result]:
    """Make `weights` seem to depend on `x`.

    XLA would otherwise unpack all of them ahead of any loop around the product, and JAX 0.10 would
    fold closed-over ones into a float constant.
    """
    return lax.optimization_barrier((x, weights))


def after_prefetching(x: jax.Array, arrays: Any) -> jax.Array:
    """`x`, once a value from each cache line of `arrays` has been read, in a few long runs."""

    def read(runs: jax.Array) -> jax.Array:
        bits = jnp.dtype(f"uint{8 * runs.dtype.itemsize}")
        return functools.reduce(jnp.add, (runs[run, :, 0].view(bits) for run in range(_RUNS)))

    def touch(array: jax.Array) -> jax.Array:
        per_line = _LINE_BYTES // array.dtype.itemsize
        lines = array.size // (_RUNS * per_line)
        runs = array.ravel()[: _RUNS * lines * per_line].reshape(_RUNS, lines, per_line)
        return own_loop(read, runs)[0].astype(jnp.int32)

    large = [a for a in jax.tree.leaves(arrays) if a.nbytes >= _RUNS * _LINE_BYTES]
    nothing = sum(map(touch, lax.stop_gradient(large))) * lax.optimization_barrier(jnp.int32(0))
    return x + nothing.astype(x.dtype)
