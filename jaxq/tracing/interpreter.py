"""Evaluating a jaxpr with views in the place of its weights."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec

from jaxq.tensors.regrouping import SplitGroupError
from jaxq.tracing import jaxprs
from jaxq.tracing.joined import Joined, is_view, views_in
from jaxq.tracing.mixed import Mixed
from jaxq.tracing.policy import Policy
from jaxq.tracing.rows import Rows, added_table
from jaxq.tracing.rules.table import RULES, Kind
from jaxq.tracing.view import NoRuleError, View


@dataclasses.dataclass(frozen=True)
class Interpreter:
    policy: Policy
    rows: Rows

    @classmethod
    def of(cls, policy: Policy, arguments: Iterable[Any]) -> "Interpreter":
        """One for a function that is to be called with these `arguments`."""
        models = [argument for argument in arguments if views_in(argument)]
        return cls(policy, Rows(jax.tree.leaves(models, is_view)))

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, where it sees floats in the place of each view."""
        leaves, structure = jax.tree.flatten(args, is_view)
        views = list(filter(is_view, leaves))
        outlines: list[Mixed] = []

        def on_floats(*floats: jax.Array) -> list[jax.Array]:
            supply = iter(floats)
            inputs = [next(supply) if is_view(leaf) else leaf for leaf in leaves]
            result = Mixed.of(function(*jax.tree.unflatten(structure, inputs)), jax.Array)
            outlines.append(dataclasses.replace(result, arrays=[]))
            return result.arrays

        jaxpr = jax.make_jaxpr(on_floats)(*map(_float_type, views))
        return dataclasses.replace(outlines[0], arrays=self.evaluate(jaxpr, *views)).tree()

    def evaluate(self, jaxpr: Any, *args: Any) -> list[Any]:
        jaxpr, constants = jaxprs.opened(jaxpr)
        values = dict(zip(jaxpr.constvars, constants, strict=True))
        values.update(zip(jaxpr.invars, args, strict=True))
        return jaxprs.evaluate(jaxprs.live_equations(jaxpr), values, jaxpr.outvars, self._apply)

    def results(
        self, eqn: JaxprEqn, jaxpr: Any, outer: Sequence[Any], inner: Sequence[Any], why: str
    ) -> list[Any]:
        """Evaluate a body of `eqn` that must return arrays. It has `inner` for `outer` operands."""
        self.rows.enter(outer, inner)
        return self.rows.leave(eqn, self.floats(self.evaluate(jaxpr, *inner), eqn, why))

    def floats(self, values: Sequence[Any], eqn: JaxprEqn, why: str = "") -> list[Any]:
        """`values` with each view as an array, if the policy lets it."""
        if not any(map(is_view, values)):
            return list(values)
        use = f"{jaxprs.use_of(eqn)}, as {why}" if why else jaxprs.use_of(eqn)
        return [self._rebuilt(value, use) if is_view(value) else value for value in values]

    def returned(self, x: Any) -> Any:
        """A weight that a function returns, as it does with its state, comes back quantized."""
        if isinstance(x, View) and x.is_packed and not x.is_rows:
            with contextlib.suppress(NoRuleError):
                return x.weight()
        return self._rebuilt(x, "the function's result") if is_view(x) else x

    def _rebuilt(self, x: Any, use: str) -> jax.Array:
        views, array = views_in(x), x.floats()
        for view in views:
            self.policy.on_floats(view, use)
        self.rows.start(array, [view for view in views if view.is_rows], use)
        return array

    def _apply(self, eqn: JaxprEqn, *args: Any) -> Sequence[Any]:
        results = self._dispatch(eqn, args)
        self.rows.note(eqn, args, results)
        return results

    def _dispatch(self, eqn: JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
        if not any(map(is_view, args)):
            return self._on_arrays(eqn, args)
        if (table := added_table(eqn, args)) is not None:
            for view in views_in(table):
                self.policy.on_floats(dataclasses.replace(view, is_rows=True), jaxprs.use_of(eqn))
            self.rows.start(array := table.floats(), table, jaxprs.use_of(eqn))
            return self._on_arrays(eqn, [array if x is table else x for x in args])
        joined = next((x for x in args if isinstance(x, Joined)), None)
        try:
            return self._by_rule("joined" if joined else "view", eqn, args, joined)
        except (NoRuleError, SplitGroupError) as error:
            why, culprit = str(error), getattr(error, "culprit", None)
        if not any(x is culprit for x in args):
            return self._on_arrays(eqn, self.floats(args, eqn, why))
        (array,) = self.floats([culprit], eqn, why)
        return self._dispatch(eqn, [array if x is culprit else x for x in args])

    def _by_rule(
        self, kind: Kind, eqn: JaxprEqn, args: Sequence[Any], culprit: Any = None
    ) -> Sequence[Any]:
        if (rule := RULES.get((eqn.primitive.name, kind))) is None:
            raise NoRuleError("", culprit)
        results = rule(self, eqn, *args)
        return results if eqn.primitive.multiple_results else [results]

    def _on_arrays(self, eqn: JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
        if not any(x in self.rows for x in args):
            return jaxprs.bind(eqn, *args)
        if (eqn.primitive.name, "rows") in RULES:
            return self._by_rule("rows", eqn, args)
        if eqn.primitive.name in jaxprs.CUSTOM_DERIVATIVES:  # Only to see what becomes of the rows.
            jax.eval_shape(lambda: self.evaluate(jaxprs.body(eqn), *args))
        results = jaxprs.bind(eqn, *args)
        self.rows.follow(self.policy, eqn, args, results)
        return results


def _float_type(view: Any) -> Any:
    """The type of the floats that `view` stands for. An axis is sharded as its first factor is."""
    if isinstance(view, Joined):
        parts = [_float_type(part) if is_view(part) else part for part in view.parts]
        return jax.make_jaxpr(view.join)(parts).out_avals[0]
    stored = jax.typeof(view.source.words if view.is_packed else view.source)
    names = stored.sharding.spec
    spec = [names[view.stored_axis(factors[0])] if factors else None for factors in view.axes]
    sharding = NamedSharding(stored.sharding.mesh, PartitionSpec(*spec))
    return stored.update(shape=view.shape, dtype=view.dtype, sharding=sharding, weak_type=False)
