"""What the kernels for a few rows share: a block of codes, unrolled into one loop along N.

XLA never fuses unpacking into a dot, and leaves a fused reduction scalar. It does vectorize an
elementwise expression. So each block is unrolled in Python into one partial sum, and the partial
sums are added afterwards.

Inside a loop, arrays have the axes `[group, block, member, row, column]`, with size 1 where they
broadcast. Activations are prepared as `[member, row, group, block]`, which makes long loops too.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.formats import Format
from jaxq.grid import Grid
from jaxq.kernels.loops import own_loop
from jaxq.layout import Layout
from jaxq.packing import resize, split_axis
from jaxq.tensor import QuantizedTensor, plain_grid

Combine = Callable[[jax.Array, jax.Array], jax.Array]

# The most slices that one loop reads from an array. From 16 on, XLA stops fusing their producer.
STREAMS = 15
# Short chains of additions overlap better than long ones.
_CHAIN = 4


class Piece(NamedTuple):
    """Bits `bit` to `bit + width` of a word, which are a member's field from bit `shift` up."""

    word: int
    bit: int
    width: int
    member: int
    shift: int


def middle_field(format: Format) -> int:
    return 1 << format.bits - 1


def centred_ladder(format: Format) -> tuple[int, int]:
    """The value of the middle field, and the distance from one value to the next."""
    assert format.ladder is not None
    first, rung = format.ladder
    return first + rung * middle_field(format), rung


def pieces(layout: Layout) -> list[Piece]:
    """A block's fields in the order of memory. One that straddles two words makes two pieces."""
    found, bits = [], layout.format.bits
    for member in range(layout.block_size):
        word, bit = layout.locate(member)
        width = min(bits, layout.word_bits - bit)
        found.append(Piece(word, bit, width, member, 0))
        if width < bits:
            found.append(Piece(word + 1, 0, bits - width, member, width))
    return sorted(found)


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


def split_blocks(x: jax.Array, layout: Layout) -> jax.Array:
    """`[M, K]` as `[M, group, block, member]`, with zeros where the weights are padded."""
    groups = resize(layout.split(x, -1), layout.padded_group_size, -1)
    return split_axis(groups, layout.group_blocks, layout.block_size, -1)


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


def aligned(words: list[jax.Array], layout: Layout, bit: int) -> list[jax.Array]:
    """Each member's field, moved to start at `bit`. Its neighbours' bits are still around it."""
    parts: list[list[jax.Array]] = [[] for _ in range(layout.block_size)]
    for piece in pieces(layout):
        word, left = words[piece.word], bit + piece.shift - piece.bit
        parts[piece.member].append(word << left if left >= 0 else word >> -left)
    return [functools.reduce(operator.or_, part) for part in parts]


def fold(combine: Combine, terms: Sequence[jax.Array]) -> jax.Array:
    chains = (terms[start : start + _CHAIN] for start in range(0, len(terms), _CHAIN))
    return functools.reduce(combine, (functools.reduce(combine, chain) for chain in chains))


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


def spans(shape: Sequence[int], most: int) -> tuple[int, int]:
    """How many groups, and blocks of each, one partial sum covers: `most` blocks at most."""

    def divisor(size: int, limit: int) -> int:
        return next(n for n in range(limit, 0, -1) if size % n == 0)

    inner = divisor(shape[1], most)
    return divisor(shape[0], most // inner), inner


def row_bytes(q: QuantizedTensor, span: int) -> int:
    """The temporary memory of `sum_groups` for each row of x, and of preparing that row."""
    shape = q.layout.groups, q.layout.group_blocks
    return 5 * q.shape[-1] * math.prod(shape) // math.prod(spans(shape, span)) + 16 * q.shape[0]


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
    outer, inner = spans((layout.groups, layout.group_blocks), span)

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


def fold_leading(combine: Combine, x: jax.Array) -> jax.Array:
    """Reduce the first axis of `x`, in vector loops."""
    if len(x) <= STREAMS:
        return fold(combine, list(x))
    count, _ = spans((len(x), 1), STREAMS)
    if count < 4:  # Taking the odd ones out last beats many short steps.
        whole = len(x) // 8 * 8
        return fold(combine, [fold_leading(combine, x[:whole]), *x[whole:]])

    def each_run(runs: jax.Array) -> jax.Array:
        return fold(combine, [runs[:, index : index + 1] for index in range(count)])

    return fold_leading(combine, own_loop(each_run, x.reshape(-1, count, *x.shape[1:])).squeeze(1))


add = functools.partial(fold, operator.add)
sum_leading = functools.partial(fold_leading, operator.add)
