"""How a tensor's codes lie in memory.

Each group is a bit stream of its own (see `packing`) in 16-bit words, so no word spans two
groups. The words run along the packed axis, and the last axis is left unpacked so that it can
fill vector lanes. For a `[K, N]` int4 weight in groups of 32:

    words [K / 4, N]    words[i, n] holds rows 4i to 4i + 3 of column n, the first in its low bits
    scale [K / 32, N]

A field is a code as it is stored: an integer's distance from the lowest code, or a float's bits.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxq.formats import Format
from jaxq.packing import merge_axes, regroup, resize, split_axis

_BLOCK = 32


@dataclasses.dataclass(frozen=True)
class Layout:
    """The static part of a tensor's storage.

    Attributes:
        length: The true length of the grouped axis.
        axis: The packed axis of the stored arrays. It is negative, so that `vmap` and `scan` can
            add and drop leading axes.
        swapped: Whether the last two axes are stored the other way round, which keeps a
            `[out, in]` weight in the same form as an `[in, out]` one.
    """

    format: Format
    length: int
    group_size: int
    axis: int
    swapped: bool

    @classmethod
    def for_shape(
        cls, shape: tuple[int, ...], format: Format, axis: int, group_size: int
    ) -> "Layout":
        """The layout for groups along the negative `axis` of `shape`."""
        swapped = axis == -1 and len(shape) > 1
        length = shape[axis]
        return cls(format, length, max(min(group_size, length), 1), axis - swapped, swapped)

    @property
    def groups(self) -> int:
        return -(-self.length // self.group_size)

    @property
    def word_bits(self) -> int:
        """Short groups use bytes, which waste less on padding."""
        return 16 if self.group_size >= 16 and self.group_size * self.format.bits > 16 else 8

    @property
    def padded_group_size(self) -> int:
        """The codes stored for each group: whole words, and for a long group whole blocks.

        A group takes two words or more. Words and scales then differ in length, so that mapping
        over the packed axis is an error and cannot pass for something else.
        """
        bits = self.format.bits
        multiple = _BLOCK if self.group_size > 256 else math.lcm(bits, self.word_bits) // bits
        return -(-max(self.group_size, self.word_bits // bits + 1) // multiple) * multiple

    @property
    def group_words(self) -> int:
        return self.padded_group_size * self.format.bits // self.word_bits

    @property
    def block_size(self) -> int:
        """The codes that a kernel takes at once: whole words of one group, 32 codes at most."""
        sizes = range(_BLOCK, 0, -1)
        padded, bits = self.padded_group_size, self.format.bits
        return next(n for n in sizes if padded % n == 0 and n * bits % self.word_bits == 0)

    @property
    def group_blocks(self) -> int:
        return self.padded_group_size // self.block_size

    def swap(self, x: jax.Array) -> jax.Array:
        """Turn an array from the tensor's orientation to the stored one, or back."""
        return x.mT if self.swapped else x

    def split(self, x: jax.Array, axis: int) -> jax.Array:
        """Split `axis` into groups and their members, padding the last group with zeros."""
        x = resize(x, self.groups * self.group_size, axis)
        return split_axis(x, self.groups, self.group_size, axis)

    def merge(self, x: jax.Array) -> jax.Array:
        """Undo `split` on the packed axis."""
        return resize(merge_axes(x, self.axis), self.length, self.axis)

    def pack(self, fields: jax.Array) -> jax.Array:
        """Fields, split into groups, as words."""
        words = regroup(fields, self.format.bits, self.word_bits, self.group_words, self.axis)
        return merge_axes(words, self.axis).astype(jnp.dtype(f"uint{self.word_bits}"))

    def unpack(self, words: jax.Array) -> jax.Array:
        """Words as int32 fields, split into groups."""
        words = split_axis(words, self.groups, self.group_words, self.axis)
        return regroup(words, self.word_bits, self.format.bits, self.group_size, self.axis)

    def take(self, words: jax.Array, indices: jax.Array) -> jax.Array:
        """The int32 fields at `indices` along the packed axis."""
        start = indices % self.group_size * self.format.bits
        first = indices // self.group_size * self.group_words + start // self.word_bits
        low, high = (
            jnp.take(words, first + step, self.axis, mode="clip").astype(jnp.int32)
            for step in (0, 1)
        )
        shift = (start % self.word_bits).astype(jnp.int32).reshape(-1, *[1] * (-self.axis - 1))
        return (low | high << self.word_bits) >> shift & (1 << self.format.bits) - 1
