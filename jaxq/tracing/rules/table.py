"""The table of rules. To add one, write a function under `@rule("its primitive")`.

A rule gets the interpreter, the equation and its operands, and returns what the primitive does. It
raises `NoRuleError` for a case that it cannot do on packed codes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol

from jax.extend.core import JaxprEqn

from jaxq.tracing.policy import Policy
from jaxq.tracing.rows import Rows

Rule = Callable[..., Any]
# What is among the operands: a `Joined`; else a `View`; else floats that `Rows` is following.
Kind = Literal["joined", "view", "rows"]

JOINED: tuple[Kind, ...] = ("joined",)
WEIGHTS: tuple[Kind, ...] = ("joined", "view")
ANY: tuple[Kind, ...] = ("joined", "view", "rows")

RULES: dict[tuple[str, Kind], Rule] = {}


class Interpreter(Protocol):
    @property
    def policy(self) -> Policy: ...
    @property
    def rows(self) -> Rows: ...
    def evaluate(self, jaxpr: Any, *args: Any) -> list[Any]: ...
    def call(self, function: Callable[..., Any], *args: Any) -> Any: ...
    def results(
        self, eqn: JaxprEqn, jaxpr: Any, outer: Sequence[Any], inner: Sequence[Any], why: str
    ) -> list[Any]: ...
    def floats(self, values: Sequence[Any], eqn: JaxprEqn, why: str = "") -> list[Any]: ...


def rule(*primitives: str, on: Sequence[Kind] = ("view",)) -> Callable[[Rule], Rule]:
    def enter(function: Rule) -> Rule:
        RULES.update({(name, kind): function for name in primitives for kind in on})
        return function

    return enter


def restored(values: Sequence[Any], views: Mapping[int, Any]) -> list[Any]:
    """`values`, with the `views` that were kept out of a JAX transformation back in place."""
    return [views.get(index, value) for index, value in enumerate(values)]
