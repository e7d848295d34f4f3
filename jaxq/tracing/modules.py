"""Carrying the changes that a function makes to Flax NNX modules out of its trace.

`jit` gives the function a copy of each module. NNX is used only if the user has imported it.
"""

import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxq.tracing.joined import views_in

# For each module, the paths in it that have changed, with their variables.
Changes = list[list[tuple[tuple[Any, ...], Any]]]


def sharing(tree: Any) -> dict[int, int]:
    """For each later place of a shared variable that is no parameter, its first place.

    Flattening gives each place a variable of its own, so two dropouts would draw the same mask.
    """
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return {}
    firsts: dict[int, int] = {}
    return {
        place: first
        for place, leaf in enumerate(filter(_is_variable, jax.tree.leaves(tree, _is_variable)))
        if not isinstance(leaf, nnx.Param)
        if (first := firsts.setdefault(id(leaf), place)) != place
    }


def shared_again(tree: Any, places: dict[int, int]) -> Any:
    """`tree` with the `sharing` of the tree that it is a copy of."""
    if not places:
        return tree
    variables = list(filter(_is_variable, jax.tree.leaves(tree, _is_variable)))
    supply = (variables[places.get(place, place)] for place in range(len(variables)))
    return jax.tree.map(
        lambda x: next(supply) if _is_variable(x) else x, tree, is_leaf=_is_variable
    )


def watch(arguments: Any) -> Callable[[], Changes]:
    """A function that gives what has changed since now in the modules among `arguments`."""
    modules = _modules(arguments)
    before = [{path: jax.tree.leaves(x) for path, x in _state(module)} for module in modules]

    def is_new(variable: Any, old: list[Any]) -> bool:
        return list(map(id, jax.tree.leaves(variable))) != list(map(id, old))

    return lambda: [
        [(path, x) for path, x in _state(module) if is_new(x, old.get(path, []))]
        for module, old in zip(modules, before, strict=True)
    ]


def without_weights(changes: Changes) -> Changes:
    """NNX's transformations store every variable anew, but a packed weight is as it was."""
    return [[change for change in each if not views_in(change)] for each in changes]


def update(arguments: Any, changes: Changes) -> None:
    """Make the `changes` in the caller's own modules."""
    if not any(changes):
        return
    nnx = sys.modules["flax.nnx"]
    for module, each in zip(_modules(arguments), changes, strict=True):
        nnx.update(module, nnx.from_flat_state(each))


def _is_variable(leaf: object) -> bool:
    return isinstance(leaf, sys.modules["flax.nnx"].Variable)


def _modules(arguments: Any) -> list[Any]:
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return []
    leaves = jax.tree.leaves(arguments, lambda x: isinstance(x, nnx.Pytree))
    return [leaf for leaf in leaves if isinstance(leaf, nnx.Pytree)]


def _state(module: Any) -> list[tuple[tuple[Any, ...], Any]]:
    nnx = sys.modules["flax.nnx"]
    return list(nnx.to_flat_state(nnx.state(module)))
