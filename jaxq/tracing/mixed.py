"""Compiling a function whose arguments hold other things than arrays, as modules do."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.support.compiling import wide_jit

_TRACED = jax.Array, np.ndarray, np.number, jax.ShapeDtypeStruct


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mixed:
    """A tree whose arrays are traced, and whose other leaves are static."""

    arrays: list[Any]
    others: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any, kinds: Any = _TRACED) -> "Mixed":
        leaves, structure = jax.tree.flatten(tree)
        is_array = [isinstance(x, kinds) for x in leaves]
        pairs = list(zip(leaves, is_array, strict=True))
        # With its type, 1 is not taken for 1.0 or True.
        others = tuple(None if traced else (leaf, type(leaf)) for leaf, traced in pairs)
        return cls([leaf for leaf, traced in pairs if traced], others, structure)

    def tree(self) -> Any:
        supply = iter(self.arrays)
        return self.structure.unflatten(next(supply) if x is None else x[0] for x in self.others)


def jit_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit`, for arguments and results that hold other things too, as modules do."""

    @wide_jit
    def compiled(arguments: Mixed) -> tuple[Mixed, Mixed]:
        args, kwargs = arguments.tree()
        result = Mixed.of(function(*args, **kwargs))
        # `jit` would copy each argument that is returned, so only its place is.
        places = {id(array): place for place, array in enumerate(arguments.arrays)}
        arrays = [places.get(id(array), array) for array in result.arrays]
        return dataclasses.replace(result, arrays=[]), Mixed.of(arrays)

    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = Mixed.of((args, kwargs))
        for leaf, kind in filter(None, arguments.others):
            # `jit` would take a changed object for the one that it has compiled for.
            if not isinstance(leaf, Hashable):
                raise TypeError(
                    f"an argument holds a {kind.__name__}, which is static but can change; make "
                    "it hashable, as a frozen dataclass is, or register it as a pytree"
                )
        outline, made = compiled(arguments)
        arrays = [jnp.asarray(arguments.arrays[x]) if type(x) is int else x for x in made.tree()]
        return dataclasses.replace(outline, arrays=arrays).tree()

    return call
