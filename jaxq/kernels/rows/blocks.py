"""What the row kernels share: a block of codes, unrolled into one loop along N.

Inside a loop, arrays have the axes `[block, member, row, column]`, with size 1 where they
broadcast. Activations are prepared as `[member, row * block]`, which makes long loops too.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.kernels.fields import split_blocks
from jaxq.kernels.loops import in_order, own_loop
from jaxq.kernels.sums import add, largest_divisor, sum_leading
from jaxq.tensors.grid import Grid
from jaxq.tensors.layout import Layout
from jaxq.tensors.tensor import QuantizedTensor, plain_grid


@dataclasses.dataclass(frozen=True)
class _HalfBlocks(Layout):
    block_size = 16


def halved(q: QuantizedTensor) -> QuantizedTensor:
    """`q` with each block of 16 words read as two of 8. That reorders its members."""
    layout, size = q.layout, q.layout.padded_group_size
    halves = _HalfBlocks(layout.format, layout.groups * size, size, layout.axis, layout.swapped)
    return dataclasses.replace(q, layout=halves)


def in_half_blocks(x: jax.Array, q: QuantizedTensor) -> tuple[jax.Array, QuantizedTensor]:
    """The operands of the same product, for `halved(q)`."""
    members = split_blocks(x, q.layout).reshape(len(x), -1, 2, 2, 8).swapaxes(2, 3)
    return members.reshape(len(x), -1), halved(q)


def by_member(x: jax.Array, layout: Layout) -> jax.Array:
    """`[M, K]` as `[member, M * block]`."""
    return in_order(split_blocks(x, layout).reshape(-1, layout.block_size).T)


def mean_magnitude(members: jax.Array) -> jax.Array:
    """Each block's mean of `abs(x)`, keeping the axis."""
    return add([jnp.abs(member) * np.float32(1 / len(members)) for member in members])[None]


def mix(members: jax.Array, indices: Sequence[int], factors: Any) -> jax.Array:
    """`members[indices]`, each times its factor."""
    return members[np.array(indices)] * np.array(factors, members.dtype)[:, None]


def for_loop(members: jax.Array, layout: Layout) -> jax.Array:
    """`[member, M * block]` as `[block, member, row, 1]`."""
    return jnp.moveaxis(members.reshape(len(members), -1, layout.blocks, 1), 2, 0)


def block_words(q: QuantizedTensor) -> jax.Array:
    return q.words.reshape(q.layout.blocks, -1, 1, q.words.shape[-1])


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


def _spans(layout: Layout, most: int) -> tuple[int, int]:
    """How many runs one partial sum covers, and how many blocks of one group make a run."""
    inner = largest_divisor(layout.group_blocks, most)
    return largest_divisor(layout.blocks // inner, most // inner), inner


def row_bytes(q: QuantizedTensor, span: int) -> int:
    """The temporary memory of `sum_groups` for each row of x, and of preparing that row."""
    return 5 * q.shape[-1] * q.layout.blocks // math.prod(_spans(q.layout, span)) + 16 * q.shape[0]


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
    outer, inner = _spans(layout, span)

    def pick(tree: Any, index: int, count: int) -> Any:
        # Without a reshape in between, XLA merges these slices with those of the members.
        return jax.tree.map(
            lambda x: lax.index_in_dim(x.reshape(-1, count, *x.shape[1:]), index, 1), tree
        )

    def for_each_run(part: jax.Array) -> jax.Array:
        return jnp.repeat(part, layout.group_blocks // inner, 0)[:, None, None]

    def partial_sums(q: QuantizedTensor, *inputs: Any) -> jax.Array:
        arrays, grid = arrange(q, *inputs), jax.tree.map(for_each_run, plain_grid(q))
        each = [pick(arrays, index, outer * inner) for index in range(outer * inner)]
        runs = (each[start : start + inner] for start in range(0, len(each), inner))
        return add([term(run, pick(grid, index, outer)) for index, run in enumerate(runs)])

    partial = own_loop(partial_sums, q, *inputs)
    return sum_leading(partial.reshape(-1, *partial.shape[-2:]))
