"""Tracing a model to see how it uses each weight."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax

from jaxq.tracing.interpreter import Interpreter
from jaxq.tracing.joined import is_view
from jaxq.tracing.mixed import Mixed
from jaxq.tracing.policy import Policy
from jaxq.tracing.view import View

# An axis shorter than this would make small groups.
_LONG = 32


@dataclasses.dataclass
class Usage(Policy):
    """How a function uses its weights, by path.

    Attributes:
        products, look_ups: The axis to group along, for the first use of that kind.
        obstacles: The first use that needs the whole weight in floats.
        slices: The first use that needs some of its rows in floats.
    """

    products: dict[str, int] = dataclasses.field(default_factory=dict)
    look_ups: dict[str, int] = dataclasses.field(default_factory=dict)
    obstacles: dict[str, str] = dataclasses.field(default_factory=dict)
    slices: dict[str, str] = dataclasses.field(default_factory=dict)

    def on_product(self, view: View, contracted: list[int], x: jax.Array) -> None:
        sizes: dict[int, int] = {}
        for factor in (factor for axis in contracted for factor in view.axes[axis]):
            origin = view.origins[factor]
            sizes[origin] = sizes.get(origin, 1) * view.sizes[factor]
        # Groups along the last contracted axis let the others be merged without moving data.
        if sizes:
            best = max(sizes, key=lambda origin: (min(sizes[origin], _LONG), origin))
            self.products.setdefault(view.path, best)

    def on_look_up(self, view: View, axis: int) -> None:
        if factors := view.axes[1 - axis]:
            self.look_ups.setdefault(view.path, view.origins[factors[-1]])

    def on_floats(self, view: View, use: str) -> None:
        if not view.is_zero:
            (self.slices if view.is_rows else self.obstacles).setdefault(view.path, use)


def watch(
    apply: Callable[..., Any],
    structure: Any,
    leaves: Sequence[Any],
    names: Sequence[str | None],
    args: Collection[Any],
    policy: Policy,
) -> Any:
    """`apply(params, *args)`, with `policy` told of each use of the leaves that have a name."""
    views = [leaf if n is None else View.of(leaf, n) for leaf, n in zip(leaves, names, strict=True)]
    interpreter = Interpreter.of(policy, [views, *args])
    result = interpreter.call(apply, structure.unflatten(views), *args)
    results = jax.tree.leaves(result, is_view)
    for view in filter(is_view, results):
        if getattr(view, "is_packed", True) and not any(view is given for given in views):
            interpreter.returned(view)
    return [leaf for leaf in results if not is_view(leaf)]


def find_usage(
    apply: Callable[..., Any],
    structure: Any,
    leaves: Sequence[Any],
    names: Sequence[str | None],
    args: Collection[Any],
) -> Usage:
    """Trace without computing."""
    usage = Usage()

    def trace(mixed: Mixed) -> None:
        leaves, args = mixed.tree()
        watch(apply, structure, leaves, names, args, usage)

    jax.eval_shape(trace, Mixed.of((list(leaves), args)))
    return usage
