"""From what a user names to the file that holds the weights, and to its reader."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from jaxq.files.container import INDEX_SUFFIX, SINGLE_FILE, is_checkpoint, shard_names
from jaxq.files.folders import CONFIG_FILE, ModelFiles
from jaxq.files.gguf import open_gguf
from jaxq.files.hugging_face.methods import GPTQ_CONFIG_FILE, other_weight_files
from jaxq.files.onnx.weights import open_onnx
from jaxq.files.tensors import Tensors

Source = str | os.PathLike[str]

# By a file's suffix. Any other file is taken for safetensors.
READERS: dict[str, Callable[[Path], Tensors]] = {".gguf": open_gguf, ".onnx": open_onnx}

_LATER_PART = re.compile(r".*-(?!00001)\d{5}-of-\d{5}")


def locate(source: Source) -> Path:
    """The file that stands for `source`, fetched from the hub if need be."""
    return local_file(source) or checkpoint_in(ModelFiles(source))


def local_file(source: Source) -> Path | None:
    """The file that `source` names. A folder without a checkpoint names its one file to read."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source is a {type(source).__name__}; pass a path or a hub id")
    path = Path(source).expanduser()
    if not path.is_dir():
        path = path.with_name(path.name.removesuffix(INDEX_SUFFIX))
        return path if path.suffix in (".safetensors", *READERS) or is_checkpoint(path) else None
    if not source or any(is_checkpoint(path / name) for name in _checkpoint_names(path)):
        return None
    found = [file for file in _files_of(path, *READERS) if not _LATER_PART.fullmatch(file.stem)]
    if len(found) > 1:
        raise ValueError(f"{path} holds {_listed(found)}; pass one of those files")
    return found[0] if found else None


def checkpoint_in(files: ModelFiles) -> Path:
    """The safetensors file of a model's folder, or the name that its shards stand for."""
    files.fetch(CONFIG_FILE, GPTQ_CONFIG_FILE, SINGLE_FILE + INDEX_SUFFIX)
    for name in _checkpoint_names(files.folder):
        files.fetch_weights(*shard_names(files.folder / name))
        if is_checkpoint(files.folder / name):
            return files.folder / name
    remedy = "pass a GGUF or ONNX file by its path on disk, and convert .bin files to safetensors"
    if others := _files_of(files.folder, ".safetensors"):
        remedy = f"add {SINGLE_FILE}{INDEX_SUFFIX} if {_listed(others)} are shards, or name a file"
    raise FileNotFoundError(f"{SINGLE_FILE} is missing from {files.source}; {remedy}")


def _checkpoint_names(folder: Path) -> list[str]:
    return [SINGLE_FILE, *other_weight_files(folder)]


def _files_of(folder: Path, *suffixes: str) -> list[Path]:
    # macOS leaves a hidden file of attributes beside each file on a foreign disk.
    return sorted(file for suffix in suffixes for file in folder.glob(f"[!.]*{suffix}"))


def _listed(files: list[Path]) -> str:
    return ", ".join(file.name for file in files[:4]) + (" and more" if files[4:] else "")
