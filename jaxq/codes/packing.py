"""Codes of 1 to 8 bits as one bit stream, low bits first.

Code i takes bits `i * bits` to `(i + 1) * bits - 1` of the stream, and may straddle two words:

    bit      7 6 5 4 3 2 1 0      7 6 5 4 3 2 1 0
    4 bits   [  c1 ] [  c0 ]      [  c3 ] [  c2 ]
    3 bits   c2] [c1 ] [c0 ]      ] [c4 ] [c3 ] [
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxq.codes import checks
from jaxq.codes.formats import Format, FormatLike, get_element


def pack(codes: ArrayLike, format: FormatLike, offset_binary: bool = False) -> jax.Array:
    """Pack integer `codes` along the last axis into uint8. Codes out of range saturate.

    Signed codes are two's complement, or with `offset_binary` their distance from the lowest code
    (an int4 is code + 8). The last byte is padded with zero bits.

    >>> [hex(byte) for byte in pack(jnp.array([5, -3, 7, -8]), "int4").tolist()]
    ['0xd5', '0x87']
    """
    format = get_element(format)
    codes = checks.integer_array(codes, "codes", format)
    if codes.ndim == 0:
        raise ValueError("codes is a scalar, and has no axis to pack; reshape it to (1,)")
    if isinstance(codes, np.ndarray):
        codes = saturate(codes, format)  # JAX would narrow 64-bit codes by wrapping them.
    return _pack(codes, format, offset_binary)


def unpack(
    data: ArrayLike, format: FormatLike, count: int, offset_binary: bool = False
) -> jax.Array:
    """Return the first `count` codes along the last axis of `data`, as int8 if signed or uint8.

    >>> unpack(jnp.array([0xD5, 0x87]), "int4", 3).tolist()
    [5, -3, 7]
    """
    format, count = get_element(format), checks.integer(count, "count")
    data = checks.code_array(data, "data", get_element("uint8"))
    if data.ndim == 0:
        raise ValueError("data is a scalar, and has no axis to unpack; reshape it to (1,)")
    held = data.shape[-1] * 8 // format.bits
    if not 0 <= count <= held:
        raise ValueError(
            f"count={count} is out of range: {data.shape[-1]} bytes hold {held} {format.name} "
            f"codes; use 0 to {held}"
        )
    return _unpack(data, format, count, offset_binary)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _pack(codes: jax.Array, format: Format, offset_binary: bool) -> jax.Array:
    fields = codes_to_fields(saturate(codes, format), format)
    if not offset_binary:
        fields = fields - _zero_field(format) & (1 << format.bits) - 1
    size = -(-codes.shape[-1] * format.bits // 8)
    return regroup(fields, format.bits, 8, size, axis=-1).astype(jnp.uint8)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _unpack(data: jax.Array, format: Format, count: int, offset_binary: bool) -> jax.Array:
    fields = regroup(data, 8, format.bits, count, axis=-1)
    if not offset_binary:
        fields = fields + _zero_field(format) & (1 << format.bits) - 1
    return fields_to_codes(fields, format)


def _zero_field(format: Format) -> int:
    """The field of code 0, which two's complement stores as 0."""
    first, step = format.ladder or (0, 1)
    return -first // step


def saturate(codes: checks.AnyArray, format: Format) -> checks.AnyArray:
    """Clamp integer `codes` to the format's range, in their own dtype."""
    (low, high), limits = checks.code_range(format), np.iinfo(codes.dtype)
    return codes.clip(max(low, limits.min), min(high, limits.max))


def fields_to_codes(fields: jax.Array, format: Format) -> jax.Array:
    """Offset-binary bit fields as int8 or uint8 codes."""
    first, step = format.ladder or (0, 1)
    return (first + step * fields).astype(jnp.int8 if first else jnp.uint8)


def codes_to_fields(codes: ArrayLike, format: Format) -> jax.Array:
    """The int32 fields of `codes`. Where there is no code 0, it gives the field of 1."""
    first, step = format.ladder or (0, 1)
    raised = jnp.asarray(codes, jnp.int32) + (step - 1 - first)
    return raised if step == 1 else lax.div(raised, jnp.int32(step))


def regroup(fields: jax.Array, old_bits: int, new_bits: int, count: int, axis: int) -> jax.Array:
    """Cut a bit stream held in fields of `old_bits` into `count` int32 fields of `new_bits`.

    This packs and unpacks alike. `axis` is negative. Bits past the end of the stream are zero.
    """
    period = math.lcm(old_bits, new_bits)
    old_count, new_count = period // old_bits, period // new_bits
    periods = -(-count // new_count)
    fields = split_axis(resize(fields, periods * old_count, axis), periods, old_count, axis)
    shape = [1] * fields.ndim
    shape[axis] = new_count
    starts = new_bits * lax.iota(jnp.int32, new_count).reshape(shape)

    def moved(index: int) -> jax.Array:
        field = lax.index_in_dim(fields, index, axis).astype(jnp.int32)
        distance = index * old_bits - starts
        if index == 0:
            return field >> -distance
        # XLA defines a shift by 32 or more as 0, which drops the fields that do not overlap.
        return field << jnp.maximum(distance, 0) >> jnp.maximum(-distance, 0)

    stream = functools.reduce(jnp.bitwise_or, map(moved, range(old_count)))
    return resize(merge_axes(stream & (1 << new_bits) - 1, axis), count, axis)


def resize(x: jax.Array, size: int, axis: int) -> jax.Array:
    """Cut `axis` to `size`, or pad it with zeros."""
    if size <= x.shape[axis]:
        return x if size == x.shape[axis] else lax.slice_in_dim(x, 0, size, axis=axis)
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, padding)


def repeat(x: jax.Array, times: int, size: int, axis: int) -> jax.Array:
    """Repeat each entry along a negative `axis`, and cut it to `size`. One entry may broadcast."""
    if x.shape[axis] == 1:
        return x
    repeated = jnp.broadcast_to(
        jnp.expand_dims(x, axis), (*x.shape[:axis], x.shape[axis], times, *x.shape[axis:][1:])
    )
    return resize(merge_axes(repeated, axis), size, axis)


def in_runs(x: jax.Array, run: int, axis: int) -> jax.Array:
    """Split a negative `axis` into runs of one length, padding the last with zeros."""
    count = -(-x.shape[axis] // run)
    return split_axis(resize(x, count * run, axis), count, run, axis)


def split_axis(x: jax.Array, outer: int, inner: int, axis: int) -> jax.Array:
    """Split a negative `axis` in two. It then names the inner one."""
    return x.reshape(*x.shape[:axis], outer, inner, *x.shape[axis:][1:])


def merge_axes(x: jax.Array, axis: int) -> jax.Array:
    """Merge a negative `axis` with the one before it."""
    return lax.collapse(x, x.ndim + axis - 1, x.ndim + axis + 1)
