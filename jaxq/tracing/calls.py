"""Rules for the primitives that hold a jaxpr. Each is issued again through its public function.

A rule gets the interpreter, the equation and its operands, of which one or more is a view or
holds a weight's rows.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from jaxq.tracing import jaxprs, mapping
from jaxq.tracing.joined import is_view, views_in
from jaxq.tracing.rows import Rows
from jaxq.tracing.view import View


class Interpreter(Protocol):
    @property
    def rows(self) -> Rows: ...
    def evaluate(self, jaxpr: Any, *args: Any) -> list[Any]: ...
    def call(self, function: Callable[..., Any], *args: Any) -> Any: ...
    def floats(self, values: Sequence[Any], eqn: JaxprEqn, why: str = "") -> list[Any]: ...


def _inline(interpreter: Interpreter, eqn: JaxprEqn, *args: Any) -> list[Any]:
    (jaxpr,) = (eqn.params[name] for name in ("jaxpr", "call_jaxpr") if name in eqn.params)
    return interpreter.evaluate(jaxpr, *args)


def _remat(interpreter: Interpreter, eqn: JaxprEqn, *args: Any) -> list[Any]:
    def body(*inner: Any) -> list[Any]:
        interpreter.rows.enter(args, inner)
        return interpreter.evaluate(eqn.params["jaxpr"], *inner)

    prevent_cse = eqn.params["prevent_cse"]
    prevent_cse = any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse
    return jax.checkpoint(body, prevent_cse=prevent_cse, policy=eqn.params["policy"])(*args)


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


def _restored(values: Sequence[Any], fixed: dict[int, Any]) -> list[Any]:
    return [fixed.get(index, value) for index, value in enumerate(values)]


def _scan(interpreter: Interpreter, eqn: JaxprEqn, *args: Any) -> list[Any]:
    jaxpr, (first, count) = eqn.params["jaxpr"], jaxprs.scan_counts(eqn)
    constants, start, xs = args[:first], args[first : first + count], args[first + count :]
    fixed = _passed_on(jaxpr, start, first)
    body, _ = jaxprs.opened(jaxpr)
    sliced = {id(var): x for var, x in zip(body.invars[first + count :], xs, strict=True)}
    stacks = (sliced.get(id(var)) for var in body.outvars[count:])
    returned = {index: x for index, x in enumerate(stacks) if is_view(x)}

    def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
        interpreter.rows.enter(xs, x)
        results = interpreter.evaluate(jaxpr, *constants, *_restored(carry, fixed), *x)
        carry = _carrying(interpreter, eqn, results[:count], fixed)
        # A layer's weight may be a result, as it is for the backward pass. `scan` stacks it again.
        ys = results[count:]
        packed = {i: y for i, y in enumerate(ys) if isinstance(y, View) and not y.is_rows}
        floats = _carrying(interpreter, eqn, ys, packed | returned)
        return carry, _restored(floats, {i: y for i, y in packed.items() if i not in returned})

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    stacked = [x.stacked() if is_view(x) else x for x in xs]
    carry, ys = lax.scan(step, _carrying(interpreter, eqn, start, fixed), stacked, **options)
    ys = [y.unstacked() if isinstance(y, View) else y for y in ys]
    return [*_restored(carry, fixed), *_restored(ys, returned)]


def _while(interpreter: Interpreter, eqn: JaxprEqn, *args: Any) -> list[Any]:
    first, count = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    start = args[first + count :]
    fixed = _passed_on(eqn.params["body_jaxpr"], start, count)

    def run(name: str, constants: Sequence[Any], carry: list[Any]) -> list[Any]:
        return interpreter.evaluate(eqn.params[name], *constants, *_restored(carry, fixed))

    def goes_on(carry: list[Any]) -> Any:
        return run("cond_jaxpr", args[:first], carry)[0]

    def step(carry: list[Any]) -> list[Any]:
        results = run("body_jaxpr", args[first : first + count], carry)
        results = _carrying(interpreter, eqn, results, fixed)
        if not jaxprs.opened(eqn.params["cond_jaxpr"])[0].outvars[0].aval.shape:
            return results
        # Under `vmap`, the examples that have finished keep their values.
        active = goes_on(carry)

        def kept(new: jax.Array, old: jax.Array) -> jax.Array:
            return lax.select(lax.broadcast_in_dim(active, old.shape, range(active.ndim)), new, old)

        return jax.tree.map(kept, results, carry)

    carry = _carrying(interpreter, eqn, start, fixed)
    return _restored(lax.while_loop(lambda carry: jnp.any(goes_on(carry)), step, carry), fixed)


def _cond(interpreter: Interpreter, eqn: JaxprEqn, index: jax.Array, *args: Any) -> list[Any]:
    def branch(jaxpr: Any, *inner: Any) -> list[Any]:
        interpreter.rows.enter(args, inner)
        return interpreter.floats(interpreter.evaluate(jaxpr, *inner), eqn, "a branch returns it")

    branches = [functools.partial(branch, jaxpr) for jaxpr in eqn.params["branches"]]
    if platforms := eqn.params.get("branches_platforms"):
        pairs = zip(platforms, branches, strict=True)
        named = {name: branch for names, branch in pairs for name in names or ["default"]}
        return lax.platform_dependent(*args, **named)
    # Collectives count as effects, and need the name of the caller's own `vmap`.
    if eqn.effects or not any(view.is_packed for view in views_in(args)):
        return lax.switch(index, branches, *args)
    return mapping.switch(index, branches, *args)


def _shard_map(interpreter: Interpreter, eqn: JaxprEqn, *args: Any) -> list[Any]:
    mesh, manual = eqn.params["mesh"], eqn.params["newly_manual_axes"]

    def split(arg: Any, spec: Any) -> tuple[Any, Any]:
        return arg.sharded(mesh, spec) if isinstance(arg, View) else (arg, spec)

    def body(*args: Any) -> tuple[Any, ...]:
        results = interpreter.evaluate(eqn.params["jaxpr"], *args)
        return tuple(interpreter.floats(results, eqn, "it is returned"))

    args, specs = zip(*map(split, args, eqn.params["in_specs"]), strict=True)
    options = {"mesh": mesh, "axis_names": manual, "check_vma": eqn.params["check_vma"]}
    out_specs = tuple(eqn.params["out_specs"])
    return list(jax.shard_map(body, in_specs=specs, out_specs=out_specs, **options)(*args))


def _custom_derivative(interpreter: Interpreter, eqn: JaxprEqn, *args: Any) -> list[Any]:
    """The user's rule is traced on floats, and interpreted too.

    A weight is a constant. Its low-rank update goes in beside it, only to carry the derivative.
    """
    views = {index: arg for index, arg in enumerate(args) if isinstance(arg, View)}

    def primal(views: dict[int, Any], arrays: list[Any]) -> list[Any]:
        results = interpreter.evaluate(eqn.params["call_jaxpr"], *_restored(arrays, views))
        return interpreter.floats(results, eqn, "it is returned")

    def original(arrays: list[Any], perturbed: list[bool]) -> tuple[Callable[..., Any], list[Any]]:
        """The float function of the operands that are differentiated, and those operands."""

        def function(*chosen: Any) -> list[Any]:
            supply = iter(chosen)
            pairs = zip(arrays, perturbed, strict=True)
            return list(jaxprs.bind(eqn, *(next(supply) if is_in else x for x, is_in in pairs)))

        return function, [x for x, is_in in zip(arrays, perturbed, strict=True) if is_in]

    def refuse_training(perturbed: Any) -> None:
        for index, flags in perturbed.items():
            if any(jax.tree.leaves(flags.source)):
                raise TypeError(
                    f"{views[index].path} passes through {jaxprs.use_of(eqn)}, where its scales "
                    "cannot be trained; apply jax.lax.stop_gradient to it"
                )

    arrays = [arg.update_floats() if index in views else arg for index, arg in enumerate(args)]
    if eqn.primitive.name == "custom_jvp_call":
        return _with_jvp(interpreter, primal, original, refuse_training)(views, arrays)
    return _with_vjp(interpreter, primal, original, refuse_training)(views, arrays)


def _with_jvp(interpreter: Interpreter, primal: Any, original: Any, refuse_training: Any) -> Any:
    def is_live(tangent: Any) -> bool:
        return tangent is not None and not isinstance(tangent, SymbolicZero)

    def rule(primals: Any, tangents: Any) -> Any:
        (views, arrays), (view_dots, dots) = primals, tangents
        refuse_training(jax.tree.map(is_live, view_dots))
        # A weight's tangent goes in as a view, or the rule would multiply by a matrix of zeros.
        still = {index: view for index, view in views.items() if not is_live(dots[index])}
        zeros = {index: dataclasses.replace(view, is_zero=True) for index, view in still.items()}
        dots = _restored(dots, zeros)
        perturbed = list(map(is_live, dots))

        def jvp(arrays: list[Any], dots: list[Any]) -> Any:
            function, chosen = original(arrays, perturbed)
            return jax.jvp(function, chosen, dots)

        return interpreter.call(jvp, _restored(arrays, views), list(filter(is_live, dots)))

    function = jax.custom_jvp(primal)
    function.defjvp(rule, symbolic_zeros=True)
    return function


def _with_vjp(interpreter: Interpreter, primal: Any, original: Any, refuse_training: Any) -> Any:
    def forward(views: Any, arrays: list[Any]) -> Any:
        refuse_training(jax.tree.map(lambda leaf: leaf.perturbed, views))
        perturbed = [array is not None and array.perturbed for array in arrays]
        views, arrays = jax.tree.map(lambda leaf: leaf.value, (views, arrays))

        def vjp(arrays: list[Any]) -> Any:
            function, chosen = original(arrays, perturbed)
            return jax.vjp(function, *chosen)

        results, pull_back = interpreter.call(vjp, _restored(arrays, views))
        return results, (pull_back, [() if is_in else None for is_in in perturbed])

    def backward(residuals: Any, cotangents: list[Any]) -> Any:
        pull_back, places = residuals
        filled = [jnp.zeros_like(c) if isinstance(c, SymbolicZero) else c for c in cotangents]
        supply = iter(interpreter.call(lambda pull_back, c: pull_back(c), pull_back, filled))
        return None, [None if place is None else next(supply) for place in places]

    function = jax.custom_vjp(primal)
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function


CALLS: dict[str, Callable[..., list[Any]]] = {
    **dict.fromkeys(["jit", "closed_call", "call", "eval_jaxpr"], _inline),
    "remat2": _remat,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
}
# These take no `Joined` operand.
VIEW_CALLS: dict[str, Callable[..., list[Any]]] = {
    "shard_map": _shard_map,
    "custom_jvp_call": _custom_derivative,
    "custom_vjp_call": _custom_derivative,
}
