"""Parsing an ONNX file, with the data of its initializers left on disk."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from jaxq.files.problems import reading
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
