"""Reading GGUF files, whole or split."""

import functools
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jaxq.files.arrays import read_span
from jaxq.files.ggml_blocks import BLOCK_TYPES, from_blocks
from jaxq.files.problems import check_scales, existing, reading
from jaxq.files.tensors import Entry, Tensors
from jaxq.support.extras import require

_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_DEEPEST = 8
_LENGTH = struct.Struct("<Q")
_TOO_SHORT = "its header claims more than it holds; download it again"


class GGUFTensors(Tensors):
    """The tensors of all the parts, and the metadata of the first."""

    def __init__(self, path: Path, entries: Mapping[str, Entry], fields: Mapping[str, Any]) -> None:
        super().__init__(path, entries)
        self._fields = fields

    def metadata(self) -> dict[str, Any]:
        with reading(self.path):
            return {key: field.contents() for key, field in self._fields.items()}


def open_gguf(path: Path) -> GGUFTensors:
    found = {}
    readers = {part: _open(part) for part in _parts(path)}
    for part, reader in readers.items():
        if (count := reader.get_field("split.count")) and count.contents() > len(readers):
            raise ValueError(
                f"{part} is one of {count.contents()} parts; name them as llama.cpp does, "
                "as in model-00001-of-00002.gguf"
            )
        for tensor in reader.tensors:
            if tensor.name in found:
                raise ValueError(f"{part} repeats tensor {tensor.name!r}; use parts of one split")
            found[tensor.name] = Entry(part, functools.partial(_convert, part, tensor))
    return GGUFTensors(path, found, next(iter(readers.values())).fields)


def _parts(path: Path) -> list[Path]:
    if not (split := _SPLIT.fullmatch(path.name)) or not int(split[2]):
        return [path]
    stem, count = split.groups()
    parts = [path.with_name(f"{stem}-{n + 1:05}-of-{count}.gguf") for n in range(int(count))]
    for part in parts:
        if not part.is_file():
            raise FileNotFoundError(f"{part} is missing; put all {int(count)} parts in one folder")
    return parts


def _open(path: Path) -> Any:
    gguf = require("gguf", "files")

    class Reader(gguf.GGUFReader):  # type: ignore[misc,name-defined]
        """The package's reader follows any count in the header, far past the end of the file.

        It also makes arrays for each item of a list, which takes seconds for a vocabulary.
        """

        depth = 0

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
                raise ValueError(_TOO_SHORT)
            return super()._get(offset, dtype, count, override_order)

        def _get_field_parts(self, offset: int, kind: int) -> Any:
            if kind == gguf.GGUFValueType.ARRAY:
                item = gguf.GGUFValueType(self._get(offset, np.uint32)[0])
                count, start = int(self._get(offset + 4, np.uint64)[0]), offset + 12
                self._get(start, np.uint8, count)
                types = [gguf.GGUFValueType.ARRAY, item]
                if item in self.gguf_scalar_to_np:
                    values = self._get(start, self.gguf_scalar_to_np[item], count)
                    return 12 + values.nbytes, [values], [0], types
                if item == gguf.GGUFValueType.STRING and self.byte_order != "S":
                    texts, end = _texts(memoryview(self.data), start, count)
                    return end - offset, texts, list(range(count)), types
            if self.depth > _DEEPEST:
                raise ValueError(f"its header nests over {_DEEPEST} deep; download it again")
            self.depth += 1
            parts = super()._get_field_parts(offset, kind)
            self.depth -= 1
            return parts

    with existing(path).open("rb") as file, reading(path):
        if file.read(4) != b"GGUF":
            raise ValueError("it does not start as a GGUF file does; download it again")
        reader = Reader(path)
        if reader.byte_order == "S":
            raise ValueError("it is big-endian; convert it with gguf-convert-endian")
        return reader


def _texts(data: memoryview, start: int, count: int) -> tuple[list[memoryview], int]:
    """The bytes of `count` strings, and where they end."""
    texts, end = [], start
    for _ in range(count):
        start = end + _LENGTH.size
        if start > len(data) or (end := start + _LENGTH.unpack_from(data, end)[0]) > len(data):
            raise ValueError(_TOO_SHORT)
        texts.append(data[start:end])
    return texts, end


def _convert(path: Path, tensor: Any) -> Any:
    kind, like = tensor.tensor_type.name, tensor.data
    if like.dtype == np.uint8 and kind not in (*BLOCK_TYPES, "BF16"):
        raise ValueError(
            f"its type {kind} is not supported; requantize it to one of {', '.join(BLOCK_TYPES)}"
        )
    # Pages that were read through the reader's map would stay in memory until the end.
    data = read_span(path, tensor.data_offset, like.nbytes).view(like.dtype).reshape(like.shape)
    if kind not in BLOCK_TYPES:
        return data.view(ml_dtypes.bfloat16) if kind == "BF16" else data
    q = from_blocks(data, kind)
    check_scales(q)
    return q
