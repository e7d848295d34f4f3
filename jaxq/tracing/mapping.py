"""Branches that copy no weight under a caller's `vmap`.

When the predicate of a `cond` is mapped, JAX broadcasts every operand, and so each weight.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero


@custom_vmap
def anywhere(flag: jax.Array) -> jax.Array:
    """`flag`, or under `vmap` whether it holds for any example, which is not mapped."""
    return flag


@anywhere.def_vmap
def _anywhere(size: int, is_mapped: Any, flag: jax.Array) -> tuple[jax.Array, bool]:
    return anywhere(flag.any(0)), False


def switch(index: jax.Array, branches: Sequence[Callable[..., list[Any]]], *args: Any) -> list[Any]:
    """`lax.switch`. With a mapped `index`, each branch in use runs on `args` as they are."""
    leaves, structure = jax.tree.flatten(args)

    def one(index: jax.Array, *leaves: Any) -> list[Any]:
        return lax.switch(index, branches, *jax.tree.unflatten(structure, leaves))

    def in_turn(index: jax.Array, *leaves: Any, live: Collection[int] = ()) -> list[Any]:
        # Only the types of these results are used.
        blank = list(map(jnp.zeros_like, one(index, *lax.stop_gradient(leaves))))

        def run(number: int) -> list[Any]:
            taken = index == number
            # A NaN in a branch that an example does not take must not reach its gradient.
            own = [
                jnp.where(taken, x, lax.stop_gradient(x)) if place in live else x
                for place, x in enumerate(leaves, 1)
            ]
            operands = jax.tree.unflatten(structure, own)
            return lax.cond(anywhere(taken), branches[number], lambda *_: blank, *operands)

        results = zip(*map(run, range(len(branches))), strict=True)
        return [lax.select_n(index, *each) for each in results]

    mappable = custom_vmap(one)

    @mappable.def_vmap
    def mapped(size: int, is_mapped: list[bool], *operands: Any) -> Any:
        axes = tuple(0 if flag else None for flag in is_mapped)
        results = jax.vmap(in_turn if is_mapped[0] else one, axes)(*operands)
        return results, [True] * len(results)

    # `custom_vmap` has no reverse mode, so derivatives take the form that suits either case.
    def derivative(primals: Any, tangents: Any) -> Any:
        live = {i: dot for i, dot in enumerate(tangents) if not isinstance(dot, SymbolicZero)}

        def of_live(chosen: dict[int, Any]) -> list[Any]:
            return in_turn(*(chosen.get(i, primal) for i, primal in enumerate(primals)), live=live)

        return jax.jvp(of_live, ({i: primals[i] for i in live},), (live,))

    function = jax.custom_jvp(lambda *operands: mappable(*operands))
    function.defjvp(derivative, symbolic_zeros=True)
    return function(index, *leaves)
