"""jaxq's own files: safetensors, with a versioned description of the tree in their metadata."""

import collections
import functools
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.codes import checks
from jaxq.files import outlines
from jaxq.files.arrays import Array
from jaxq.files.container import Container
from jaxq.files.names import new_name
from jaxq.files.problems import check_scales, reading
from jaxq.files.sources import READERS
from jaxq.files.stored_tensor import from_stored, named_dtype, to_stored
from jaxq.files.tensors import Entry, Tensors
from jaxq.files.writing import SHARD_BYTES, file_to_write, write_checkpoint
from jaxq.support.paths import flatten_with_paths, naming
from jaxq.support.progress import progress
from jaxq.tensors.tensor import QuantizedTensor, is_tensor

METADATA_KEY = "jaxq"
VERSION = 1

# Other types are written as their bytes, along a new last axis.
_NATIVE_DTYPES = {"bool", "bfloat16", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_Place = Callable[[str, Any], Any]


def save(path: str | os.PathLike[str], tree: Any, *, shard_bytes: int = SHARD_BYTES) -> None:
    """Write a tree of quantized tensors, arrays and Python scalars to a safetensors file.

    An array that stands in several places is stored once. A failure leaves an earlier file whole.

    Args:
        shard_bytes: A tree above this, 5 GB by default, goes in shards with `<path>.index.json`.
    """
    target = file_to_write(path)
    if target.suffix in (*READERS, ".json"):
        raise ValueError(f"{target} would hold safetensors; end its name in .safetensors")
    if checks.integer(shard_bytes, "shard_bytes") < 1:
        raise ValueError(f"shard_bytes={shard_bytes} is below 1; use a size such as 5 * 10**9")
    paths, leaves, structure = flatten_with_paths(tree, is_tensor)
    entries: list[dict[str, Any]] = []
    description = {"version": VERSION, "tree": outlines.describe(structure), "leaves": entries}
    names: set[str] = {"__metadata__"}

    def arrays() -> Iterator[tuple[str, Array]]:
        first: dict[int, int] = {}
        for index, (where, leaf) in enumerate(zip(paths, leaves, strict=True)):
            if _is_array(leaf) and first.setdefault(id(leaf), index) != index:
                entries.append({"path": where, "same_as": first[id(leaf)]})
                continue
            with naming(where or "tree"):
                entry, parts = _to_entry(leaf)
            entries.append({"path": where, **entry, "arrays": {}})
            for part, array in parts.items():
                name = new_name(".".join(filter(None, [where, part])) or "array", names)
                entries[-1]["arrays"][part] = {"name": name, "dtype": array.dtype.name}
                yield name, _writable(np.asarray(array))

    def metadata() -> dict[str, str]:
        return {METADATA_KEY: json.dumps(description, separators=(",", ":"))}

    write_checkpoint(target, arrays(), metadata, shard_bytes)


def open_native(container: Container) -> Tensors:
    """The leaves by their paths. A shared one is read again under each, and a function is None."""
    with reading(container.path):
        entries = _description(container)["leaves"]
        _check_distinct([str(entry["path"]) for entry in entries])
        found = {}
        for index, entry in enumerate(entries):
            first = entries[range(index).index(entry["same_as"])] if "same_as" in entry else entry
            read = functools.partial(_from_entry, first, container)
            found[str(entry["path"])] = Entry(container.file, read)
    return Tensors(container.path, found)


def read_native(container: Container, like: Any, flat: bool, place: _Place) -> Any:
    with reading(container.path):
        description = _description(container)
        entries = description["leaves"]
        paths = [str(entry["path"]) for entry in entries]
        if flat:
            _check_distinct(paths)
        else:
            structure, defaults = outlines.structure_for(
                description["tree"], paths, like, is_tensor
            )

    leaves: list[Any] = []
    for where, entry in progress(
        list(zip(paths, entries, strict=True)), container.path.name, "tensors read"
    ):
        with reading(container.path, where):
            if "same_as" in entry:
                leaf = leaves[range(len(leaves)).index(entry["same_as"])]
            elif "omitted" not in entry:
                leaf = _from_entry(entry, container)
            elif flat or like is not None:
                leaf = None if flat else defaults[len(leaves)]
            else:
                raise ValueError(f"it was a {entry['omitted']}, which is not saved; pass like=")
            if not flat and like is not None:
                _check_shape(leaf, defaults[len(leaves)])
        leaves.append(leaf if entry.keys() & {"same_as", "omitted"} else place(where, leaf))
    return dict(zip(paths, leaves, strict=True)) if flat else structure.unflatten(leaves)


def _description(container: Container) -> dict[str, Any]:
    description = outlines.parse(container.metadata[METADATA_KEY])
    if (version := description["version"]) != VERSION or version is True:
        raise ValueError(
            f"it has format version {version!r}, and this jaxq reads up to {VERSION}; upgrade jaxq"
        )
    return description


def _check_distinct(paths: list[str]) -> None:
    """A key may hold a slash, and a dict by paths would then drop a leaf."""
    for path, count in collections.Counter(paths).items():
        if count > 1:
            raise ValueError(f"{count} of its leaves have the path {path}; load it without flat")


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, QuantizedTensor | jax.Array | np.ndarray | np.generic)


def _to_entry(leaf: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    if not checks.is_concrete(*jax.tree.leaves(leaf)):
        raise TypeError("it is traced; call save outside of jit")
    if isinstance(leaf, QuantizedTensor):
        leaf.check_leaves()
        check_scales(leaf)
        fields, arrays = to_stored(leaf)
        return {"tensor": fields}, arrays
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return {"key": str(jax.random.key_impl(leaf))}, {"": jax.random.key_data(leaf)}
    if _is_array(leaf):
        array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        named_dtype(array.dtype.name)
        return {}, {"": array}
    if type(leaf) in (bool, int, float, str):
        return {"value": leaf}, {}
    if not callable(leaf):
        raise TypeError(f"a {type(leaf).__name__} cannot be saved; use an array, a number or a str")
    return {"omitted": "function"}, {}  # Modules hold their activations, which `like` supplies.


def _from_entry(entry: dict[str, Any], container: Container) -> Any:
    if "value" in entry or "omitted" in entry:
        return entry.get("value")
    arrays = {
        part: _restored(container.read(each["name"]), named_dtype(each["dtype"]))
        for part, each in entry["arrays"].items()
    }
    if "tensor" in entry:
        q = from_stored(entry["tensor"], arrays)
        check_scales(q)
        return q
    if "key" in entry:
        return jax.random.wrap_key_data(jnp.asarray(arrays[""]), impl=str(entry["key"]))
    return arrays[""]


def _writable(array: Array) -> Array:
    array = array.astype(array.dtype.name, order="C", copy=False)  # In this machine's byte order.
    return array if array.dtype.name in _NATIVE_DTYPES else array[..., None].view(np.uint8)


def _restored(array: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.name not in _NATIVE_DTYPES and array.dtype == np.uint8:
        return array.view(dtype).squeeze(-1)
    if array.dtype != dtype:
        raise ValueError(f"it holds {array.dtype}, but is described as {dtype}; save it again")
    return array


def _check_shape(leaf: Any, wanted: Any) -> None:
    if hasattr(leaf, "shape") and leaf.shape != getattr(wanted, "shape", leaf.shape):
        raise ValueError(
            f"it has shape {leaf.shape}, but like has {wanted.shape}; pass the model that was saved"
        )
