"""An ONNX file, with the data of its initializers left on disk until it is asked for."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxq.codes.formats import FORMATS
from jaxq.files.container import Array, read_span, stays_inside
from jaxq.files.problems import check_is_weights, reading
from jaxq.support.extras import require

# The field numbers of ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
# Smaller initializers may be shapes or axes, which the package's own passes need to see.
SMALL_BYTES = 1024
_DAMAGED = "it is cut short, or is not an ONNX model; download it again"


def read_outline(path: Path) -> Any:
    """The ModelProto. Large initializers are marked as external data, in the file itself.

    The package would hold the whole file in memory twice. It still parses every other field.
    """
    onnx, protobuf = require("onnx", "onnx"), require("google.protobuf.message", "onnx")
    model = onnx.ModelProto()
    check_is_weights(path)
    with reading(path), path.open("rb") as file:
        try:
            for graph_end in _merge_all_but(_GRAPH, model, file, path.stat().st_size):
                for tensor_end in _merge_all_but(_INITIALIZER, model.graph, file, graph_end):
                    tensor = model.graph.initializer.add()
                    for end in _merge_all_but(_RAW_DATA, tensor, file, tensor_end):
                        if (size := end - file.tell()) < SMALL_BYTES:
                            tensor.raw_data = file.read(size)
                        else:
                            set_location(tensor, path.name, file.tell(), size)
        except protobuf.DecodeError as error:
            raise ValueError(_DAMAGED) from error
        if not model.HasField("graph"):
            raise ValueError(_DAMAGED)
    return model


def set_location(tensor: Any, name: str, offset: int, length: int) -> None:
    tensor.data_location = tensor.EXTERNAL
    del tensor.external_data[:]
    for key, value in ("location", name), ("offset", offset), ("length", length):
        tensor.external_data.add(key=key, value=str(value))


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
    return require("onnx", "onnx").helper.tensor_dtype_to_np_dtype(tensor.data_type)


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
    check_is_weights(path)
    return path


def _merge_all_but(number: int, message: Any, file: BinaryIO, end: int) -> Iterator[int]:
    """Parse protobuf fields up to `end`. At one of `number`, stop at its start and give its end."""
    while (start := file.tell()) < end:
        field, kind = divmod(_varint(file), 8)
        value = _varint(file) if kind in (0, 2) else 0
        size = {0: 0, 1: 8, 2: value, 5: 4}.get(kind)
        if size is None or (stop := file.tell() + size) > end:
            raise ValueError(_DAMAGED)
        if (field, kind) == (number, 2):
            yield stop
            file.seek(stop)
        else:
            file.seek(start)
            message.MergeFromString(file.read(stop - start))


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise ValueError(_DAMAGED)
