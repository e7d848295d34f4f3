"""The graphs of an ONNX model, and the data of its tensors."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxq.codes.formats import FORMATS
from jaxq.files.arrays import Array, read_span
from jaxq.files.container import stays_inside
from jaxq.files.problems import existing
from jaxq.support.extras import require


def subgraphs(node: Any) -> list[Any]:
    own = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    return own + [graph for attribute in node.attribute for graph in attribute.graphs]


def all_graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for subgraph in subgraphs(node):
            yield from all_graphs(subgraph)


def byte_count(tensor: Any) -> int:
    return -(-math.prod(tensor.dims) * _bits(dtype_of(tensor)) // 8)


def dtype_of(tensor: Any) -> np.dtype[Any]:
    try:
        return require("onnx", "onnx").helper.tensor_dtype_to_np_dtype(tensor.data_type)
    except KeyError:
        raise ValueError(
            f"{tensor.name} has the data type {tensor.data_type}, which is unknown; upgrade onnx"
        ) from None


def read_bytes(tensor: Any, model_path: Path) -> Array:
    """A TensorProto's elements as one stream of bits, as in `raw_data`."""
    helper = require("onnx", "onnx").numpy_helper
    size = byte_count(tensor)
    if tensor.data_location == tensor.EXTERNAL:
        where = {entry.key: entry.value for entry in tensor.external_data}
        path, offset = _data_file(where["location"], model_path), int(where.get("offset", 0))
        _check_size(tensor, size, int(where.get("length", size)))
        if not 0 <= offset <= path.stat().st_size - size:
            raise ValueError(f"{tensor.name} lies past the end of {path}; download it again")
        return read_span(path, offset, size)
    raw = tensor if tensor.HasField("raw_data") else helper.from_array(helper.to_array(tensor))
    data = np.frombuffer(raw.raw_data, np.uint8)
    _check_size(tensor, size, len(data))
    return data


def read_array(tensor: Any, model_path: Path) -> Array:
    data, dtype = read_bytes(tensor, model_path), dtype_of(tensor)
    if _bits(dtype) >= 8:
        return data.view(dtype).reshape(tuple(tensor.dims))
    whole = type(tensor)(dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes())
    return require("onnx", "onnx").numpy_helper.to_array(whole)


def _bits(dtype: np.dtype[Any]) -> int:
    return FORMATS[dtype.name].bits if dtype.name in FORMATS else 8 * dtype.itemsize


def _check_size(tensor: Any, size: int, held: int) -> None:
    if size != held or min(tensor.dims, default=0) < 0:
        raise ValueError(
            f"{tensor.name} has {held} bytes, which do not make {dtype_of(tensor)}"
            f"{list(tensor.dims)}; download or export it again"
        )


def _data_file(name: str, model_path: Path) -> Path:
    path, folder = model_path.parent / name, model_path.parent
    # The hub's cache links a model and its data to one folder of blobs. No other link may leave.
    if not stays_inside(name) or not (
        path.resolve().is_relative_to(folder.resolve())
        or path.resolve().parent == model_path.resolve().parent
    ):
        raise ValueError(
            f"its data is in {name!r}, which is not a file inside the model's folder; save the "
            "model with its data beside it"
        )
    if not path.is_file():
        raise ValueError(f"its data is in {path}, which is missing; put that file there")
    return existing(path)
