"""Placing a quantized tree on a mesh, by the shardings of its float weights."""

import dataclasses
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxq.support.paths import flatten_with_paths
from jaxq.support.sharding import leaf_specs, shard_count
from jaxq.tensors.regrouping import SplitGroupError, with_border
from jaxq.tensors.tensor import QuantizedTensor, per_column
from jaxq.tracing.weights import Adapted, is_weight


def shard(tree: Any, shardings: Any) -> Any:
    """`jax.device_put`, where a quantized tensor takes the sharding of the weight it stands for.

    Codes, scales and adapters are split alike, along any axes. `shardings` is one sharding, or a
    tree of them that is a prefix of the float tree. It raises if a shard would split a group.
    """
    paths, leaves, structure = flatten_with_paths(tree, is_weight)
    outline = structure.unflatten(range(len(leaves)))
    each = jax.tree.broadcast(shardings, outline, is_leaf=lambda x: x is None)
    placed: dict[tuple[int, Any], Any] = {}
    results = []
    for path, leaf, sharding in zip(paths, leaves, structure.flatten_up_to(each), strict=True):
        if isinstance(sharding, PartitionSpec):
            sharding = NamedSharding(jax.sharding.get_mesh(), sharding)
        if callable(leaf) or isinstance(leaf, str):  # Modules hold such things too.
            placed[id(leaf), sharding] = leaf
        if (id(leaf), sharding) not in placed:  # A shared array stays shared.
            pair = (
                _split(leaf, sharding, path or "the tensor")
                if is_weight(leaf)
                else (leaf, sharding)
            )
            placed[id(leaf), sharding] = jax.device_put(*pair)
        results.append(placed[id(leaf), sharding])
    return structure.unflatten(results)


def _split(q: Any, sharding: Sharding | None, path: str) -> tuple[Any, Any]:
    """A weight that can be cut as `sharding` asks, and the shardings of its leaves."""
    if not isinstance(sharding, NamedSharding):
        return q, sharding
    shape, mesh = q.shape, sharding.mesh
    if len(sharding.spec) > len(shape):
        raise ValueError(
            f"{path}: {sharding.spec} has too many entries for shape {shape}; shorten it"
        )
    spec = [*sharding.spec, *[None] * (len(shape) - len(sharding.spec))]
    counts = [shard_count(mesh, axes) for axes in spec]
    if any(size % count for size, count in zip(shape, counts, strict=True)):
        raise ValueError(
            f"{path}: shape {shape} cannot be cut into {tuple(counts)}; shard another axis"
        )

    def shardings(tree: Any, spec: list[Any]) -> Any:
        return jax.tree.map(lambda own: sharding.update(spec=own), leaf_specs(tree, spec))

    if isinstance(q, Adapted):
        base, of_base = _split(q.base, sharding, path)
        return Adapted(base, q.a, q.b), Adapted(of_base, *shardings((q.a, q.b), spec))
    if not isinstance(q, QuantizedTensor):
        return q, sharding
    if q.layout.swapped:
        spec[-2:], counts[-2:] = spec[:-3:-1], counts[:-3:-1]
    if q.scaling.columns and q.words.shape[-1] // counts[-1] % q.scaling.columns and counts[-1] > 1:
        q = per_column(q)
    # A basis changes the input, so the codes can be cut as if there were none.
    q, basis, uncut = dataclasses.replace(q, basis=None), q.basis, list(spec)
    uncut[q.layout.axis] = None
    if (count := counts[q.layout.axis]) > 1:
        try:
            q = with_border(q, q.layout.length // count)
        except SplitGroupError as error:
            raise ValueError(f"{path} cannot be split over {count} devices: {error}") from None
    return (
        dataclasses.replace(q, basis=basis),
        dataclasses.replace(shardings(q, spec), basis=shardings(basis, uncut)),
    )
