"""Evaluating a jaxpr with views in the place of its weights."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal
from jax.sharding import NamedSharding, PartitionSpec

from jaxq.regrouping import SplitGroupError
from jaxq.tracing import jaxprs
from jaxq.tracing.calls import CALLS
from jaxq.tracing.policy import Policy
from jaxq.tracing.rules import RULES
from jaxq.tracing.view import NoRuleError, View


def is_view(x: object) -> bool:
    return isinstance(x, View)


@dataclasses.dataclass(frozen=True)
class Interpreter:
    policy: Policy

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, where it sees floats in the place of each view."""
        leaves, structure = jax.tree.flatten(args, is_view)
        views = list(filter(is_view, leaves))
        outputs: list[Any] = []

        def on_floats(*floats: jax.Array) -> list[jax.Array]:
            supply = iter(floats)
            inputs = [next(supply) if is_view(leaf) else leaf for leaf in leaves]
            result = function(*jax.tree.unflatten(structure, inputs))
            outputs[:] = jax.tree.flatten(result)
            return [leaf for leaf in outputs[0] if isinstance(leaf, jax.Array)]

        jaxpr = jax.make_jaxpr(on_floats)(*map(_float_type, views))
        supply = iter(self.evaluate(jaxpr, *views))
        results = [next(supply) if isinstance(leaf, jax.Array) else leaf for leaf in outputs[0]]
        return jax.tree.unflatten(outputs[1], results)

    def evaluate(self, jaxpr: Any, *args: Any) -> list[Any]:
        jaxpr, constants = jaxprs.opened(jaxpr)
        values = dict(zip(jaxpr.constvars, constants, strict=True))
        values.update(zip(jaxpr.invars, args, strict=True))

        def read(var: Any) -> Any:
            return var.val if isinstance(var, Literal) else values[var]

        for eqn in jaxprs.live_equations(jaxpr):
            with jaxprs.in_place_of(eqn), eqn.ctx.manager:
                results = self._apply(eqn, list(map(read, eqn.invars)))
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def floats(self, values: Sequence[Any], eqn: JaxprEqn, why: str = "") -> list[Any]:
        """`values` with each view as an array, if the policy lets it."""
        for view in filter(is_view, values):
            use = f"{eqn.primitive.name} at {jaxprs.line_of(eqn)}"
            self.policy.on_floats(view, f"{use}, as {why}" if why else use)
        return [value.floats() if is_view(value) else value for value in values]

    def _apply(self, eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        name, why = eqn.primitive.name, ""
        if not any(map(is_view, args)):
            return jaxprs.bind(eqn, *args)
        try:
            if name in CALLS:
                return CALLS[name](self, eqn, *args)
            if name in RULES:
                results = RULES[name](self.policy, eqn, *args)
                return results if eqn.primitive.multiple_results else [results]
        except (NoRuleError, SplitGroupError) as error:
            why = str(error)
        return jaxprs.bind(eqn, *self.floats(args, eqn, why))


def _float_type(view: View) -> Any:
    """The type of the floats that `view` stands for. An axis is sharded as its first factor is."""
    stored = jax.typeof(view.source.words if view.is_packed else view.source)
    names = stored.sharding.spec
    spec = [names[view.stored_axis(factors[0])] if factors else None for factors in view.axes]
    sharding = NamedSharding(stored.sharding.mesh, PartitionSpec(*spec))
    return stored.update(shape=view.shape, dtype=view.dtype, sharding=sharding, weak_type=False)
