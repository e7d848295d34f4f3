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


def _modules(arguments: Any) -> list[Any]:
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return []
    leaves = jax.tree.leaves(arguments, lambda x: isinstance(x, nnx.Pytree))
    return [leaf for leaf in leaves if isinstance(leaf, nnx.Pytree)]


def _state(module: Any) -> list[tuple[tuple[Any, ...], Any]]:
    nnx = sys.modules["flax.nnx"]
    return list(nnx.to_flat_state(nnx.state(module)))
