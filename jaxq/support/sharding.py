"""Running on arrays whose sharding is part of their type."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec


def vary_alike(*arrays: jax.Array) -> list[jax.Array]:
    """Under `shard_map`, let all vary over the same mesh axes. Their gradients are then summed."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(frozenset().union(*varying) - axes) for axes in varying]
    return [
        lax.pcast(array, axes, to="varying") if axes else array
        for array, axes in zip(arrays, missing, strict=True)
    ]


def spec_of(x: jax.Array) -> list[Any]:
    """The explicit mesh axes that each axis of `x` is split over."""
    return list(jax.typeof(x).sharding.spec)


def axis_names(axes: Any) -> tuple[Any, ...]:
    """The mesh axes in an entry of a `PartitionSpec`."""
    return (axes,) if isinstance(axes, str) else tuple(axes or ())


def shard_count(mesh: Any, axes: Any) -> int:
    """How many shards an entry of a `PartitionSpec` makes."""
    return math.prod(mesh.shape[name] for name in axis_names(axes))


def leaf_specs(tree: Any, spec: Sequence[Any]) -> Any:
    """A `PartitionSpec` for each array of a weight, whose last axes `spec` is for.

    An axis of size 1, as that of a shared scale, is not split.
    """

    def leaf_spec(leaf: jax.Array) -> PartitionSpec:
        pairs = zip([*[None] * (leaf.ndim - len(spec)), *spec], leaf.shape, strict=True)
        return PartitionSpec(*(axes if size > 1 else None for axes, size in pairs))

    return jax.tree.map(leaf_spec, tree)


def resharded(x: jax.Array, spec: list[Any]) -> jax.Array:
    """`x` with `spec`, on its own explicit mesh."""
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, NamedSharding(sharding.mesh, PartitionSpec(*spec)))


def compiler_sharded(function: Callable[..., Any], spec: list[Any], *args: Any) -> Any:
    """Call `function`. On an explicit mesh, XLA shards its inside, and the result gets `spec`."""
    for leaf in jax.tree.leaves(args):
        mesh = jax.typeof(leaf).sharding.mesh
        if AxisType.Explicit in mesh.axis_types:
            with jax.sharding.use_abstract_mesh(mesh):
                result = NamedSharding(mesh, PartitionSpec(*spec))
                return jax.sharding.auto_axes(function, out_sharding=result)(*args)
    return function(*args)
