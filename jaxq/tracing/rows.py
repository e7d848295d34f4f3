"""Rows of a weight that have become floats, followed until they turn out to be activations.

An embedding's rows and a position table are activations. `(w[:n] / 8).T` in a product is the
weight itself, rebuilt. Only what happens to the rows later tells the two apart.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxq.tracing import jaxprs
from jaxq.tracing.joined import is_view, views_in
from jaxq.tracing.policy import Policy
from jaxq.tracing.view import View

_PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
# A small model looks up most of its vocabulary in an ordinary sentence.
_FEW_VALUES = 1 << 16


@dataclasses.dataclass(frozen=True, eq=False)
class _Origin:
    """`is_summed` says that another matrix was added, which may be activations or an update."""

    view: View
    use: str
    is_summed: bool = False


class Rows:
    """The arrays that are still just some of a weight, perhaps scaled or rearranged."""

    def __init__(self) -> None:
        # Holding each array keeps its id from being used again.
        self._followed: dict[int, tuple[Any, _Origin]] = {}

    def __contains__(self, x: object) -> bool:
        return id(x) in self._followed

    def start(self, array: jax.Array, source: Any, use: str) -> None:
        """Follow an `array` that was made for `use`, if it is mostly the matrices in `source`."""
        views = [view for view in views_in(source) if _rank(view) > 1 and not view.is_zero]
        if views and _is_near(array.size, sum(math.prod(view.shape) for view in views)):
            whole = dataclasses.replace(views[0], is_rows=False)
            self._followed[id(array)] = array, _Origin(whole, use)

    def start_look_up(self, rows: Any, view: View, use: str) -> None:
        """Follow looked-up `rows` that are much like the matrix itself, as a permutation's are."""
        if not is_view(rows) and rows.ndim == 2 and rows.size >= _FEW_VALUES:
            self.start(rows, view, use)

    def enter(self, outer: Sequence[Any], inner: Sequence[Any]) -> None:
        """Follow a call's operands into its body."""
        for old, new in zip(outer, inner, strict=True):
            if old in self:
                self._followed[id(new)] = new, self._followed[id(old)][1]

    def follow(
        self, policy: Policy, eqn: JaxprEqn, args: Sequence[Any], results: Sequence[Any]
    ) -> None:
        """Take note of an equation on arrays alone."""
        origins = [self._followed[id(arg)][1] if arg in self else None for arg in args]
        name, sizes = eqn.primitive.name, [jaxprs.size(var) for var in eqn.invars]
        for side, (origin, size) in enumerate(zip(origins, sizes, strict=True)):
            if origin is None:
                continue
            pairs = zip(origins, sizes, strict=True)
            other = max((n for each, n in pairs if each is not origin), default=0)
            if origin.is_summed:  # An updated matrix goes straight to the right of a product.
                is_matrix, goes_on = name in _PRODUCTS and side == 1 and other > 1, other <= 1
            else:
                is_matrix, goes_on = name in (*_PRODUCTS, "gather"), True
                if name == "add" and other >= size:
                    goes_on = results[0].ndim == 2
                    origin = dataclasses.replace(origin, is_summed=True)
            if is_matrix:
                later = f"{jaxprs.use_of(eqn)} takes the result as a matrix"
                policy.on_floats(origin.view, f"{origin.use}, as {later}")
            if is_matrix or not goes_on:
                continue
            for result, var in zip(results, eqn.outvars, strict=True):
                if _is_near(jaxprs.size(var), size):
                    self._followed[id(result)] = result, origin


def added_table(eqn: JaxprEqn, args: Sequence[Any]) -> Any:
    """The matrix that `eqn` adds to an array at least as large, if any.

    That is all that a trace shows of `x + positions[: len(x)]` at the table's full length.
    """
    if eqn.primitive.name != "add" or all(map(is_view, args)):
        return None
    table, other = args if is_view(args[0]) else args[::-1]
    views = views_in(table)
    is_matrix = all(_rank(view) <= 2 for view in views)
    is_whole = not all(view.is_rows for view in views)
    fits = math.prod(table.shape) <= math.prod(getattr(other, "shape", ()))
    return table if is_matrix and is_whole and fits else None


def _rank(view: View) -> int:
    return sum(size > 1 for size in view.shape)


def _is_near(size: int, other: int) -> bool:
    return other < 2 * size < 4 * other
