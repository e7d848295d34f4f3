"""`load`: reading a source's tensors, and placing them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from jaxq.files.container import Container
from jaxq.files.hugging_face.methods import open_folder
from jaxq.files.native import METADATA_KEY, open_native, read_native
from jaxq.files.problems import existing
from jaxq.files.sources import READERS, Source, locate
from jaxq.files.tensors import Tensors
from jaxq.models.placement import shard
from jaxq.support.paths import naming
from jaxq.tensors.tensor import QuantizedTensor

Placement = Sharding | Callable[[str], Sharding | None] | None


def load(
    source: Source,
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
        with naming(name):
            return shard(leaf, sharding(name) if callable(sharding) else sharding)

    opened = _open(locate(source))
    if isinstance(opened, Container):
        return read_native(opened, like, flat, place)
    if like is not None:
        raise ValueError(
            f"{opened.path} was not written by jaxq.save, and has no tree; leave like out"
        )
    return {name: place(name, opened[name]) for name in opened.names()}


def open_tensors(path: Path) -> Tensors:
    """What `load(path, flat=True)` would give, but read one tensor at a time, on demand."""
    opened = _open(path)
    return open_native(opened) if isinstance(opened, Container) else opened


def _open(path: Path) -> Tensors | Container:
    """Another tool's tensors, or the arrays of a tree that `save` wrote."""
    if path.suffix in READERS:
        return READERS[path.suffix](existing(path))
    container = Container(path)
    return container if METADATA_KEY in container.metadata else open_folder(container)
