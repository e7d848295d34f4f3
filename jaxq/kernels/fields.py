"""A block's fields as kernels see them: where they lie in its words, and what they mean."""

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxq.codes.formats import Format
from jaxq.codes.packing import resize, split_axis
from jaxq.tensors.layout import Layout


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


def high_half(a: jax.Array, b: jax.Array) -> jax.Array:
    """Of int16 `a * b`. `lax.mulhi` is no faster, and fails under `shard_map` in JAX 0.10."""
    return (a.astype(jnp.int32) * b.astype(jnp.int32) >> 16).astype(jnp.int16)


def split_blocks(x: jax.Array, layout: Layout) -> jax.Array:
    """`[M, K]` as `[M, group, block, member]`, with zeros where the weights are padded."""
    groups = resize(layout.split(x, -1), layout.padded_group_size, -1)
    return split_axis(groups, layout.group_blocks, layout.block_size, -1)


def merge_blocks(x: jax.Array, layout: Layout) -> jax.Array:
    """From `[M, padded K]`, as `split_blocks` pads it, to `[M, K]`."""
    grouped = split_axis(x, layout.groups, layout.padded_group_size, -1)
    return layout.merge(grouped[..., : layout.group_size], -1)


def find_pieces(layout: Layout) -> list[Piece]:
    """A block's fields in the order of memory. One that straddles two words makes two pieces."""
    found, bits = [], layout.format.bits
    for member in range(layout.block_size):
        word, bit = layout.locate(member)
        width = min(bits, layout.word_bits - bit)
        found.append(Piece(word, bit, width, member, 0))
        if width < bits:
            found.append(Piece(word + 1, 0, bits - width, member, width))
    return sorted(found)


def aligned(words: list[jax.Array], layout: Layout, bit: int) -> list[jax.Array]:
    """Each member's field, moved to start at `bit`. Its neighbours' bits are still around it."""
    parts: list[list[jax.Array]] = [[] for _ in range(layout.block_size)]
    for piece in find_pieces(layout):
        word, left = words[piece.word], bit + piece.shift - piece.bit
        parts[piece.member].append(word << left if left >= 0 else word >> -left)
    return [functools.reduce(operator.or_, part) for part in parts]
