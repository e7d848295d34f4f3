"""What the row kernels share: a block of codes, unrolled into one loop along N.

Inside a loop, arrays have the axes `[group, block, member, row, column]`, with size 1 where they
broadcast. Activations are prepared as `[member, row * group * block]`, which makes long loops too.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.grid import Grid
from jaxq.kernels.fields import split_blocks
from jaxq.kernels.loops import own_loop
from jaxq.kernels.sums import add, largest_divisor, sum_leading
from jaxq.layout import Layout
from jaxq.tensor import QuantizedTensor, plain_grid


@dataclasses.dataclass(frozen=True)
class _HalfBlocks(Layout):
    block_size = 16


def in_half_blocks(x: jax.Array, q: QuantizedTensor) -> tuple[jax.Array, QuantizedTensor]:
    """The same product, with each block of 16 words read as two of 8. That reorders its members."""
    layout = q.layout
    halves = split_blocks(x, layout).reshape(len(x), -1, 2, 2, 8).swapaxes(2, 3)
    size = layout.padded_group_size
    halved = _HalfBlocks(layout.format, layout.groups * size, size, layout.axis, layout.swapped)
    return halves.reshape(len(x), -1), dataclasses.replace(q, layout=halved)


def by_member(x: jax.Array, layout: Layout) -> jax.Array:
    """`[M, K]` as `[member, M * group * block]`."""
    blocks = split_blocks(x, layout).reshape(-1, layout.block_size)
    # While the array is flat, XLA cannot undo the transpose by its choice of layout.
    return lax.optimization_barrier(blocks.T.ravel()).reshape(layout.block_size, -1)


def mean_magnitude(members: jax.Array) -> jax.Array:
    """Each block's mean of `abs(x)`, keeping the axis."""
    return add([jnp.abs(member) * np.float32(1 / len(members)) for member in members])[None]


def mix(members: jax.Array, indices: Sequence[int], factors: Any) -> jax.Array:
    """`members[indices]`, each times its factor."""
    return members[np.array(indices)] * np.array(factors, members.dtype)[:, None]


def for_loop(members: jax.Array, layout: Layout) -> jax.Array:
    """`[member, M * group * block]` as `[group, block, member, row, 1]`."""
    split = members.reshape(len(members), -1, layout.groups, layout.group_blocks, 1)
    return split.transpose(2, 3, 0, 1, 4)


def block_words(q: QuantizedTensor) -> jax.Array:
    layout = q.layout
    return q.words.reshape(layout.groups, layout.group_blocks, -1, 1, q.words.shape[-1])


def unstack(x: jax.Array) -> list[jax.Array]:
    """The slices of `x` along the member axis."""
    return [lax.index_in_dim(x, index, x.ndim - 3) for index in range(x.shape[-3])]


def each_word(words: jax.Array, per_row: jax.Array, dtype: Any) -> list[jax.Array]:
    """A block's words, each already broadcast over the rows that `per_row` has.

    XLA would broadcast them last. Each mask and shift would then count as read from many places,
    and be left out of the loop as a run-time value. LLVM sees through this zero, and XLA does not.
    """
    each = [word.astype(dtype) for word in unstack(words)]
    zero = ((each[0] | per_row.astype(dtype)) & 1) >> 1
    return [word | zero for word in each]


def join(rows: Sequence[jax.Array]) -> jax.Array:
    """One or two rows as one array.

    XLA gives a loop a single result. A complex one serves two rows, which then share the decoding.
    """
    return lax.complex(*rows) if len(rows) == 2 else rows[0]


def scale_sums(totals: jax.Array, sums: jax.Array, base: Any, grid: Grid) -> jax.Array:
    """From sums of `x * (value - base)` and of `x`, to sums of `x * weight`."""
    if grid.zero_point is not None:
        totals += (base - grid.zero_point) * sums
    elif not isinstance(base, int) or base != 0:
        totals += base * sums
    totals *= grid.scale
    return totals if grid.offset is None else totals + grid.offset * sums


def _spans(shape: Sequence[int], most: int) -> tuple[int, int]:
    """How many groups, and blocks of each, one partial sum covers: `most` blocks at most."""
    inner = largest_divisor(shape[1], most)
    return largest_divisor(shape[0], most // inner), inner


def row_bytes(q: QuantizedTensor, span: int) -> int:
    """The temporary memory of `sum_groups` for each row of x, and of preparing that row."""
    shape = q.layout.groups, q.layout.group_blocks
    return 5 * q.shape[-1] * math.prod(shape) // math.prod(_spans(shape, span)) + 16 * q.shape[0]


def sum_groups(
    term: Callable[[list[Any], Grid], jax.Array],
    arrange: Callable[..., Any],
    inputs: tuple[Any, ...],
    q: QuantizedTensor,
    span: int,
) -> jax.Array:
    """Add up `term(blocks, grid)` over runs of blocks of one group, `span` blocks to a loop step.

    `arrange(q, *inputs)` gives the arrays that have an entry for each block. It becomes part of
    the loop, as does the decoding of the scales.
    """
    layout = q.layout
    outer, inner = _spans((layout.groups, layout.group_blocks), span)

    def pick(x: jax.Array, group: int, block: int) -> jax.Array:
        blocks = min(inner, x.shape[1])
        split = x.reshape(-1, outer, x.shape[1] // blocks, blocks, *x.shape[2:])
        # Without a reshape in between, XLA merges these slices with those of the members.
        return lax.index_in_dim(lax.index_in_dim(split, group, 1), block, 3)

    def partial_sums(q: QuantizedTensor, *inputs: Any) -> jax.Array:
        arrays = arrange(q, *inputs)
        grid = jax.tree.map(lambda part: part[:, None, None, None], plain_grid(q))

        def picked(tree: Any, group: int, block: int) -> Any:
            return jax.tree.map(lambda x: pick(x, group, block), tree)

        return add(
            [
                term([picked(arrays, group, i) for i in range(inner)], picked(grid, group, 0))
                for group in range(outer)
            ]
        )

    partial = own_loop(partial_sums, q, *inputs)
    return sum_leading(partial.reshape(-1, *partial.shape[-2:]))
