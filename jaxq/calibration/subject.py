"""A model and its example batches, in the form that calibration works on."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxq.calibration.shelf import Shelf
from jaxq.codes import checks
from jaxq.tracing.mixed import Mixed


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    """`function(weights, rest, batch)` gives the arrays among the model's results.

    Attributes:
        weights: By path, the float weights that are to be rounded.
        rest: The other parameters.
    """

    function: Callable[[Mapping[str, jax.Array], Mixed, Mixed], list[jax.Array]]
    weights: Mapping[str, jax.Array]
    rest: Mixed

    @classmethod
    def of(
        cls,
        apply: Callable[..., Any],
        structure: Any,
        leaves: Sequence[Any],
        names: Sequence[str | None],
    ) -> "Subject":
        """The weights are the leaves that have a name. Tied ones have the same."""
        pairs = list(zip(names, leaves, strict=True))

        def function(
            weights: Mapping[str, jax.Array], rest: Mixed, batch: Mixed
        ) -> list[jax.Array]:
            others = zip(names, rest.tree(), strict=True)
            params = structure.unflatten(x if name is None else weights[name] for name, x in others)
            return Mixed.of(apply(params, *batch.tree())).arrays

        weights = {name: checks.to_device(leaf) for name, leaf in pairs if name is not None}
        return cls(function, weights, Mixed.of([None if name else x for name, x in pairs]))

    def outputs(self, weights: Mapping[str, jax.Array], batch: Mixed) -> list[jax.Array]:
        """The results that are floats."""
        arrays = self.function(weights, self.rest, batch)
        if not (outputs := [x for x in arrays if jnp.issubdtype(x.dtype, jnp.floating)]):
            raise TypeError(
                "apply returns no floats, so bits and 'tune' have no error to lower; pass a "
                "function that returns logits or scores"
            )
        return outputs

    @functools.cached_property
    def _jaxprs(self) -> dict[Any, Any]:
        return {}

    def jaxpr(self, batch: Mixed) -> Any:
        """Its inputs are the weights in the order of their paths, `rest`, and the batch."""
        key = jax.tree.structure(batch), tuple(map(jax.typeof, batch.arrays))
        if key not in self._jaxprs:
            self._jaxprs[key] = jax.make_jaxpr(self.function)(dict(self.weights), self.rest, batch)
        return self._jaxprs[key]


def shelved(batches: Iterable[Any], shelf: Shelf) -> list[Mixed]:
    """Each batch's arguments, with a `Held` in the place of each array."""
    if isinstance(batches, str | Mapping) or not isinstance(batches, Iterable):
        raise TypeError(f"calibration is a {type(batches).__name__}; pass a list of example inputs")
    held = []
    for batch in batches:
        arguments = Mixed.of(batch if type(batch) is tuple else (batch,))
        held.append(jax.tree.map(lambda x: shelf.hold(checks.to_device(x)), arguments))
        shelf.settle()
    if not held:
        raise ValueError("calibration is empty; pass a list of example inputs")
    return held


def fetched(batch: Mixed) -> Mixed:
    return jax.tree.map(lambda held: held.get(), batch)
