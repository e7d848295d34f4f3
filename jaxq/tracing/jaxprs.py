"""Reading a jaxpr. What differs between JAX versions is kept here."""

import math
import os
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

# An equation's line is then the user's.
source_info_util.register_exclusion(os.path.dirname(__file__))

# Primitives that give the results of their `body`.
PLAIN_CALLS = ("jit", "closed_call", "call", "eval_jaxpr")
CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
# Primitives that multiply by a matrix, or look rows up in one.
MATRIX_USES = ("dot_general", "conv_general_dilated", "ragged_dot_general", "gather")


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr, closed or not, and the values of its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def body(eqn: JaxprEqn) -> Any:
    """The jaxpr that a call evaluates."""
    return eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]


def holds(eqn: JaxprEqn, primitives: Collection[str]) -> bool:
    """Whether `eqn`, or an equation anywhere inside it, is one of the `primitives`."""
    inner = (each for jaxpr in jaxprs_in_params(eqn.params) for each in jaxpr.eqns)
    return eqn.primitive.name in primitives or any(holds(each, primitives) for each in inner)


def is_batched_product(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "dot_general" and any(eqn.params["dimension_numbers"][1])


def variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def live_equations(jaxpr: Any) -> list[JaxprEqn]:
    """The equations that the results or an effect depend on."""
    return needed_for(jaxpr.eqns, jaxpr.outvars)


def needed_for(eqns: Sequence[JaxprEqn], wanted: Sequence[Any]) -> list[JaxprEqn]:
    needed = set(variables(wanted))
    live = []
    for eqn in reversed(eqns):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            live.append(eqn)
            needed.update(variables(eqn.invars))
    return live[::-1]


def bind(eqn: JaxprEqn, *args: Any) -> Sequence[Any]:
    """The results of an equation on arrays."""
    results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def evaluate(
    eqns: Sequence[JaxprEqn],
    values: dict[Any, Any],
    wanted: Sequence[Any],
    apply: Callable[..., Sequence[Any]] = bind,
) -> list[Any]:
    """The `wanted` variables, given the `values` of those that `eqns` start from."""

    def read(var: Any) -> Any:
        return var.val if isinstance(var, Literal) else values[var]

    for eqn in eqns:
        # New equations get the line and the name of the one that they stand for.
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        traceback = eqn.source_info.traceback if _line(eqn.source_info) else None
        with source_info_util.user_context(traceback, name_stack=names), eqn.ctx.manager:
            values.update(zip(eqn.outvars, apply(eqn, *map(read, eqn.invars)), strict=True))
    return list(map(read, wanted))


def form(eqns: Sequence[JaxprEqn], given: Sequence[Any], wanted: Sequence[Any]) -> Hashable:
    """A value that is equal for two lists of equations only if they give the same results."""
    defined = [*given, *(var for eqn in eqns for var in eqn.outvars)]
    numbers = {var: number for number, var in enumerate(defined)}

    def name(var: Any) -> Hashable:
        is_literal = isinstance(var, Literal)
        return var.aval, np.asarray(var.val).tobytes() if is_literal else numbers[var]

    def operation(eqn: JaxprEqn) -> Hashable:
        if eqn.primitive.name in CUSTOM_DERIVATIVES:  # Each call has new objects for its rule.
            inner, constants = opened(body(eqn))
            if not constants:
                return form(inner.eqns, inner.invars, inner.outvars)
        return eqn.primitive, *eqn.params.items()

    steps = ((operation(eqn), *map(name, eqn.invars)) for eqn in eqns)
    return len(given), tuple(steps), *map(name, wanted)


def use_of(eqn: JaxprEqn) -> str:
    """The operation, with its file's name, line and function."""
    line = _line(eqn.source_info) or _line(source_info_util.current())
    return f"{eqn.primitive.name} at {line}" if line else eqn.primitive.name


def _line(source_info: Any) -> str:
    """Empty inside a function of JAX's, such as `jnp.pad`, where the caller's line must serve."""
    return os.path.basename(source_info_util.summarize(source_info))


def result_type(eqn: JaxprEqn) -> Any:
    return eqn.outvars[0].aval


def size(var: Any) -> int:
    return math.prod(getattr(var.aval, "shape", ()))


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many operands of a scan are constants, and how many are carried."""
    if "num_consts" in eqn.params:  # Before JAX 0.11.
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carried, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carried)
