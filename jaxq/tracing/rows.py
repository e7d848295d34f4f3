"""Rows of a weight that have become floats, followed until they turn out to be activations.

An embedding's rows and a position table are activations. `(w[:n] / 8).T` in a product is the
weight itself, rebuilt. Only what happens to the rows later tells the two apart.

`(x + w[:n]) @ v` and `(w[:n] + delta) @ x` even have the same trace, and differ in their `sources`.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxq.tracing import jaxprs
from jaxq.tracing.joined import is_view, views_in
from jaxq.tracing.policy import Policy
from jaxq.tracing.sources import ACTIVATIONS, PARAMETERS, ByArray, Sources
from jaxq.tracing.view import View

_JOINS = ("concatenate", "stack")
_CUTS = ("slice", "dynamic_slice", "split", "unstack")
# A small model looks up most of its vocabulary in an ordinary sentence.
_FEW_VALUES = 1 << 16


@dataclasses.dataclass(frozen=True, eq=False)
class _Origin:
    """The weight, without its arrays, and the use that turned its rows into floats.

    Attributes:
        is_summed: Whether an array as large was added, which may be activations or an update.
        is_fresh: Whether that sum has met no other array yet.
        is_batch: Whether that sum had more than two axes.
    """

    view: View
    use: str
    is_summed: bool = False
    is_fresh: bool = False
    is_batch: bool = False


class Rows:
    """The arrays that are still just some of a weight, perhaps scaled, updated or rearranged."""

    def __init__(self, parameters: Iterable[Any]) -> None:
        self._sources = Sources(parameters)
        self._origins: ByArray[_Origin] = ByArray()
        self._leaving: dict[int, dict[int, _Origin]] = {}

    def __contains__(self, x: object) -> bool:
        return self._origins.get(x) is not None

    def start(self, array: jax.Array, source: Any, use: str) -> None:
        """Follow an `array` that was made for `use`, if it is mostly the matrices in `source`."""
        self._sources.set(array, PARAMETERS)
        self._start(array, source, use)

    def start_look_up(self, rows: Any, view: View, use: str) -> None:
        """Follow looked-up `rows` that are much like the matrix itself, as a permutation's are."""
        if not is_view(rows) and rows.ndim == 2 and rows.size >= _FEW_VALUES:
            self._start(rows, view, use)

    def _start(self, array: jax.Array, source: Any, use: str) -> None:
        views = [view for view in views_in(source) if _rank(view) > 1 and not view.is_zero]
        if views and _is_near(array.size, sum(math.prod(view.shape) for view in views)):
            whole = dataclasses.replace(jax.tree.map(jax.typeof, views[0]), is_rows=False)
            self._origins.set(array, _Origin(whole, use))

    def enter(self, outer: Sequence[Any], inner: Sequence[Any]) -> None:
        """Follow a call's operands into its body."""
        for old, new in zip(outer, inner, strict=True):
            self._sources.set(new, self._sources.of(old))
            self._origins.set(new, self._origins.get(old))

    def enter_loop(self, start: Sequence[Any], carry: Sequence[Any]) -> None:
        """What a loop carries is also an input of its body, since any step may have changed it."""
        self.enter(start, carry)
        for x in carry:
            self._sources.add_input(x)

    def leave(self, eqn: JaxprEqn, results: list[Any]) -> list[Any]:
        """Follow the first `results` of a call's body out to those of the call."""
        origins = {place: own for place, x in enumerate(results) if (own := self._origins.get(x))}
        self._leaving.setdefault(id(eqn), {}).update(origins)
        return results

    def note(self, eqn: JaxprEqn, args: Sequence[Any], results: Sequence[Any]) -> None:
        """Take note of any equation, once it has its results."""
        self._sources.note(eqn, args, results)
        for place, origin in self._leaving.pop(id(eqn), {}).items():
            self._origins.set(results[place], origin)

    def follow(
        self, policy: Policy, eqn: JaxprEqn, args: Sequence[Any], results: Sequence[Any]
    ) -> None:
        """Follow rows through an equation on arrays alone, or tell `policy` of a matrix."""
        for side, origin in enumerate(map(self._origins.get, args)):
            if origin is None:
                continue
            if eqn.primitive.name not in jaxprs.MATRIX_USES:
                self._pass_on(origin, eqn, args, side, results)
            elif side < 2 and self._is_matrix(origin, eqn, args, side):
                later = f"{jaxprs.use_of(eqn)} takes the result as a matrix"
                policy.on_floats(origin.view, f"{origin.use}, as {later}")

    def _pass_on(
        self, origin: _Origin, eqn: JaxprEqn, args: Sequence[Any], side: int, results: Sequence[Any]
    ) -> None:
        """Follow operand number `side` into the results that are still much like it."""
        name, size = eqn.primitive.name, jaxprs.size(eqn.invars[side])
        pairs = list(zip(map(self._origins.get, args), map(jaxprs.size, eqn.invars), strict=True))
        other = max((n for each, n in pairs if each is not origin), default=0)
        is_sum = name == "add" and other >= size
        if is_sum and not origin.is_summed:
            is_batch = results[0].ndim > 2
            origin = dataclasses.replace(origin, is_summed=True, is_fresh=True, is_batch=is_batch)
        elif other > 1:
            origin = dataclasses.replace(origin, is_fresh=False)
        is_active = origin.is_batch or any(ACTIVATIONS in self._sources.of(x) for x in args)
        if origin.is_summed and not origin.is_fresh and is_active:
            return
        if name in _JOINS:
            size = sum(n for each, n in pairs if each)
        for result, var in zip(results, eqn.outvars, strict=True):
            if is_sum or (name in _CUTS and _rank(result) > 1) or _is_near(jaxprs.size(var), size):
                self._origins.set(result, origin)

    def _is_matrix(self, origin: _Origin, eqn: JaxprEqn, args: Sequence[Any], side: int) -> bool:
        """Whether operand number `side` of a product or a look-up is the weight in it."""
        own, other = self._sources.inputs(args[side]), self._sources.inputs(args[1 - side])
        is_apart = bool(other) and ACTIVATIONS not in own and own.isdisjoint(other)
        if origin.is_batch:  # It would have to be a matrix for each example.
            return is_apart and bool(own) and jaxprs.is_batched_product(eqn)
        if not origin.is_summed or (origin.is_fresh and side == 1):
            return bool(other) or not own
        return is_apart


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


def _rank(x: View | jax.Array) -> int:
    return sum(size > 1 for size in x.shape)


def _is_near(size: int, other: int) -> bool:
    return other < 2 * size < 4 * other
