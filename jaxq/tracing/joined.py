"""Weights that are concatenated, as for a fused projection, or broadcast, as by `vmap` of `cond`.

The parts stay apart, each with its own format, path and adapter, and operations are done on each.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxq.tracing.view import NoRuleError, View, with_size


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Joined:
    """Views or arrays side by side along `axis`, or `repeats` of one that has size 1 there.

    Two that have the same `mark` have the same values.
    """

    parts: list[Any]
    axis: int = dataclasses.field(metadata={"static": True})
    repeats: int = dataclasses.field(default=1, metadata={"static": True})
    mark: object = dataclasses.field(default_factory=object, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        size = self.repeats * sum(part.shape[self.axis] for part in self.parts)
        return with_size(self.parts[0].shape, self.axis, size)

    def join(self, parts: Sequence[jax.Array]) -> jax.Array:
        return jnp.broadcast_to(jnp.concatenate(parts, self.axis), self.shape)

    def floats(self) -> jax.Array:
        return self.join([part.floats() if is_view(part) else part for part in self.parts])

    def stacked(self) -> "Joined":
        """As in `View.stacked`."""
        if self.axis == 0:
            raise NoRuleError("it is stacked and then joined inside the function", self)
        parts = [part.stacked() if is_view(part) else part for part in self.parts]
        return Joined(parts, self.axis - 1, self.repeats)


def is_view(x: object) -> bool:
    return isinstance(x, View | Joined)


def views_in(tree: Any) -> list[View]:
    leaves = jax.tree.leaves(tree, lambda x: isinstance(x, View))
    return [leaf for leaf in leaves if isinstance(leaf, View)]
