"""Evaluating a jaxpr so that it pauses at each product with a weight.

A run is a generator. It yields the product that it has reached, and is sent the floats to multiply
by. Loops and branches that hold weights are followed in Python. What lies between two products is
compiled as one function.
"""

import collections
import functools
from collections.abc import Callable, Generator, Hashable, MutableMapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jaxq.calibration.operands import is_product
from jaxq.calibration.pieces import Piece, Spans, cut_or_joined, rearranged
from jaxq.calibration.shelf import Held, Shelf
from jaxq.tracing import jaxprs

_CALLS = (*jaxprs.PLAIN_CALLS, *jaxprs.CUSTOM_DERIVATIVES, "remat2")


class Product(NamedTuple):
    """An equation with `piece` as operand number `side`. `operands` are the others."""

    eqn: JaxprEqn
    side: int
    piece: Piece
    operands: list[Held]


Value = Held | Piece | Spans
Run = Generator[Product, jax.Array, list[Value]]


class Stepper:
    """Makes runs. `floats` gives a piece's values, for any use but a product."""

    def __init__(self, shelf: Shelf, floats: Callable[[Piece], jax.Array]) -> None:
        self._shelf, self._floats = shelf, floats
        # The same functions, by the identity of their equations and by what those compute.
        self._placed: dict[tuple[Any, ...], Any] = {}
        self._compiled: dict[Hashable, Any] = {}

    def run(self, jaxpr: Any, args: list[Value]) -> Run:
        jaxpr, constants = jaxprs.opened(jaxpr)
        eqns = jaxprs.live_equations(jaxpr)
        inputs = dict(zip(jaxpr.invars, args, strict=True))
        inputs.update(zip(jaxpr.constvars, map(Held, constants), strict=True))
        computed: dict[Any, Value] = {}
        values = collections.ChainMap(computed, inputs)
        last_use = {
            var: place for place, eqn in enumerate(eqns) for var in jaxprs.variables(eqn.invars)
        }
        last_use |= dict.fromkeys(jaxprs.variables(jaxpr.outvars), len(eqns))
        pending: list[JaxprEqn] = []

        def read(var: Any) -> Any:
            return Held(var.val) if isinstance(var, Literal) else values.get(var)

        def catch_up(place: int, needed: Sequence[Any]) -> None:
            """Compute no more than is needed now, and keep no more than is needed later."""
            due, pending[:] = _leading_to(pending, needed)
            awaited = {var for eqn in pending for var in jaxprs.variables(eqn.invars)}

            def is_live(var: Any) -> bool:
                return var in awaited or last_use.get(var, -1) >= place

            self._compute(due, values, [v for eqn in due for v in eqn.outvars if is_live(v)])
            for var in [var for var in computed if not is_live(var)]:
                del computed[var]

        for place, eqn in enumerate(eqns):
            is_piece = [isinstance(read(var), Piece | Spans) for var in eqn.invars]
            if any(is_piece) and (piece := rearranged(eqn, read(eqn.invars[0]))):
                values[eqn.outvars[0]] = piece
            elif any(is_piece):
                catch_up(place, eqn.invars)
                run = self._follow(eqn, list(map(read, eqn.invars)))
                values.update(zip(eqn.outvars, (yield from run), strict=True))
            else:
                pending.append(eqn)
        catch_up(len(eqns), jaxpr.outvars)
        return list(map(read, jaxpr.outvars))

    def _compute(
        self, eqns: Sequence[JaxprEqn], values: MutableMapping[Any, Value], wanted: Any
    ) -> None:
        if not eqns:
            return
        given = list(
            dict.fromkeys(
                var for eqn in eqns for var in jaxprs.variables(eqn.invars) if var in values
            )
        )
        key = *map(id, eqns), *wanted  # The entry keeps the equations, and so their ids, alive.
        if key not in self._placed:
            function = jax.jit(functools.partial(_evaluate, tuple(eqns), given, wanted))
            form = jaxprs.form(eqns, given, wanted)  # Layers that are alike are compiled once.
            self._placed[key] = self._compiled.setdefault(form, function), eqns
        results = self._placed[key][0](*(self._array(values[var], var) for var in given))
        values.update(zip(wanted, map(self._shelf.hold, results), strict=True))

    def _array(self, value: Value, var: Any) -> Any:
        if isinstance(value, Spans):
            return value.of([self._array(piece, var) for piece in value.pieces])
        return (
            value.get() if isinstance(value, Held) else self._floats(value).astype(var.aval.dtype)
        )

    def _follow(self, eqn: JaxprEqn, args: list[Any]) -> Run:
        """An equation that has a piece among its operands."""
        name, params, first = eqn.primitive.name, eqn.params, args[0]
        sides = [side for side, arg in enumerate(args) if not isinstance(arg, Held)]
        stacks = sides == [0] and isinstance(first, Piece) and first.is_stack
        if len(sides) == 1 and is_product(eqn, side := sides[0]):
            args[side] = yield from _operand(eqn, side, args)
        elif name in _CALLS:
            return (yield from self.run(jaxprs.body(eqn), args))
        elif name == "cond" and not params.get("branches_platforms"):
            return (yield from self.run(params["branches"][int(first.get())], args[1:]))
        elif name == "scan" and params["length"]:
            return (yield from self._scan(eqn, args))
        elif name == "while" and not jaxprs.opened(params["cond_jaxpr"])[0].outvars[0].aval.shape:
            return (yield from self._while(params, args))
        elif stacks and name == "unstack" and params["axis"] == 0:
            return [first.entry(index) for index in range(len(eqn.outvars))]
        elif stacks and name in ("slice", "dynamic_slice"):
            count, *rest = first.arrangement.shape
            if jaxprs.result_type(eqn).shape == (1, *rest):
                start = params["start_indices"][0] if name == "slice" else args[1].get()
                entry = first.entry(min(max(int(start), 0), count - 1))
                return [entry.reshape(1, *rest)]
        if spans := cut_or_joined(eqn, args):
            return list(spans)
        arrays = map(self._array, args, eqn.invars)
        return [self._shelf.hold(result) for result in jaxprs.bind(eqn, *arrays)]

    def _scan(self, eqn: JaxprEqn, args: list[Value]) -> Run:
        (first, count), body = jaxprs.scan_counts(eqn), eqn.params["jaxpr"]
        constants, carry, xs = args[:first], args[first : first + count], args[first + count :]
        direction = -1 if eqn.params["reverse"] else 1

        def entry(x: Value, var: Any, index: int) -> Value:
            if (isinstance(x, Piece) and x.is_stack) or (isinstance(x, Spans) and x.is_list):
                return x.entry(index)
            return self._shelf.hold(lax.dynamic_index_in_dim(self._array(x, var), index, 0, False))

        steps = []
        for index in range(eqn.params["length"])[::direction]:
            entries = map(functools.partial(entry, index=index), xs, eqn.invars[first + count :])
            results = yield from self.run(body, [*constants, *carry, *entries])
            carry = results[:count]
            steps.append(results[count:])

        def stacked(ys: Sequence[Value], var: Any) -> Value:
            return self._shelf.hold(jnp.stack([self._array(y, var) for y in ys[::direction]]))

        return [*carry, *map(stacked, zip(*steps, strict=True), eqn.outvars[count:])]

    def _while(self, params: Any, args: list[Value]) -> Run:
        first, count = params["cond_nconsts"], params["body_nconsts"]
        carry = args[first + count :]
        while True:
            (goes_on,) = yield from self.run(params["cond_jaxpr"], [*args[:first], *carry])
            if not (isinstance(goes_on, Held) and goes_on.get()):
                return carry
            carry = yield from self.run(params["body_jaxpr"], args[first : first + count] + carry)


def _operand(eqn: JaxprEqn, side: int, args: list[Any]) -> Generator[Product, jax.Array, Value]:
    """Pause for each weight in operand number `side` of a product."""
    own, others = args[side], [arg for arg in args if isinstance(arg, Held)]
    dtype = eqn.invars[side].aval.dtype  # type: ignore[attr-defined]
    if isinstance(own, Piece):
        return Held((yield Product(eqn, side, own, others)).astype(dtype))
    if not own.are_outputs(eqn, side):
        return own
    floats = []
    for piece in own.pieces:
        floats.append((yield Product(eqn, side, piece, others)).astype(dtype))
    return Held(own.of(floats))


def _leading_to(
    eqns: list[JaxprEqn], wanted: Sequence[Any]
) -> tuple[list[JaxprEqn], list[JaxprEqn]]:
    """The equations that `wanted` or an effect depends on, and the others."""
    due = jaxprs.needed_for(eqns, wanted)
    ids = set(map(id, due))
    return due, [eqn for eqn in eqns if id(eqn) not in ids]


def _evaluate(eqns: Sequence[JaxprEqn], given: Any, wanted: Any, *args: Any) -> list[Any]:
    return jaxprs.evaluate(eqns, dict(zip(given, args, strict=True)), wanted)
