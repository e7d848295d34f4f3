"""ggml's block types, as codes and scales.

A reader gets the fields of some blocks, each `[..., block, byte, row]`, and gives
`[..., block, n, row]`. With the tensor's rows innermost, XLA vectorizes all of it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxq.codes.packing import regroup
from jaxq.files.packed import to_words, with_scales
from jaxq.files.strips import by_strips
from jaxq.quantization.planning import make_plan
from jaxq.tensors.tensor import QuantizedTensor

Array = jax.Array


class BlockType(NamedTuple):
    """`fields` are the sizes in bytes of the arguments of `read`, in the order of the file."""

    format: str
    group_size: int
    fields: tuple[int, ...]
    read: Callable[..., dict[str, Any]]
    scale_format: str | None = None
    zero_point: int | None = None

    @property
    def length(self) -> int:
        """The values in a block."""
        return 256 if self.scale_format else self.group_size


def _half(field: Array) -> Array:
    low, high = jnp.split(field.astype(jnp.uint16), 2, -2)
    return (low | high << 8).view(jnp.float16)


def _planes(field: Array, bits: int, width: int | None = None) -> Array:
    """Each run of `width` bytes holds its first codes in the low bits, and the next ones above."""
    *blocks, size, rows = field.shape
    runs = field.reshape(*blocks, -1, 1, width or size, rows)
    shifts = np.arange(0, 8, bits, dtype=np.uint8).reshape([1] * (runs.ndim - 3) + [-1, 1, 1])
    return (runs >> shifts & (1 << bits) - 1).reshape(*blocks, -1, rows).astype(jnp.int8)


def _five_bits(high: Array, low: Array) -> Array:
    return _planes(low, 4) | _planes(high, 1, 1) << 4


def _k_scales(d: Array, least: Array, packed: Array) -> dict[str, Array]:
    """Eight 6-bit scales and offsets. The last four have their high bits among the first four."""
    scales, offsets, rest = jnp.split(packed, 3, -2)
    return {
        "scale": jnp.concatenate([scales & 63, rest & 15 | scales >> 6 << 4], -2),
        "offset": jnp.concatenate([offsets & 63, rest >> 4 | offsets >> 6 << 4], -2),
        "super_scale": _half(d),
        "super_offset": -_half(least),
    }


def _q2_k(scales: Array, codes: Array, d: Array, least: Array) -> dict[str, Array]:
    above = {"super_scale": _half(d), "super_offset": -_half(least)}
    return {"codes": _planes(codes, 2, 32), "scale": scales & 15, "offset": scales >> 4, **above}


def _q3_k(high: Array, low: Array, scales: Array, d: Array) -> dict[str, Array]:
    return {
        "codes": (_planes(low, 2, 32) | _planes(high, 1) << 2) - 4,
        "scale": (_planes(scales[..., :8, :], 4) | _planes(scales[..., 8:, :], 2) << 4) - 32,
        "super_scale": _half(d),
    }


def _q4_k(d: Array, least: Array, scales: Array, codes: Array) -> dict[str, Array]:
    return {"codes": _planes(codes, 4, 32), **_k_scales(d, least, scales)}


def _q5_k(d: Array, least: Array, scales: Array, high: Array, low: Array) -> dict[str, Array]:
    return {"codes": _planes(low, 4, 32) | _planes(high, 1) << 4, **_k_scales(d, least, scales)}


def _q6_k(low: Array, high: Array, scales: Array, d: Array) -> dict[str, Array]:
    codes = (_planes(low, 4, 64) | _planes(high, 2, 32) << 4) - 32
    return {"codes": codes, "scale": scales.view(jnp.int8), "super_scale": _half(d)}


def _iq4_xs(d: Array, high: Array, low: Array, codes: Array) -> dict[str, Array]:
    scale = (_planes(low, 4, 1) | _planes(high, 2, 1) << 4) - 32
    return {"codes": _planes(codes, 4, 16), "scale": scale, "super_scale": _half(d)}


def _tq1_0(first: Array, second: Array, last: Array, d: Array) -> dict[str, Array]:
    """A byte is a base-3 fraction, whose digits come to the top as it is multiplied by 3."""
    fields = ((first, 5), (second, 5), (last, 4))
    turned = [field * np.uint8(3**digit) for field, digits in fields for digit in range(digits)]
    return {
        "codes": (jnp.concatenate(turned, -2).astype(jnp.int16) * 3 >> 8) - 1,
        "scale": _half(d),
    }


def _plain(codes: Array, d: Array, offset: Array | None = None) -> dict[str, Any]:
    return {"codes": codes, "scale": _half(d), "offset": None if offset is None else _half(offset)}


BLOCK_TYPES = {
    "Q4_0": BlockType("int4", 32, (2, 16), lambda d, q: _plain(_planes(q, 4) - 8, d)),
    "Q4_1": BlockType("uint4", 32, (2, 2, 16), lambda d, m, q: _plain(_planes(q, 4), d, m)),
    "Q5_0": BlockType("int5", 32, (2, 4, 16), lambda d, *q: _plain(_five_bits(*q) - 16, d)),
    "Q5_1": BlockType("uint5", 32, (2, 2, 4, 16), lambda d, m, *q: _plain(_five_bits(*q), d, m)),
    "Q8_0": BlockType("int8", 32, (2, 32), lambda d, q: _plain(q.view(jnp.int8), d)),
    "Q2_K": BlockType("uint2", 16, (16, 64, 2, 2), _q2_k, "uint4"),
    "Q3_K": BlockType("int3", 16, (32, 64, 12, 2), _q3_k, "int6"),
    "Q4_K": BlockType("uint4", 32, (2, 2, 12, 128), _q4_k, "uint6"),
    "Q5_K": BlockType("uint5", 32, (2, 2, 12, 32, 128), _q5_k, "uint6"),
    "Q6_K": BlockType("int6", 16, (128, 64, 16, 2), _q6_k, "int8"),
    "IQ4_NL": BlockType("iq4_nl", 32, (2, 16), lambda d, q: _plain(_planes(q, 4), d)),
    "IQ4_XS": BlockType("iq4_nl", 32, (2, 2, 4, 128), _iq4_xs, "int6"),
    "MXFP4": BlockType("mxfp4", 32, (1, 16), lambda e, q: {"codes": _planes(q, 4), "scale": e}),
    "TQ1_0": BlockType("ternary", 256, (32, 16, 4, 2), _tq1_0),
    # Its fourth code means 2, which `ternary` lacks.
    "TQ2_0": BlockType(
        "uint2", 256, (64, 2), lambda q, d: _plain(_planes(q, 2, 32), d), zero_point=1
    ),
}


def from_blocks(data: ArrayLike, name: str) -> QuantizedTensor:
    """`[..., bytes]` of one of the `BLOCK_TYPES`, as a tensor with groups along its last axis."""
    rows = np.ascontiguousarray(np.atleast_2d(data))

    def convert(strip: Any, _: int) -> QuantizedTensor:
        # A step of its own, or XLA would fuse it away.
        return _from_columns(jax.device_put(strip).mT, name, np.ndim(data) == 1)

    words = rows.view(f"u{math.gcd(rows.shape[-1], 4)}")  # They transpose faster than bytes.
    return by_strips(convert, words, -2, rows.shape[-2])


@functools.partial(jax.jit, static_argnums=(1, 2))
def _from_columns(words: Array, name: str, is_vector: bool) -> QuantizedTensor:
    kind, (*stack, size, rows) = BLOCK_TYPES[name], words.shape
    data = regroup(words, 8 * words.itemsize, 8, size * words.itemsize, -2).astype(jnp.uint8)
    blocks = data.reshape(*stack, -1, sum(kind.fields), rows)
    parts = kind.read(*jnp.split(blocks, np.cumsum(kind.fields[:-1]), -2))
    shape = (-1,) if is_vector else (*stack, -1, rows)
    get = jax.tree.map(lambda part: part.reshape(shape), parts).get
    given = get("scale"), kind.zero_point, get("offset")
    above = get("super_scale"), get("super_offset")
    run = kind.length if kind.scale_format else None
    codes, size = get("codes"), kind.group_size
    plan = make_plan(codes.shape, kind.format, None, size, kind.scale_format, run, given, above[0])
    lowest, _ = plan.layout.format.ladder or (0, 1)
    packed, _ = to_words(codes.astype(jnp.int32) - lowest, plan.layout)
    q, _ = with_scales(packed, codes.shape, plan, given, above)
    return q if is_vector else q.mT
