"""Working through a large array in pieces, without a padded or transposed copy of all of it."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.codes.packing import merge_axes, split_axis
from jaxq.support.sharding import spec_of

# A tile, and the few temporaries made from it, stay in a CPU's cache.
_TILE_SIZE = 1 << 19
_NARROWEST_TILE = 32


def by_groups(
    function: Callable[[Any, Any], Any],
    x: Any,
    parts: Any,
    size: int,
    axis: int,
    joined: int | None = None,
) -> Any:
    """Split `axis` into groups of `size`, and join `function(groups, parts)` along it, or `joined`.

    `x` is an array, or a tree of them in one shape. A short last group gets a call of its own.
    `parts` have an entry per group along `axis`.
    """
    whole, rest = divmod(jax.tree.leaves(x)[0].shape[axis], size)

    def run(first: int, count: int, length: int) -> Any:
        def groups(a: jax.Array) -> jax.Array:
            values = lax.slice_in_dim(a, first * size, first * size + count * length, axis=axis)
            return split_axis(values, count, length, axis)

        own = jax.tree.map(lambda a: lax.slice_in_dim(a, first, first + count, axis=axis), parts)
        return function(jax.tree.map(groups, x), own)

    results = [run(0, whole, size), *([run(whole, 1, rest)] if rest else [])]
    return jax.tree.map(lambda *pieces: jnp.concatenate(pieces, joined or axis), *results)


def tile_width(shape: tuple[int, ...], axis: int, size: int, align: int) -> int:
    """How much of `axis` makes a tile of about `size` values. If it can, it divides the axis."""
    length = shape[axis]
    line = max(math.prod(shape) // max(length, 1), 1)
    most = -(-max(size // line, _NARROWEST_TILE) // align) * align
    widths = range(most, most // 2, -align)
    return min(next((n for n in widths if length % n == 0 and n % 8 == 0), most), length)


def by_tiles(function: Callable[[Any, Any], Any], x: Any, parts: Any, axis: int, align: int) -> Any:
    """Join `function(tile, parts)` along the last axis, for tiles cut from `axis` of `x`.

    The results and `parts` have an entry along their last axis for each `align` entries of `axis`.
    """
    first = jax.tree.leaves(x)[0]
    length, width = first.shape[axis], tile_width(first.shape, axis, _TILE_SIZE, align)
    if length < 2 * width or any(spec_of(first)):
        return function(x, parts)

    def run(start: Any, size: int) -> Any:
        def own(part: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(part, start // align, -(-size // align), -1)

        tile = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size, axis), x)
        return function(tile, jax.tree.map(own, parts))

    whole, rest = divmod(length, width)
    stacked = lax.map(lambda start: run(start, width), width * jnp.arange(whole))
    joined = jax.tree.map(lambda a: merge_axes(jnp.moveaxis(a, 0, -2), -1), stacked)
    if not rest:
        return joined
    return jax.tree.map(lambda *a: jnp.concatenate(a, -1), joined, run(whole * width, rest))
