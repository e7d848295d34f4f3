"""Rules for the primitives that hold a jaxpr. Each is issued again through its public function."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxq.tracing import jaxprs, mapping
from jaxq.tracing.joined import Joined, is_view, views_in
from jaxq.tracing.rules.table import ANY, Interpreter, restored, rule
from jaxq.tracing.view import View


@rule(*jaxprs.PLAIN_CALLS, on=ANY)
def _inline(interpreter: Interpreter, eqn: JaxprEqn, *args: Any) -> list[Any]:
    return interpreter.evaluate(jaxprs.body(eqn), *args)


@rule("remat2", on=ANY)
def _remat(interpreter: Interpreter, eqn: JaxprEqn, *args: Any) -> list[Any]:
    def body(*inner: Any) -> list[Any]:
        interpreter.rows.enter(args, inner)
        return interpreter.rows.leave(eqn, interpreter.evaluate(eqn.params["jaxpr"], *inner))

    prevent_cse = eqn.params["prevent_cse"]
    prevent_cse = any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse
    # A new `checkpoint` is not one that a backward pass made, and so has no barrier of its own.
    operands = (
        lax.optimization_barrier(args) if prevent_cse and eqn.params["differentiated"] else args
    )
    return jax.checkpoint(body, prevent_cse=prevent_cse, policy=eqn.params["policy"])(*operands)


def _passed_on(
    jaxpr: Any, inputs: Sequence[Any], first_input: int, first_output: int = 0
) -> dict[int, Any]:
    """The views among `inputs` that a loop's body returns as it got them, in the same place."""
    body, _ = jaxprs.opened(jaxpr)
    pairs = zip(inputs, body.invars[first_input:], body.outvars[first_output:], strict=False)
    return {i: x for i, (x, old, new) in enumerate(pairs) if is_view(x) and old is new}


def _carrying(
    interpreter: Interpreter, eqn: JaxprEqn, values: Sequence[Any], fixed: dict[int, Any]
) -> list[Any]:
    """What a loop carries: nothing in the place of a `fixed` view."""
    rest = [None if index in fixed else value for index, value in enumerate(values)]
    return interpreter.floats(rest, eqn, "the loop changes it or returns it")


@rule("scan", on=ANY)
def _scan(interpreter: Interpreter, eqn: JaxprEqn, *args: Any) -> list[Any]:
    jaxpr, (first, count) = eqn.params["jaxpr"], jaxprs.scan_counts(eqn)
    constants, start, xs = args[:first], args[first : first + count], args[first + count :]
    if any(map(_is_list, xs)):
        return _unrolled(interpreter, eqn, constants, start, xs)
    fixed = _passed_on(jaxpr, start, first)
    body, _ = jaxprs.opened(jaxpr)
    sliced = {id(var): x for var, x in zip(body.invars[first + count :], xs, strict=True)}
    stacks = (sliced.get(id(var)) for var in body.outvars[count:])
    returned = {index: x for index, x in enumerate(stacks) if is_view(x)}

    def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
        interpreter.rows.enter(xs, x)
        interpreter.rows.enter_loop(first_carry, carry)
        results = interpreter.evaluate(jaxpr, *constants, *restored(carry, fixed), *x)
        carry = _carrying(interpreter, eqn, results[:count], fixed)
        # A layer's weight may be a result, as it is for the backward pass. `scan` stacks it again.
        ys = results[count:]
        packed = {i: y for i, y in enumerate(ys) if isinstance(y, View) and not y.is_rows}
        floats = _carrying(interpreter, eqn, ys, packed | returned)
        interpreter.rows.leave(eqn, [*carry, *floats])
        return carry, restored(floats, {i: y for i, y in packed.items() if i not in returned})

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    stacked = [x.stacked() if is_view(x) else x for x in xs]
    first_carry = _carrying(interpreter, eqn, start, fixed)
    carry, ys = lax.scan(step, first_carry, stacked, **options)
    ys = [y.unstacked() if isinstance(y, View) else y for y in ys]
    return [*restored(carry, fixed), *restored(ys, returned)]


def _is_list(x: Any) -> bool:
    """Whether `x` is layers that were stacked inside the function."""
    return isinstance(x, Joined) and x.axis == 0


