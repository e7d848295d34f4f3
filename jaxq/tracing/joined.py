"""Weights that are concatenated, as for a fused projection, or broadcast, as by `vmap` of `cond`.

The parts stay apart, each with its own format, path and adapter, and operations are done on each.
A rule gets the interpreter's `call`, the equation and its operands.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxq.support.sharding import vary_alike
from jaxq.tracing import jaxprs
from jaxq.tracing.view import NoRuleError, View, with_size

Call = Callable[..., Any]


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
            raise NoRuleError("it is stacked inside the function; stack it beforehand", self)
        parts = [part.stacked() if is_view(part) else part for part in self.parts]
        return Joined(parts, self.axis - 1, self.repeats)


def is_view(x: object) -> bool:
    return isinstance(x, View | Joined)


def views_in(tree: Any) -> list[View]:
    leaves = jax.tree.leaves(tree, lambda x: isinstance(x, View))
    return [leaf for leaf in leaves if isinstance(leaf, View)]


def _concatenate(call: Call, eqn: JaxprEqn, *parts: Any) -> Joined:
    return Joined(list(parts), eqn.params["dimension"])


def _stack(call: Call, eqn: JaxprEqn, *parts: Any) -> Joined:
    axis = eqn.params["axis"]
    return Joined(call(lambda parts: [jnp.expand_dims(x, axis) for x in parts], parts), axis)


def _broadcast(call: Call, eqn: JaxprEqn, x: Any) -> Any:
    order, shape = list(eqn.params["broadcast_dimensions"]), jaxprs.result_type(eqn).shape
    if order != sorted(order) or 0 in shape:
        raise NoRuleError
    sizes = [x.shape[order.index(axis)] if axis in order else 1 for axis in range(len(shape))]
    result: Any = x.reshape(sizes) if isinstance(x, View) else _reshaped(call, x, sizes)
    for axis, (old, new) in enumerate(zip(sizes, shape, strict=True)):
        result = result if old == new else Joined([result], axis, new)
    if isinstance(x, Joined):
        return dataclasses.replace(result, mark=(x.mark, shape, *order))
    return result


def _each(call: Call, function: Callable[[jax.Array], Any], x: Joined, axis: int) -> Joined:
    return Joined(call(lambda parts: list(map(function, parts)), x.parts), axis, x.repeats)


def _elementwise(call: Call, eqn: JaxprEqn, x: Joined) -> Joined:
    return _each(call, lambda part: jaxprs.bind(eqn, part)[0], x, x.axis)


def _stop_gradient(call: Call, eqn: JaxprEqn, x: Joined) -> Joined:
    return lax.stop_gradient(x)


def _select(call: Call, eqn: JaxprEqn, which: Any, *cases: Any) -> Joined:
    """A mapped `cond` picks between a weight and its `stop_gradient`."""
    if not all(isinstance(case, Joined) and case.mark == cases[0].mark for case in cases):
        raise NoRuleError
    return cases[-1]


def _transpose(call: Call, eqn: JaxprEqn, x: Joined) -> Joined:
    order = eqn.params["permutation"]
    return _each(call, lambda part: part.transpose(order), x, order.index(x.axis))


def _reshape(call: Call, eqn: JaxprEqn, x: Joined) -> Joined:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        raise NoRuleError
    return _reshaped(call, x, jaxprs.result_type(eqn).shape)


def _reshaped(call: Call, x: Joined, shape: Sequence[int]) -> Joined:
    """A new axis must start where the joined one did, with whole entries in each part."""
    before = math.prod(x.shape[: x.axis])
    for axis in range(len(shape)):
        entry = math.prod(shape[:axis]) * math.prod(shape[axis + 1 :])
        fits = entry and not any(math.prod(part.shape) % entry for part in x.parts)
        if fits and math.prod(shape[:axis]) == before and x.repeats in (1, shape[axis]):
            new = with_size(shape, axis, -1)
            return _each(call, functools.partial(jnp.reshape, shape=new), x, axis)
    raise NoRuleError("the reshape mixes weights that were joined")


def _slice(call: Call, eqn: JaxprEqn, x: Joined) -> Joined:
    if jaxprs.result_type(eqn).shape[x.axis] != x.shape[x.axis]:
        raise NoRuleError("the slice cuts across weights that were joined")
    strides = eqn.params["strides"] or [1] * len(x.shape)
    index = list(map(slice, eqn.params["start_indices"], eqn.params["limit_indices"], strides))
    index[x.axis] = slice(None)
    return _each(call, lambda part: part[tuple(index)], x, x.axis)


def _dot_general(call: Call, eqn: JaxprEqn, *operands: Any) -> jax.Array:
    side = int(isinstance(operands[1], Joined))
    joined, other = operands[side], operands[1 - side]
    contracted, batch = eqn.params["dimension_numbers"]
    free = [
        (own, axis)
        for own, operand in enumerate(operands)
        for axis in range(len(operand.shape))
        if axis not in (*batch[own], *contracted[own])
    ]
    # The joined axis, as the result and the other operand have it, if they do.
    result_axes = [*((side, axis) for axis in batch[side]), *free]
    place = result_axes.index((side, joined.axis)) if (side, joined.axis) in result_axes else None
    pairs = zip(*((*batch[own], *contracted[own]) for own in (side, 1 - side)), strict=True)
    paired = dict(pairs).get(joined.axis)

    def product(part: jax.Array, x: jax.Array) -> jax.Array:
        return jaxprs.bind(eqn, *vary_alike(*((x, part) if side else (part, x))))[0]

    def by_parts(parts: list[jax.Array], x: jax.Array) -> jax.Array:
        ends = list(itertools.accumulate(part.shape[joined.axis] for part in parts))
        pieces = [x] * len(parts) if paired is None else jnp.split(x, ends[:-1], paired)
        products = list(map(product, parts, pieces))
        if place is None:
            return functools.reduce(jnp.add, products)
        return jnp.concatenate(products, place)

    def as_rows(parts: list[jax.Array], x: jax.Array) -> jax.Array:
        assert paired is not None

        def one(x: jax.Array) -> jax.Array:
            return product(parts[0], jnp.expand_dims(x, paired)).squeeze(place)

        return jax.vmap(one, paired, place)(x)

    if joined.repeats > 1 and None in (paired, place):
        raise NoRuleError("it is repeated along an axis that is no batch axis", joined)
    return call(as_rows if joined.repeats > 1 else by_parts, joined.parts, other)


JOINING: dict[str, Callable[..., Any]] = {
    "concatenate": _concatenate,
    "stack": _stack,
    "broadcast_in_dim": _broadcast,
}
# For equations that have a `Joined` operand.
ON_JOINED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["convert_element_type", "copy", "name", "pvary"], _elementwise),
    "stop_gradient": _stop_gradient,
    "select_n": _select,
    "transpose": _transpose,
    "reshape": _reshape,
    "squeeze": _reshape,
    "slice": _slice,
    "dot_general": _dot_general,
}
