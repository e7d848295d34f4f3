"""Reading arrays, one at a time, from a safetensors file or its shards."""

import contextlib
import functools
import json
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import ml_dtypes
import numpy as np

from jaxq.extras import require
from jaxq.files.folders import existing, read_json
from jaxq.files.problems import check_is_weights

Array = np.ndarray[Any, Any]

SINGLE_FILE = "model.safetensors"
INDEX_SUFFIX = ".index.json"

# The package saves these, but cannot give them to NumPy.
_FP8 = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}


def index_of(path: Path) -> Path:
    return path.with_name(path.name + INDEX_SUFFIX)


def shard_names(path: Path) -> list[str]:
    """The files that stand for `path`. As in transformers, a single file wins over an index."""
    index = index_of(path)
    if path.is_file() or not index.is_file():
        return [path.name]
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index} has no weight_map from tensors to files; fix or replace it")
    for tensor, name in weight_map.items():
        if not isinstance(name, str) or not stays_inside(name):
            raise ValueError(
                f"{index} puts {tensor} in {name!r}, which is not a file inside the model's "
                "folder; move the shard there and list it by its name"
            )
    return sorted(set(weight_map.values()))


def stays_inside(name: str) -> bool:
    # Judged by the name, since the hub's cache links every file to a blob outside the folder.
    # Windows' rules cover both kinds of separator, and drives.
    path = PureWindowsPath(name)
    return not path.anchor and ".." not in path.parts


class Container:
    """The arrays of `path`, or of the shards that its index lists.

    Attributes:
        paths: The file that holds each array.
        metadata: That of all the files.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.paths: dict[str, Path] = {}
        self.metadata: dict[str, str] = {}
        self._files: dict[Path, _File] = {}
        for shard in shard_names(path):
            file = self._files[path.parent / shard] = _File(path.parent / shard)
            self.metadata |= file.handle.metadata() or {}
            for name in sorted(file.handle.offset_keys()):
                if name in self.paths:
                    raise ValueError(
                        f"tensor {name} is in both {self.paths[name]} and {shard}; "
                        "use shards that were saved together"
                    )
                self.paths[name] = path.parent / shard

    def read(self, name: str) -> Array:
        """An array that nothing else refers to."""
        if name not in self.paths:
            raise ValueError(f"{name} is missing; use all the files of one checkpoint")
        return self._files[self.paths[name]].read(name)


class _File:
    def __init__(self, path: Path) -> None:
        self.path = path
        check_is_weights(existing(path))
        with self._reading() as safetensors:
            # Pages that were read through a memory map would stay in memory until the end.
            self.handle = safetensors.safe_open(path, framework="numpy", backend="pread")

    def read(self, name: str) -> Array:
        with self._reading():
            entry = self.handle.get_slice(name)
            if entry.get_dtype() not in _FP8:
                return self.handle.get_tensor(name)
        start, end = self._spans[name]
        data = np.fromfile(self.path, _FP8[entry.get_dtype()], end - start, offset=start)
        return data.reshape(entry.get_shape())

    @functools.cached_property
    def _spans(self) -> dict[str, list[int]]:
        """Where each array's bytes lie, by a header that the package has accepted."""
        with self.path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            start = file.tell()
        return {name: [start + n for n in each["data_offsets"]] for name, each in header.items()}

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Any]:
        safetensors = require("safetensors", "files")
        try:
            yield safetensors
        except safetensors.SafetensorError as error:
            raise ValueError(
                f"{self.path} is not a valid safetensors file ({error}); download it again"
            ) from error
