"""Writing GGUF files."""

import collections
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxq.export.exact import checked_items
from jaxq.export.ggml_blocks import to_blocks
from jaxq.export.ggml_types import block_type
from jaxq.files.arrays import Array
from jaxq.files.writing import file_to_write, replacing
from jaxq.support.extras import require
from jaxq.support.paths import naming
from jaxq.tensors.tensor import QuantizedTensor

_PLAIN_TYPES = {"bfloat16": "BF16"} | {
    f"{kind}{bits}": f"{kind[0].upper()}{bits}"
    for kind, sizes in {"float": (16, 32, 64), "int": (8, 16, 32, 64)}.items()
    for bits in sizes
}
# What ggml can load.
_LONGEST_NAME = 63
_MOST_AXES = 4


def to_gguf(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write quantized tensors and arrays to a GGUF file. A failure leaves an earlier file whole.

    A quantized tensor, `[out, in]` with groups along `in`, takes the smallest block type that holds
    every value exactly. If there is none, the error says how to quantize it.

    Args:
        metadata: Strings, numbers, and lists of one of those, by key. A Python int is a uint32, or
            an int32 in a list, and a float is a float32. NumPy values keep their types.
    """
    gguf, target = require("gguf", "files"), file_to_write(path)
    defaults = {"general.architecture": "unknown", "general.quantization_version": 2}
    fields = defaults | dict(metadata or {})
    writer = gguf.GGUFWriter(None, fields.pop("general.architecture"))
    for key, value in fields.items():
        with naming(f"metadata {key!r}"):
            _add_field(gguf, writer, key, value)
    kinds = {}
    for name, tensor in checked_items(tensors):
        with naming(name):
            kinds[name] = _type_of(name, tensor)
        kind = gguf.GGMLQuantizationType[kinds[name]]
        length, size = gguf.GGML_QUANT_SIZES[kind]
        # With any dtype but uint8, the package takes the shape as one of values, not of bytes.
        writer.add_tensor_info(name, tensor.shape, np.float32, tensor.size // length * size, kind)

    if kinds and "general.file_type" not in fields:
        writer.add_file_type(_file_type(gguf, kinds, tensors))

    with replacing(target) as draft:
        try:
            writer.write_header_to_file(draft)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            writer.write_padding(writer.fout[0], writer.fout[0].tell())
            for name, tensor in tensors.items():
                writer.write_tensor_data(_data(tensor, kinds[name]))
        finally:
            writer.close()


def _type_of(name: str, tensor: Any) -> str:
    if len(name.encode()) > _LONGEST_NAME:
        raise ValueError(f"GGUF names have up to {_LONGEST_NAME} bytes; rename it")
    if not 1 <= tensor.ndim <= _MOST_AXES:
        raise ValueError(f"it has {tensor.ndim} axes, and GGUF 1 to {_MOST_AXES}; reshape it")
    if isinstance(tensor, QuantizedTensor):
        return block_type(tensor)
    if tensor.dtype.name not in _PLAIN_TYPES:
        raise TypeError(f"GGUF has no {tensor.dtype}; cast it to one of {', '.join(_PLAIN_TYPES)}")
    return _PLAIN_TYPES[tensor.dtype.name]


def _file_type(gguf: Any, kinds: dict[str, str], tensors: Mapping[str, Any]) -> int:
    """The label that tools show for a file: that of the type with the most values."""
    sizes = collections.Counter[str]()
    for name, kind in kinds.items():
        sizes[kind] += tensors[name].size
    ((kind, _),) = sizes.most_common(1)
    labels = gguf.LlamaFileType.__members__
    names = (f"MOSTLY_{kind}{end}" for end in ("", "_S", "_MOE"))
    return next((labels[name] for name in names if name in labels), labels["ALL_F32"])


def _data(tensor: Any, kind: str) -> Array:
    if isinstance(tensor, QuantizedTensor):
        return to_blocks(tensor, kind)
    return np.asarray(tensor).astype(tensor.dtype.name, copy=False)  # In this machine's byte order.


def _add_field(gguf: Any, writer: Any, key: str, value: Any) -> None:
    is_list = isinstance(value, list | tuple) or np.ndim(value) == 1
    items = list(value) if is_list else [value]
    if items and all(isinstance(item, str) for item in items):
        kind = gguf.GGUFValueType.STRING
    else:
        numbers = np.asarray(items)
        if not hasattr(value, "dtype"):
            numbers = numbers.astype(_default_dtype(numbers, is_list))
        kind = gguf.GGUFValueType.__members__.get(numbers.dtype.name.upper())
        if kind is None or numbers.ndim != 1 or not items:
            raise TypeError("pass a string, a number, or a list of one of those that is not empty")
        items = numbers.tolist()
    if key == "general.alignment":
        writer.add_custom_alignment(value)
    elif is_list:
        writer.add_key_value(key, items, gguf.GGUFValueType.ARRAY, kind)
    else:
        writer.add_key_value(key, items[0], kind)


def _default_dtype(numbers: Array, is_list: bool) -> Any:
    if numbers.dtype.kind == "f":
        return np.float32
    if numbers.dtype.kind != "i":
        return numbers.dtype
    wanted = (np.int32, np.int64) if is_list else (np.uint32, np.int32, np.int64)
    return next(dtype for dtype in wanted if (numbers.astype(dtype) == numbers).all())
