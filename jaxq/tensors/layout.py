"""How a tensor's codes lie in memory.

Each group has 16-bit words of its own. They run along the packed axis, and the last axis is left
unpacked so that it can fill vector lanes. For a `[K, N]` int4 weight in groups of 32:

    words [K / 4, N]
    scale [K / 32, N]

A group is made of blocks of up to 32 codes. A block's codes are dealt out to its words in turn, so
word i of an int4 block holds codes i, i + 8, i + 16 and i + 24, low bits first. One mask over the
block's words then gives consecutive codes, as tensor cores need them. Codes of 3, 5, 6 or 7 bits
straddle words, and form one bit stream instead (see `packing`).

A field is a code as it is stored: an integer's distance from the lowest code, or a float's bits.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.codes.formats import Format
from jaxq.codes.packing import merge_axes, regroup, resize, split_axis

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
    def tensor_axis(self) -> int:
        """The grouped axis in the tensor's own orientation."""
        return -1 if self.swapped else self.axis

    @property
    def column_axis(self) -> int:
        """The axis of the tensor that is stored last."""
        return -2 if self.swapped else -1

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

    @property
    def blocks(self) -> int:
        return self.groups * self.group_blocks

    @property
    def streams(self) -> int:
        """How many bit streams a block's codes are dealt out to."""
        bits = self.format.bits
        return 1 if self.word_bits % bits else self.block_size * bits // self.word_bits

    def locate(self, index: Any) -> tuple[Any, Any]:
        """The word and the bit at which code `index` of a group starts."""
        turn, stream = divmod(index, self.streams)
        word, bit = divmod(turn * self.format.bits, self.word_bits)
        return word * self.streams + stream, bit

    def swap(self, x: jax.Array) -> jax.Array:
        """Turn an array from the tensor's orientation to the stored one, or back."""
        return x.mT if self.swapped else x

    def split(self, x: jax.Array, axis: int) -> jax.Array:
        """Split `axis` into groups and their members, padding the last group with zeros."""
        x = resize(x, self.groups * self.group_size, axis)
        return split_axis(x, self.groups, self.group_size, axis)

    def merge(self, x: jax.Array, axis: int | None = None) -> jax.Array:
        """Undo `split`, by default on the packed axis."""
        axis = axis or self.axis
        return resize(merge_axes(x, axis), self.length, axis)

    def pack(self, fields: jax.Array) -> jax.Array:
        """Fields, split into groups in the tensor's orientation, as stored words.

        They are packed as they lie, since transposing words costs far less than transposing values.
        """
        axis, bits = self.tensor_axis, self.format.bits
        if self.word_bits % bits or bits == 1 or self.padded_group_size > self.group_size:
            # XLA would not fuse these into their words, and a byte each is the smallest temporary.
            fields = lax.optimization_barrier(fields.astype(jnp.uint8))
        fields = resize(fields, self.padded_group_size, axis)
        if self.word_bits % bits:
            words = self._straddle(fields, axis)
        else:
            words = self._regroup(fields, bits, self.word_bits, axis)
        # XLA:CPU leaves the loop scalar if a reshape or a transpose is fused behind it.
        words = lax.optimization_barrier(words.astype(jnp.dtype(f"uint{self.word_bits}")))
        return merge_axes(jnp.moveaxis(words, -3, -1) if self.swapped else words, self.axis)

    def unpack(self, words: jax.Array) -> jax.Array:
        """Words as int32 fields, split into groups."""
        words = split_axis(words, self.groups, self.group_words, self.axis)
        fields = self._regroup(words, self.word_bits, self.format.bits, self.axis)
        return resize(fields, self.group_size, self.axis)

    def unpack_oriented(self, words: jax.Array) -> jax.Array:
        """Undo `pack`: words as int32 fields, split into groups in the tensor's orientation."""
        if not self.swapped:
            return self.unpack(words)
        words = split_axis(words, self.groups, self.group_words, self.axis)
        words = lax.optimization_barrier(jnp.moveaxis(words, -1, -3))
        return resize(
            self._regroup(words, self.word_bits, self.format.bits, -1), self.group_size, -1
        )

    def take(self, words: jax.Array, groups: Any, members: jax.Array) -> jax.Array:
        """The int32 fields at pairs of `groups` and `members`, along the packed axis."""
        word, bit = self.locate(members)
        word += groups * self.group_words

        def lines(indices: jax.Array) -> jax.Array:
            return jnp.take(words, indices, self.axis, mode="clip").astype(jnp.uint16)

        low = lines(word)
        shift = lax.broadcast_in_dim(bit.astype(jnp.uint16), low.shape, [low.ndim + self.axis])
        fields = low >> shift
        if self.word_bits % self.format.bits:
            fields |= lines(word + 1) << 1 << self.word_bits - 1 - shift
        return (fields & (1 << self.format.bits) - 1).astype(jnp.int32)

    def _regroup(self, x: jax.Array, old_bits: int, new_bits: int, axis: int) -> jax.Array:
        turns = x.shape[axis] // self.streams
        x = split_axis(x, turns, self.streams, axis)
        return merge_axes(
            regroup(x, old_bits, new_bits, turns * old_bits // new_bits, axis - 1), axis
        )

    def _straddle(self, fields: jax.Array, axis: int) -> jax.Array:
        """Pack one bit stream. Unlike `regroup`, each word reads only the fields that it holds."""
        bits, word_bits = self.format.bits, self.word_bits
        period = math.lcm(bits, word_bits) // bits
        fields = split_axis(fields, self.padded_group_size // period, period, axis)

        def part(index: int, start: int) -> jax.Array:
            field = lax.index_in_dim(fields, index, axis).astype(jnp.uint16)
            return (
                field << index * bits - start
                if index * bits > start
                else field >> start - index * bits
            )

        def word(start: int) -> jax.Array:
            held = range(start // bits, (start + word_bits - 1) // bits + 1)
            return functools.reduce(jnp.bitwise_or, (part(index, start) for index in held))

        words = [word(start) for start in range(0, period * bits, word_bits)]
        return merge_axes(jnp.concatenate(words, axis), axis)
