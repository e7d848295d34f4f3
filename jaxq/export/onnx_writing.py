"""Writing an ONNX model so that a failure at any point leaves the earlier one whole."""

import contextlib
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from jaxq.files.onnx.model import all_graphs, byte_count, read_bytes
from jaxq.files.onnx.outline import SMALL_BYTES, read_outline, set_location
from jaxq.files.problems import reading
from jaxq.files.writing import replacing

# A protobuf message ends at 2 GiB, and the graph needs some of that.
MOST_INLINE_BYTES = 2 * 10**9
_PAGE_BYTES = 4096


def write_model(proto: Any, source: Path, target: Path) -> None:
    """Write `proto`, with the data that it leaves in the files of `source`.

    A large model's data file gets a new name, so renaming the model switches to both at once.
    """
    earlier = _own_data_files(target)
    data_path = target.with_name(f"{target.name}-{secrets.token_hex(4)}.data")
    tensors = [tensor for tensor in _all_tensors(proto) if tensor.data_type != tensor.STRING]
    try:
        with replacing(target) as draft:
            if sum(map(byte_count, tensors)) <= MOST_INLINE_BYTES:
                _move_data(tensors, source, None, "")
            else:
                with replacing(data_path) as data_draft, data_draft.open("wb") as file:
                    _move_data(tensors, source, file, data_path.name)
            draft.write_bytes(proto.SerializeToString())
    except BaseException:
        data_path.unlink(missing_ok=True)
        raise
    for path in earlier:
        path.unlink(missing_ok=True)


def _move_data(tensors: list[Any], source: Path, file: BinaryIO | None, name: str) -> None:
    """Put each tensor's data in the message, or a large one's in `file` if there is one."""
    for tensor in tensors:
        with reading(source, tensor.name):
            data = read_bytes(tensor, source)
        bare = type(tensor)(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
        tensor.CopyFrom(bare)
        if file is None or len(data) < SMALL_BYTES:
            tensor.raw_data = data.tobytes()
        else:
            file.write(bytes(-file.tell() % _PAGE_BYTES))  # So that a runtime can map it.
            set_location(tensor, name, file.tell(), len(data))
            file.write(data.data)


def _all_tensors(proto: Any) -> Iterator[Any]:
    for graph in (each for body in (proto.graph, *proto.functions) for each in all_graphs(body)):
        yield from getattr(graph, "initializer", ())
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def _own_data_files(target: Path) -> list[Path]:
    """The data file of an earlier export to `target`."""
    with contextlib.suppress(OSError, ValueError):  # A missing or damaged model names none.
        tensors = _all_tensors(read_outline(target))
        names = {entry.value for tensor in tensors for entry in tensor.external_data}
        pattern = re.escape(target.name) + r"-[0-9a-f]{8}\.data"
        return [target.with_name(name) for name in names if re.fullmatch(pattern, name)]
    return []
