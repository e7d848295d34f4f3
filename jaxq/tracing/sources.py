"""What each array of a trace was computed from: the model's parameters, or which other inputs.

Parameters are the floats of the arguments that hold weights.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxq.tracing import jaxprs
from jaxq.tracing.joined import is_view

Fact = TypeVar("Fact")

PARAMETERS = frozenset({"parameters"})
# Among the sources of what an input has become in a look-up, or in a product with a parameter.
ACTIVATIONS = "activations"


class ByArray(Generic[Fact]):
    """A fact about each array. It keeps none alive, which would leak a tracer."""

    def __init__(self) -> None:
        self._facts: dict[int, tuple[weakref.ref[Any], Fact]] = {}

    def get(self, x: object) -> Fact | None:
        reference, fact = self._facts.get(id(x), (None, None))
        return fact if reference is not None and reference() is x else None

    def set(self, x: object, fact: Fact | None) -> None:
        if fact is not None and isinstance(x, jax.Array | np.ndarray):
            self._facts[id(x)] = weakref.ref(x), fact


class Sources(ByArray[frozenset[object]]):
    """An array that is not known yet is an input, and its own source."""

    def __init__(self, parameters: Iterable[Any]) -> None:
        super().__init__()
        for leaf in filter(_is_floats, parameters):
            self.set(leaf, PARAMETERS)

    def of(self, x: Any) -> frozenset[object]:
        if is_view(x):
            return PARAMETERS
        if _is_floats(x) and x.size == 1:  # A gain says nothing about what it multiplies.
            return frozenset()
        if (sources := self.get(x)) is None:
            self.set(x, sources := frozenset({object()}))
        return sources

    def inputs(self, x: Any) -> frozenset[object]:
        return self.of(x) - PARAMETERS

    def add_input(self, x: Any) -> None:
        self.set(x, self.of(x) | {object()})

    def note(self, eqn: JaxprEqn, args: Sequence[Any], results: Sequence[Any]) -> None:
        pairs = zip(eqn.invars, args, strict=True)
        each = [self.of(arg) for var, arg in pairs if not isinstance(var, Literal)]
        sources = frozenset().union(*each)
        uses = jaxprs.MATRIX_USES if PARAMETERS in each else ("gather",)
        if sources - PARAMETERS and jaxprs.holds(eqn, uses):
            sources |= {ACTIVATIONS}
        for result in results:
            if self.get(result) is None:  # An inlined call has said more.
                self.set(result, sources)


def _is_floats(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray) and jnp.issubdtype(x.dtype, jnp.floating)