def _unrolled(
    interpreter: Interpreter, eqn: JaxprEqn, constants: Any, carry: Any, xs: Sequence[Any]
) -> list[Any]:
    """A scan as a Python loop, in which each layer keeps its own format and is never copied."""

    def entries(x: Any) -> list[Any]:
        if _is_list(x):
            return [entry for part in x.parts for entry in entries(part)] * x.repeats
        return interpreter.call(
            lambda x: [lax.index_in_dim(x, i, 0, False) for i in range(len(x))], x
        )

    direction, count, steps = -1 if eqn.params["reverse"] else 1, len(carry), []
    for x in list(zip(*map(entries, xs), strict=True))[::direction]:
        interpreter.rows.enter(xs, x)
        results = interpreter.evaluate(eqn.params["jaxpr"], *constants, *carry, *x)
        carry = results[:count]
        steps.append(results[count:])
    stacks = (interpreter.call(jnp.stack, ys) for ys in zip(*steps[::direction], strict=True))
    return [*carry, *stacks]


@rule("while", on=ANY)
def _while(interpreter: Interpreter, eqn: JaxprEqn, *args: Any) -> list[Any]:
    first, count = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    start = args[first + count :]
    fixed = _passed_on(eqn.params["body_jaxpr"], start, count)

    def run(name: str, constants: Sequence[Any], carry: list[Any]) -> list[Any]:
        return interpreter.evaluate(eqn.params[name], *constants, *restored(carry, fixed))

    def goes_on(carry: list[Any]) -> Any:
        return run("cond_jaxpr", args[:first], carry)[0]

    def step(carry: list[Any]) -> list[Any]:
        interpreter.rows.enter_loop(first_carry, carry)
        results = run("body_jaxpr", args[first : first + count], carry)
        results = interpreter.rows.leave(eqn, _carrying(interpreter, eqn, results, fixed))
        if not jaxprs.opened(eqn.params["cond_jaxpr"])[0].outvars[0].aval.shape:
            return results
        # Under `vmap`, the examples that have finished keep their values.
        active = goes_on(carry)

        def kept(new: jax.Array, old: jax.Array) -> jax.Array:
            return lax.select(lax.broadcast_in_dim(active, old.shape, range(active.ndim)), new, old)

        return jax.tree.map(kept, results, carry)

    first_carry = _carrying(interpreter, eqn, start, fixed)
    return restored(lax.while_loop(lambda carry: jnp.any(goes_on(carry)), step, first_carry), fixed)


@rule("cond", on=ANY)
def _cond(interpreter: Interpreter, eqn: JaxprEqn, index: jax.Array, *args: Any) -> list[Any]:
    def branch(jaxpr: Any, *inner: Any) -> list[Any]:
        return interpreter.results(eqn, jaxpr, args, inner, "a branch returns it")

    branches = [functools.partial(branch, jaxpr) for jaxpr in eqn.params["branches"]]
    if platforms := eqn.params.get("branches_platforms"):
        pairs = zip(platforms, branches, strict=True)
        named = {name: branch for names, branch in pairs for name in names or ["default"]}
        return lax.platform_dependent(*args, **named)
    # Collectives count as effects, and need the name of the caller's own `vmap`.
    if eqn.effects or not any(view.is_packed for view in views_in(args)):
        return lax.switch(index, branches, *args)
    return mapping.switch(index, branches, *args)


@rule("shard_map", on=("view", "rows"))
def _shard_map(interpreter: Interpreter, eqn: JaxprEqn, *args: Any) -> list[Any]:
    mesh, manual = eqn.params["mesh"], eqn.params["newly_manual_axes"]

    def split(arg: Any, spec: Any) -> tuple[Any, Any]:
        return arg.sharded(mesh, spec) if isinstance(arg, View) else (arg, spec)

    def body(*inner: Any) -> tuple[Any, ...]:
        return tuple(interpreter.results(eqn, eqn.params["jaxpr"], args, inner, "it is returned"))

    args, specs = zip(*map(split, args, eqn.params["in_specs"]), strict=True)
    options = {"mesh": mesh, "axis_names": manual, "check_vma": eqn.params["check_vma"]}
    out_specs = tuple(eqn.params["out_specs"])
    return list(jax.shard_map(body, in_specs=specs, out_specs=out_specs, **options)(*args))
