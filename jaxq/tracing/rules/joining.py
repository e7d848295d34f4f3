"""Rules that join weights, and those that then work on each part."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxq.support.sharding import vary_alike
from jaxq.tracing import jaxprs
from jaxq.tracing.joined import Joined
from jaxq.tracing.rules.table import JOINED, WEIGHTS, Interpreter, rule
from jaxq.tracing.view import NoRuleError, View, with_size


@rule("concatenate", on=WEIGHTS)
def _concatenate(interpreter: Interpreter, eqn: JaxprEqn, *parts: Any) -> Joined:
    return Joined(list(parts), eqn.params["dimension"])


@rule("stack", on=WEIGHTS)
def _stack(interpreter: Interpreter, eqn: JaxprEqn, *parts: Any) -> Joined:
    axis = eqn.params["axis"]
    return Joined(
        interpreter.call(lambda parts: [jnp.expand_dims(x, axis) for x in parts], parts), axis
    )


@rule("broadcast_in_dim", on=WEIGHTS)
def _broadcast(interpreter: Interpreter, eqn: JaxprEqn, x: Any) -> Any:
    order, shape = list(eqn.params["broadcast_dimensions"]), jaxprs.result_type(eqn).shape
    if order != sorted(order) or 0 in shape:
        raise NoRuleError
    sizes = [x.shape[order.index(axis)] if axis in order else 1 for axis in range(len(shape))]
    result: Any = x.reshape(sizes) if isinstance(x, View) else _reshaped(interpreter, x, sizes)
    for axis, (old, new) in enumerate(zip(sizes, shape, strict=True)):
        result = result if old == new else Joined([result], axis, new)
    if isinstance(x, Joined):
        return dataclasses.replace(result, mark=(x.mark, shape, *order))
    return result


def _each(
    interpreter: Interpreter, function: Callable[[jax.Array], Any], x: Joined, axis: int
) -> Joined:
    return Joined(
        interpreter.call(lambda parts: list(map(function, parts)), x.parts), axis, x.repeats
    )


@rule("convert_element_type", "copy", "name", "pvary", "sharding_constraint", on=JOINED)
def _elementwise(interpreter: Interpreter, eqn: JaxprEqn, x: Joined) -> Joined:
    return _each(interpreter, lambda part: jaxprs.bind(eqn, part)[0], x, x.axis)


@rule("select_n", on=JOINED)
def _select(interpreter: Interpreter, eqn: JaxprEqn, which: Any, *cases: Any) -> Joined:
    """A mapped `cond` picks between a weight and its `stop_gradient`."""
    if not all(isinstance(case, Joined) and case.mark == cases[0].mark for case in cases):
        raise NoRuleError
    return cases[-1]


@rule("transpose", on=JOINED)
def _transpose(interpreter: Interpreter, eqn: JaxprEqn, x: Joined) -> Joined:
    order = eqn.params["permutation"]
    return _each(interpreter, lambda part: part.transpose(order), x, order.index(x.axis))


@rule("reshape", "squeeze", on=JOINED)
def _reshape(interpreter: Interpreter, eqn: JaxprEqn, x: Joined) -> Joined:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        raise NoRuleError
    return _reshaped(interpreter, x, jaxprs.result_type(eqn).shape)


def _reshaped(interpreter: Interpreter, x: Joined, shape: Sequence[int]) -> Joined:
    """A new axis must start where the joined one did, with whole entries in each part."""
    before = math.prod(x.shape[: x.axis])
    for axis in range(len(shape)):
        entry = math.prod(shape[:axis]) * math.prod(shape[axis + 1 :])
        fits = entry and not any(math.prod(part.shape) % entry for part in x.parts)
        if fits and math.prod(shape[:axis]) == before and x.repeats in (1, shape[axis]):
            new = with_size(shape, axis, -1)
            return _each(interpreter, functools.partial(jnp.reshape, shape=new), x, axis)
    raise NoRuleError("the reshape mixes weights that were joined")


@rule("slice", on=JOINED)
def _slice(interpreter: Interpreter, eqn: JaxprEqn, x: Joined) -> Joined:
    if jaxprs.result_type(eqn).shape[x.axis] != x.shape[x.axis]:
        raise NoRuleError("the slice cuts across weights that were joined")
    strides = eqn.params["strides"] or [1] * len(x.shape)
    index = list(map(slice, eqn.params["start_indices"], eqn.params["limit_indices"], strides))
    index[x.axis] = slice(None)
    return _each(interpreter, lambda part: part[tuple(index)], x, x.axis)


@rule("dot_general", on=JOINED)
def _dot_general(interpreter: Interpreter, eqn: JaxprEqn, *operands: Any) -> jax.Array:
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
    return interpreter.call(as_rows if joined.repeats > 1 else by_parts, joined.parts, other)
