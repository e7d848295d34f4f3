"""Reads float tensors, one at a time, from a safetensors file or its shards."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxq.llm.extra import require
from jaxq.llm.files import existing, read_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_FLOAT_DTYPES = ("BF16", "F16", "F32")


def shard_names(folder: Path) -> list[str]:
    """The files that hold the weights. As in transformers, a single file wins over an index."""
    index = folder / INDEX_FILE
    if (folder / SINGLE_FILE).is_file() or not index.is_file():
        return [SINGLE_FILE]
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index} has no weight_map from tensors to files; fix or replace it")
    for tensor, name in weight_map.items():
        if not isinstance(name, str) or not _stays_inside(name):
            raise ValueError(
                f"{index} puts {tensor} in {name!r}, which is not a file inside the model's "
                "folder; move the shard there and list it by its name"
            )
    return sorted(set(weight_map.values()))


def _stays_inside(name: str) -> bool:
    # Judged by the name, since the hub's cache links every file to a blob outside the folder.
    # Windows' rules cover both kinds of separator, and drives.
    path = PureWindowsPath(name)
    return not path.anchor and ".." not in path.parts


class Checkpoint:
    """The tensors of a model's folder. `unread` names those that nobody has asked for yet."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths: dict[str, Path] = {}
        for shard in shard_names(folder):
            with _open(folder / shard) as file:
                names = file.keys()
            for name in names:
                if name in self._paths:
                    raise ValueError(
                        f"tensor {name} is in both {self._paths[name]} and {shard}; "
                        "use shards that were saved together"
                    )
                self._paths[name] = folder / shard
        self.unread = set(self._paths)

    def read(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        if name not in self._paths:
            raise ValueError(
                f"tensor {name} is missing from {self._folder}, though config.json calls for it; "
                "use the config and the complete weights of one model"
            )
        # Reopening for each tensor unmaps the pages already read, which keeps peak memory low.
        with _open(self._paths[name]) as file:
            entry = file.get_slice(name)
            if entry.get_dtype() not in _FLOAT_DTYPES:
                raise ValueError(
                    f"tensor {name} has dtype {entry.get_dtype()}; use a checkpoint in one of "
                    f"{', '.join(_FLOAT_DTYPES)}"
                )
            if tuple(entry.get_shape()) != shape:
                raise ValueError(
                    f"tensor {name} has shape {tuple(entry.get_shape())}, but config.json implies "
                    f"{shape}; use the config that was saved with these weights"
                )
            tensor = np.asarray(file.get_tensor(name), np.float32)
        if not np.isfinite(tensor).all():
            raise ValueError(f"tensor {name} holds NaN or infinity; use an undamaged checkpoint")
        self.unread.discard(name)
        return tensor


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    safetensors = require("safetensors")
    try:
        with safetensors.safe_open(existing(path), framework="numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is not a valid safetensors file ({error}); download it again"
        ) from error
