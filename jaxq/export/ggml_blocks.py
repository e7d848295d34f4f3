"""A tensor as ggml's blocks: which type holds it exactly, and its bytes in that type.

A writer undoes the reader of `files.ggml_blocks`. It gets `[..., block, n]`, and gives the fields.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxq.codes.formats import BlockFormat, get_element, get_format, is_asymmetric
from jaxq.files.ggml_blocks import BLOCK_TYPES, BlockType
from jaxq.tensors.tensor import QuantizedTensor, per_column

Array = NDArray[Any]
Parts = dict[str, Array]

_REMEDY = (
    "quantize it with axis=-1, group_size=32 and scale_dtype=float16 as 'int4' (Q4_0), 'uint4' "
    "(Q4_1), 'int5' (Q5_0), 'uint5' (Q5_1), 'int8' (Q8_0), 'iq4_nl' (IQ4_NL) or 'mxfp4' (MXFP4), "
    "or as 'uint4' with scale_format='uint6' and super_group_size=256 too (Q4_K)"
)


def block_type(q: QuantizedTensor) -> str:
    """The smallest of the `BLOCK_TYPES` that holds `q` exactly."""
    by_size = sorted(BLOCK_TYPES.items(), key=lambda pair: sum(pair[1].fields) / pair[1].length)
    for name, kind in by_size:
        if _scales(q, kind) is not None:
            return name
    raise ValueError(f"no GGUF type holds it exactly, as {_obstacle(q)}; {_REMEDY}")


def to_blocks(q: QuantizedTensor, name: str) -> Array:
    """`[..., bytes]` of the type that `block_type` chose."""
    kind = BLOCK_TYPES[name]
    parts = _scales(q, kind)
    assert parts is not None
    codes = np.asarray(q.codes).astype(np.int16)
    if (shift := _shift(q, kind)).any():
        codes += _spread(shift.astype(np.int16), q, q.layout.group_size, 1)
    blocks = {
        key: part.reshape(*q.shape[:-1], q.shape[-1] // kind.length, -1)
        for key, part in (parts | {"codes": codes}).items()
    }
    fields = [np.ascontiguousarray(field).view(np.uint8) for field in _WRITERS[name](**blocks)]
    return np.concatenate(fields, -1).reshape(*q.shape[:-1], -1)


def _scales(q: QuantizedTensor, kind: BlockType) -> Parts | None:
    """`q`'s scales and offsets as `kind` stores them, or None if it cannot hold `q`."""
    size, length = q.layout.group_size, q.shape[-1]
    if q.axis != -1 or q.basis is not None or not q.size or length % kind.length:
        return None
    if size % kind.group_size or not _holds_codes(q, kind):
        return None
    q, format = per_column(q), get_format(kind.format)
    has_offset = is_asymmetric(get_element(format)) and kind.zero_point is None
    if isinstance(format, BlockFormat):
        if (q.scale_format, q.scaling.unit, q.super_grid) != (format.scale_format, 1, None):
            return None
        return {"scale": _spread(np.asarray(q.scale_codes), q, size, kind.group_size)}

    if kind.scale_format is None:
        if q.offset is not None and not has_offset:
            return None
        scale, offset = (np.asarray(0 if a is None else a, np.float64) for a in (q.scale, q.offset))
        halves = {"scale": scale}
        if has_offset:
            halves["offset"] = offset - scale * _zero_point(q)
        parts, run = {}, size
    else:
        small, own = get_element(kind.scale_format), q.scale_format
        run = q.super_group_size or 1
        if own is None or own.ladder is None or own.min < small.min or own.max > small.max:
            return None
        if run % kind.length or has_offset != (q.offset is not None) or _zero_point(q).any():
            return None
        codes = {"scale": q.scale_codes} | ({"offset": q.offset_codes} if has_offset else {})
        parts = {key: _spread(np.asarray(a), q, size, kind.group_size) for key, a in codes.items()}
        halves = {"d": np.asarray(q.super_scale, np.float64)}
        if has_offset:
            halves["least"] = -np.asarray(q.super_offset, np.float64)
    if not all(map(_is_half, halves.values())):
        return None
    return parts | {
        key: _spread(part.astype(np.float16), q, run, kind.length) for key, part in halves.items()
    }


def _zero_point(q: QuantizedTensor) -> Array:
    stored = q.grid.zero_point
    return np.zeros(1) if stored is None else np.asarray(q.layout.swap(stored), np.float64)


def _shift(q: QuantizedTensor, kind: BlockType) -> Array:
    """What to add to each group's codes. A type with offsets takes a zero point into those."""
    if is_asymmetric(get_element(kind.format)) and kind.zero_point is None:
        return np.zeros(1)
    return (kind.zero_point or 0) - _zero_point(per_column(q))


def _holds_codes(q: QuantizedTensor, kind: BlockType) -> bool:
    own, wanted, shift = q.layout.format, get_element(kind.format), _shift(q, kind)
    if own.ladder is None or wanted.ladder is None:
        return own == wanted and not shift.any()
    in_range = wanted.min <= own.min + shift.min() and own.max + shift.max() <= wanted.max
    return in_range and not (shift % 1).any()


def _is_half(values: Array) -> bool:
    with np.errstate(over="ignore"):
        return bool((values.astype(np.float16) == values).all())


def _spread(part: Array, q: QuantizedTensor, covered: int, wanted: int) -> Array:
    """From an entry for each `covered` values of a row to one for each `wanted`."""
    shape = (*q.shape[:-1], q.shape[-1] // wanted)
    if part.shape[-1] > 1:
        part = np.repeat(part, covered // wanted, -1)[..., : shape[-1]]
    return np.broadcast_to(part, shape)


def _obstacle(q: QuantizedTensor) -> str:
    if q.basis is not None:
        return "its columns are stored reordered, scaled or rotated, which method='gptq' avoids"
    if q.axis != -1:
        return f"its groups run along axis {q.axis}, and GGUF wants [out, in] with groups along in"
    if q.shape[-1] % 32 or not q.size:
        return f"its shape is {q.shape}, and rows must be whole blocks of 32, or stay in floats"
    if not any(_holds_codes(q, kind) for kind in BLOCK_TYPES.values()):
        return f"none has the values of {q.format.name}"
    if q.layout.group_size % 32:
        return f"it has groups of {q.layout.group_size}"
    if q.super_grid is not None:
        return f"none has its two levels of scales in rows of {q.shape[-1]}"
    if q.offset is not None and q.format.bits > 5:
        return f"none has offsets with {q.format.bits} bits"
    return "float16 would round its scales or offsets"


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
