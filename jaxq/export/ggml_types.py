"""Which of ggml's block types holds a tensor exactly, and its scales in that type's terms."""

import numpy as np

from jaxq.codes.formats import BlockFormat, get_element, get_format, is_asymmetric
from jaxq.files.arrays import Array
from jaxq.files.ggml_blocks import BLOCK_TYPES, BlockType
from jaxq.tensors.tensor import QuantizedTensor, per_column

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
        if stored_scales(q, kind) is not None:
            return name
    raise ValueError(f"no GGUF type holds it exactly, as {_obstacle(q)}; {_REMEDY}")


def stored_scales(q: QuantizedTensor, kind: BlockType) -> Parts | None:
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
        return {"scale": spread(np.asarray(q.scale_codes), q, size, kind.group_size)}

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
        parts = {key: spread(np.asarray(a), q, size, kind.group_size) for key, a in codes.items()}
        halves = {"d": np.asarray(q.super_scale, np.float64)}
        if has_offset:
            halves["least"] = -np.asarray(q.super_offset, np.float64)
    if not all(map(_is_half, halves.values())):
        return None
    return parts | {
        key: spread(part.astype(np.float16), q, run, kind.length) for key, part in halves.items()
    }


def _zero_point(q: QuantizedTensor) -> Array:
    stored = q.grid.zero_point
    return np.zeros(1) if stored is None else np.asarray(q.layout.swap(stored), np.float64)


def code_shift(q: QuantizedTensor, kind: BlockType) -> Array:
    """What to add to each group's codes. A type with offsets takes a zero point into those."""
    if is_asymmetric(get_element(kind.format)) and kind.zero_point is None:
        return np.zeros(1)
    return (kind.zero_point or 0) - _zero_point(per_column(q))


def _holds_codes(q: QuantizedTensor, kind: BlockType) -> bool:
    own, wanted, shift = q.layout.format, get_element(kind.format), code_shift(q, kind)
    if own.ladder is None or wanted.ladder is None:
        return own == wanted and not shift.any()
    in_range = wanted.min <= own.min + shift.min() and own.max + shift.max() <= wanted.max
    return in_range and not (shift % 1).any()


def _is_half(values: Array) -> bool:
    with np.errstate(over="ignore"):
        return bool((values.astype(np.float16) == values).all())


def spread(part: Array, q: QuantizedTensor, covered: int, wanted: int) -> Array:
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
