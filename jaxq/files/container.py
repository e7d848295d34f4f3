"""Reading arrays, one at a time, from a safetensors file or its shards."""

import json
from pathlib import Path, PureWindowsPath
from typing import Any

import ml_dtypes
import numpy as np

from jaxq.files.arrays import Array, read_span
from jaxq.files.folders import read_json
from jaxq.files.problems import Version, existing
from jaxq.support.extras import require

SINGLE_FILE = "model.safetensors"
INDEX_SUFFIX = ".index.json"

_DTYPES: dict[str, Any] = {
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IUF" for size in (2, 4, 8)},
    **{"BOOL": bool, "I8": np.int8, "U8": np.uint8, "BF16": ml_dtypes.bfloat16, "C64": "<c8"},
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}


def index_of(path: Path) -> Path:
    return path.with_name(path.name + INDEX_SUFFIX)


def is_checkpoint(path: Path) -> bool:
    return path.is_file() or index_of(path).is_file()


def shard_names(path: Path) -> list[str]:
    """The files that stand for `path`."""
    return sorted(set(_weight_map(path).values())) or [path.name]


def _weight_map(path: Path) -> dict[str, str]:
    """The shard of each tensor. As in transformers, a single file wins over an index."""
    index = index_of(path)
    if path.is_file() or not index.is_file():
        return {}
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index} has no weight_map from tensors to files; fix or replace it")
    for tensor, name in weight_map.items():
        if not isinstance(name, str) or not stays_inside(name):
            raise ValueError(
                f"{index} puts {tensor} in {name!r}, which is not a file inside the model's "
                "folder; move the shard there and list it by its name"
            )
    return weight_map


def stays_inside(name: str) -> bool:
    # Judged by the name, since the hub's cache links every file to a blob outside the folder.
    # Windows' rules cover both kinds of separator, and drives.
    path = PureWindowsPath(name)
    return not path.anchor and ".." not in path.parts


class Container:
    """The arrays of `path`, or of the shards that its index lists.

    Attributes:
        file: `path` if it exists, and otherwise its index.
        paths: The file that holds each array.
        metadata: That of all the files.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.file = path, path if path.is_file() else index_of(path)
        self.paths: dict[str, Path] = {}
        self.metadata: dict[str, str] = {}
        self._files: dict[Path, _File] = {}
        for shard in shard_names(path):
            file = self._files[path.parent / shard] = _File(path.parent / shard)
            self.metadata |= file.metadata
            for name in sorted(file.entries):
                if name in self.paths:
                    raise ValueError(
                        f"tensor {name} is in both {self.paths[name]} and {shard}; "
                        "use shards that were saved together"
                    )
                self.paths[name] = path.parent / shard
        for name, shard in _weight_map(path).items():
            if name not in self.paths:
                raise ValueError(
                    f"tensor {name} is missing from {path.parent / shard}, though its index lists "
                    "it; use an index and shards that were saved together"
                )

    def read(self, name: str) -> Array:
        """An array that nothing else refers to."""
        if name not in self.paths:
            raise ValueError(f"{name} is missing; use all the files of one checkpoint")
        return self._files[self.paths[name]].read(name)


class _File:
    """The package checks the header. Its own arrays would be unaligned, and it gives no FP8."""

    def __init__(self, path: Path) -> None:
        safetensors = require("safetensors", "files")
        self._path, self._version = path, Version(existing(path))
        try:
            with safetensors.safe_open(path, framework="numpy") as checked:
                self.metadata: dict[str, str] = checked.metadata() or {}
        except safetensors.SafetensorError as error:
            remedy = "download it again"
            if path.suffix != ".safetensors":
                remedy = "if it is of another kind, give it that kind's suffix, such as .gguf"
            raise ValueError(
                f"{path} is not a valid safetensors file ({error}); {remedy}"
            ) from error
        with path.open("rb") as file:
            self.entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self.entries.pop("__metadata__", None)
            self._start = file.tell()

    def read(self, name: str) -> Array:
        entry = self.entries[name]
        if entry["dtype"] not in _DTYPES:
            raise ValueError(
                f"{name} has the type {entry['dtype']}; use one of {', '.join(_DTYPES)}"
            )
        start, end = entry["data_offsets"]
        data = read_span(self._path, self._start + start, end - start)
        self._version.check()
        return data.view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
