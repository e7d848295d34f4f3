"""The rule for a function that has its own `custom_jvp` or `custom_vjp`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from jaxq.tracing import jaxprs
from jaxq.tracing.rules.table import Interpreter, restored, rule
from jaxq.tracing.view import View


@rule(*jaxprs.CUSTOM_DERIVATIVES)
def _custom_derivative(interpreter: Interpreter, eqn: JaxprEqn, *args: Any) -> list[Any]:
    """The user's rule is traced on floats, and interpreted too.

    A weight is a constant. Its low-rank update goes in beside it, only to carry the derivative.
    """
    views = {index: arg for index, arg in enumerate(args) if isinstance(arg, View)}

    def primal(views: dict[int, Any], arrays: list[Any]) -> list[Any]:
        inner = restored(arrays, views)
        return interpreter.results(eqn, jaxprs.body(eqn), args, inner, "it is returned")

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
        dots = restored(dots, zeros)
        perturbed = list(map(is_live, dots))

        def jvp(arrays: list[Any], dots: list[Any]) -> Any:
            function, chosen = original(arrays, perturbed)
            return jax.jvp(function, chosen, dots)

        return interpreter.call(jvp, restored(arrays, views), list(filter(is_live, dots)))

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

        results, pull_back = interpreter.call(vjp, restored(arrays, views))
        return results, (pull_back, [() if is_in else None for is_in in perturbed])

    def backward(residuals: Any, cotangents: list[Any]) -> Any:
        pull_back, places = residuals
        filled = [jnp.zeros_like(c) if isinstance(c, SymbolicZero) else c for c in cotangents]
        supply = iter(interpreter.call(lambda pull_back, c: pull_back(c), pull_back, filled))
        return None, [None if place is None else next(supply) for place in places]

    function = jax.custom_vjp(primal)
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function
