"""A tensor's bytes as ggml's blocks.

A writer undoes the reader of `files.ggml_blocks`. It gets `[..., block, n]`, and gives the fields.
"""

from collections.abc import Callable

import numpy as np

from jaxq.export.ggml_types import code_shift, spread, stored_scales
from jaxq.files.arrays import Array
from jaxq.files.ggml_blocks import BLOCK_TYPES
from jaxq.tensors.tensor import QuantizedTensor


def to_blocks(q: QuantizedTensor, name: str) -> Array:
    """`[..., bytes]` of the type that `block_type` chose."""
    kind = BLOCK_TYPES[name]
    parts = stored_scales(q, kind)
    assert parts is not None
    codes = np.asarray(q.codes).astype(np.int16)
    if (shift := code_shift(q, kind)).any():
        codes += spread(shift.astype(np.int16), q, q.layout.group_size, 1)
    blocks = {
        key: part.reshape(*q.shape[:-1], q.shape[-1] // kind.length, -1)
        for key, part in (parts | {"codes": codes}).items()
    }
    fields = [np.ascontiguousarray(field).view(np.uint8) for field in _WRITERS[name](**blocks)]
    return np.concatenate(fields, -1).reshape(*q.shape[:-1], -1)


def _planes(codes: Array, bits: int, width: int | None = None) -> Array:
    """The low `bits` of each code, with the first `width` codes in the low bits of a run."""
    fields = (codes & (1 << bits) - 1).astype(np.uint8)
    runs = fields.reshape(*codes.shape[:-1], -1, 8 // bits, width or codes.shape[-1] * bits // 8)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.bitwise_or.reduce(runs << shifts, -2).reshape(*codes.shape[:-1], -1)


def _five_bits(codes: Array) -> tuple[Array, Array]:
    return _planes(codes >> 4, 1, 1), _planes(codes, 4)


def _k_scales(scale: Array, offset: Array) -> Array:
    (scales, more_scales), (offsets, more_offsets) = (
        np.split(part.astype(np.uint8), 2, -1) for part in (scale, offset)
    )
    rest = more_scales & 15 | more_offsets << 4
    return np.concatenate(
        [scales | more_scales >> 4 << 6, offsets | more_offsets >> 4 << 6, rest], -1
    )


def _q2_k(codes: Array, scale: Array, offset: Array, d: Array, least: Array) -> tuple[Array, ...]:
    return (scale | offset << 4).astype(np.uint8), _planes(codes, 2, 32), d, least


def _q3_k(codes: Array, scale: Array, d: Array) -> tuple[Array, ...]:
    codes, scale = codes + 4, scale + 32
    scales = _planes(scale, 4), _planes(scale >> 4, 2)
    return _planes(codes >> 2, 1), _planes(codes, 2, 32), *scales, d


def _q4_k(codes: Array, scale: Array, offset: Array, d: Array, least: Array) -> tuple[Array, ...]:
    return d, least, _k_scales(scale, offset), _planes(codes, 4, 32)


def _q5_k(codes: Array, scale: Array, offset: Array, d: Array, least: Array) -> tuple[Array, ...]:
    return d, least, _k_scales(scale, offset), _planes(codes >> 4, 1), _planes(codes, 4, 32)


def _q6_k(codes: Array, scale: Array, d: Array) -> tuple[Array, ...]:
    return _planes(codes + 32, 4, 64), _planes(codes + 32 >> 4, 2, 32), scale.astype(np.int8), d


def _iq4_xs(codes: Array, scale: Array, d: Array) -> tuple[Array, ...]:
    return d, _planes(scale + 32 >> 4, 2, 1), _planes(scale + 32, 4, 1), _planes(codes, 4, 16)


def _tq1_0(codes: Array, scale: Array) -> tuple[Array, ...]:
    def fractions(digits: Array, width: int) -> Array:
        digits = digits.reshape(*digits.shape[:-1], -1, width).astype(np.int32)
        places = 3 ** np.arange(4, 4 - digits.shape[-2], -1)[:, None]
        return (((digits * places).sum(-2) * 256 + 242) // 243).astype(np.uint8)

    return *map(fractions, np.split(codes + 1, [160, 240], -1), (32, 16, 4)), scale


_WRITERS: dict[str, Callable[..., tuple[Array, ...]]] = {
    "Q4_0": lambda codes, scale: (scale, _planes(codes + 8, 4)),
    "Q4_1": lambda codes, scale, offset: (scale, offset, _planes(codes, 4)),
    "Q5_0": lambda codes, scale: (scale, *_five_bits(codes + 16)),
    "Q5_1": lambda codes, scale, offset: (scale, offset, *_five_bits(codes)),
    "Q8_0": lambda codes, scale: (scale, codes.astype(np.int8)),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": lambda codes, scale: (scale, _planes(codes, 4)),
    "IQ4_XS": _iq4_xs,
    "MXFP4": lambda codes, scale: (scale, _planes(codes, 4)),
    "TQ1_0": _tq1_0,
    "TQ2_0": lambda codes, scale: (_planes(codes, 2, 32), scale),
}
