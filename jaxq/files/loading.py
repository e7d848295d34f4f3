"""`load`: telling what kind of file a source is, and placing its tensors."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from jaxq.files.container import INDEX_SUFFIX, SINGLE_FILE, Container, index_of, shard_names
from jaxq.files.folders import CONFIG_FILE, ModelFiles, existing
from jaxq.files.gguf import open_gguf
from jaxq.files.hugging_face.methods import GPTQ_CONFIG_FILE, open_folder, other_weight_files
from jaxq.files.native import METADATA_KEY, open_native, read_native
from jaxq.files.onnx_weights import open_onnx
from jaxq.files.problems import reading
from jaxq.files.tensors import Tensors
from jaxq.models.placement import shard
from jaxq.support.progress import progress
from jaxq.tensors.tensor import QuantizedTensor

Placement = Sharding | Callable[[str], Sharding | None] | None

_OPENERS = {".gguf": open_gguf, ".onnx": open_onnx}


def load(
    source: str | os.PathLike[str],
    *,
    like: Any = None,
    flat: bool = False,
    sharding: Placement = None,
) -> Any:
    """Read a tree that `save` wrote, or another tool's file as a dict from names to tensors.

    Args:
        source: A safetensors, GGUF or ONNX file, a model's folder, or a hub id.
        like: A tree of the saved structure, quantized or not, if that has nodes other than dicts,
            lists and tuples.
        flat: Give a dict from `/`-joined paths to leaves, whatever the structure.
        sharding: Where each tensor goes as soon as it is read: a sharding as in `shard`, or a
            function from the tensor's path to one.
    """
    if like is not None and flat:
        raise ValueError("like and flat both name the result's structure; pass only one")

    def place(name: str, leaf: Any) -> Any:
        if not isinstance(leaf, QuantizedTensor | jax.Array | np.ndarray):
            return leaf
        if isinstance(leaf, np.ndarray) and jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype:
            return leaf  # JAX would narrow it.
        return shard(leaf, sharding(name) if callable(sharding) else sharding)

    opened = _open(locate(source))
    if isinstance(opened, Container):
        return read_native(opened, like, flat, place)
    if like is not None:
        raise ValueError(
            f"{opened.path} was not written by jaxq.save, and has no tree; leave like out"
        )
    tensors = {}
    for name in progress(list(opened), opened.path.name, "tensors read"):
        tensor = opened[name]
        with reading(opened.path, name):
            tensors[name] = place(name, tensor)
    return tensors


def open_tensors(source: str | os.PathLike[str]) -> Tensors:
    """What `load(source, flat=True)` would give, but read one tensor at a time, on demand."""
    opened = _open(locate(source))
    return open_native(opened) if isinstance(opened, Container) else opened


def locate(source: str | os.PathLike[str]) -> Path:
    """The file that stands for `source`, fetched from the hub if need be."""
    path = Path(source).expanduser()
    path = path.with_name(path.name.removesuffix(INDEX_SUFFIX)) if path.name else path
    named_as_file = path.suffix in (".safetensors", *_OPENERS) and not path.is_dir()
    if named_as_file or path.is_file() or (path.name and index_of(path).is_file()):
        return path
    files = ModelFiles(source)
    files.fetch(CONFIG_FILE, GPTQ_CONFIG_FILE, SINGLE_FILE + INDEX_SUFFIX)
    for name in (SINGLE_FILE, *other_weight_files(files.folder)):
        files.fetch(*shard_names(files.folder / name))
        if (files.folder / name).is_file() or index_of(files.folder / name).is_file():
            return files.folder / name
    return files.folder / SINGLE_FILE


def _open(path: Path) -> Tensors | Container:
    """Another tool's tensors, or the arrays of a tree that `save` wrote."""
    if path.suffix in _OPENERS:
        return _OPENERS[path.suffix](existing(path))
    container = Container(path)
    return container if METADATA_KEY in container.metadata else open_folder(container)
