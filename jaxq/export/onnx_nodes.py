"""One tensor as the constant inputs and attributes of an ONNX operator."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxq.codes.packing import pack
from jaxq.export.exact import as_integers, check_plain, each_group
from jaxq.files.arrays import FP8, Array
from jaxq.tensors.tensor import QuantizedTensor

_FITTING = "int2 to int8, uint2 to uint8 with a zero_point, float8_e4m3fn, float8_e5m2 or mxfp8"
# The blocks of MatMulNBits are powers of two.
_SHORTEST_BLOCK, _LONGEST_BLOCK = 16, 128


class Operands(NamedTuple):
    """The codes, scales and any zero points, their attributes, and the least opset for them."""

    arrays: list[Array]
    attributes: dict[str, int]
    opset: int = 1


def fits_n_bits(q: QuantizedTensor, contracted_axis: int | None) -> bool:
    layout = q.layout
    has_blocks = layout.groups == 1 or layout.group_size % _SHORTEST_BLOCK == 0
    return (q.ndim, q.axis) == (2, contracted_axis) and has_blocks and bool(layout.format.ladder)


def for_n_bits(q: QuantizedTensor, dtype: np.dtype[Any]) -> Operands:
    """A longer group becomes several blocks with one scale."""
    check_plain(q, _FITTING)
    integers = as_integers(q if q.axis == -1 else q.T, (2, 4, 8), _FITTING)
    (width, depth), format = integers.codes.shape, integers.format
    block = max(math.gcd(q.layout.group_size, _LONGEST_BLOCK), _SHORTEST_BLOCK)
    group_of_block = np.arange(0, depth, block) // q.layout.group_size
    codes = np.pad(integers.codes, [(0, 0), (0, -depth % block)]).reshape(width, -1, block)
    scale = _exactly(integers.scale, dtype)[:, group_of_block]
    arrays = [np.asarray(pack(codes, format, offset_binary=True)), scale]
    if not integers.is_symmetric:
        zero_point = integers.zero_point[:, group_of_block]
        arrays.append(np.asarray(pack(zero_point, format, offset_binary=True)))
    return Operands(arrays, {"K": depth, "N": width, "bits": format.bits, "block_size": block})


def for_dequantize(q: QuantizedTensor, dtype: np.dtype[Any]) -> Operands:
    check_plain(q, _FITTING)
    if (name := q.layout.format.name) in FP8:
        codes, parts = np.asarray(q.codes).view(name), [_exactly(each_group(q, "scale"), dtype)]
        opset = 19
    else:
        integers = as_integers(q, (4, 8), _FITTING)
        codes, parts = (
            integers.codes.astype(integers.format.name),
            [_exactly(integers.scale, dtype)],
        )
        if integers.zero_point.any():
            parts.append(integers.zero_point.astype(codes.dtype))
        opset = 21 if integers.format.bits == 4 else 13 if dtype == np.float32 else 19
    if all((part == part.flat[0]).all() for part in parts):
        return Operands([codes, *(np.asarray(part.flat[0]) for part in parts)], {}, opset)
    if q.ndim == 2 and q.layout.groups == 1:
        return Operands([codes, *(part.ravel() for part in parts)], {"axis": -1 - q.axis}, opset)
    return Operands(
        [codes, *parts], {"axis": q.axis % q.ndim, "block_size": q.layout.group_size}, 21
    )


def _exactly(scale: Array, dtype: np.dtype[Any]) -> Array:
    with np.errstate(over="ignore"):
        cast = scale.astype(dtype)
    if (cast.astype(np.float64) != scale.astype(np.float64)).any():
        raise ValueError(
            f"its scales would be rounded to the model's {dtype}; quantize it with "
            f"scale_dtype='{dtype}', or use a float32 model"
        )
    return cast
