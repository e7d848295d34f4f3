"""Rules that give another view of the same weight."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec

from jaxq.tensors.regrouping import SplitGroupError
from jaxq.tracing.jaxprs import result_type
from jaxq.tracing.rules.table import WEIGHTS, Interpreter, rule
from jaxq.tracing.view import NoRuleError, View


@rule("copy", "device_put", "name", "pvary")
def _unchanged(interpreter: Interpreter, eqn: JaxprEqn, *operands: Any) -> Any:
    return list(operands) if eqn.primitive.multiple_results else operands[0]


@rule("optimization_barrier", on=WEIGHTS)
def _barrier(interpreter: Interpreter, eqn: JaxprEqn, *operands: Any) -> list[Any]:
    return lax.optimization_barrier(list(operands))


@rule("stop_gradient", on=WEIGHTS)
def _stop_gradient(interpreter: Interpreter, eqn: JaxprEqn, view: Any) -> Any:
    return lax.stop_gradient(view)


@rule("convert_element_type")
def _cast(interpreter: Interpreter, eqn: JaxprEqn, view: View) -> View:
    dtype = eqn.params["new_dtype"]
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
        raise NoRuleError
    return dataclasses.replace(view, dtype=dtype)


@rule("transpose")
def _transpose(interpreter: Interpreter, eqn: JaxprEqn, view: View) -> View:
    return view.transpose(eqn.params["permutation"])


@rule("reshape", "squeeze")
def _reshape(interpreter: Interpreter, eqn: JaxprEqn, view: View) -> View:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        view = view.transpose(eqn.params["dimensions"])
    return view.reshape(result_type(eqn).shape)


@rule("rev")
def _reverse(interpreter: Interpreter, eqn: JaxprEqn, view: View) -> View:
    return view.flip(eqn.params["dimensions"])


@rule("reshard")
def _reshard(interpreter: Interpreter, eqn: JaxprEqn, view: View) -> View:
    mesh, spec = result_type(eqn).sharding.mesh, result_type(eqn).sharding.spec
    view, specs = view.sharded(mesh, spec)
    return jax.tree.map(lambda x, own: jax.reshard(x, NamedSharding(mesh, own)), view, specs)


@rule("sharding_constraint")
def _constrain(interpreter: Interpreter, eqn: JaxprEqn, view: View) -> View:
    """A constraint changes no value, so one that packed arrays cannot meet is left to XLA."""
    sharding = eqn.params["sharding"]
    if not isinstance(sharding, NamedSharding) or PartitionSpec.UNCONSTRAINED in sharding.spec:
        return view
    try:
        view, specs = view.sharded(sharding.mesh, list(sharding.spec))
    except (NoRuleError, SplitGroupError):
        return view
    shardings = jax.tree.map(lambda spec: sharding.update(spec=spec), specs)
    return lax.with_sharding_constraint(view, shardings)


@rule("all_gather")
def _all_gather(interpreter: Interpreter, eqn: JaxprEqn, view: View) -> View:
    axis, shape = eqn.params["all_gather_dimension"], view.shape
    if not eqn.params["tiled"]:
        view = view.reshape([*shape[:axis], 1, *shape[axis:]])
    options = {name: eqn.params[name] for name in ("axis_name", "axis_index_groups")}
    return view.gathered(axis, functools.partial(lax.all_gather, tiled=True, **options))


@rule("slice")
def _slice(interpreter: Interpreter, eqn: JaxprEqn, view: View) -> View:
    strides = eqn.params["strides"] or [1] * len(view.axes)
    for axis, start in enumerate(eqn.params["start_indices"]):
        view = view.slice(axis, int(start), result_type(eqn).shape[axis], int(strides[axis]))
    return view


@rule("split")
def _split(interpreter: Interpreter, eqn: JaxprEqn, view: View) -> list[View]:
    axis, sizes = eqn.params["axis"], [int(size) for size in eqn.params["sizes"]]
    starts = itertools.accumulate(sizes, initial=0)
    parts = [view.slice(axis, start, size) for start, size in zip(starts, sizes, strict=False)]
    # Together they are the whole view, so they are no look-up.
    return [dataclasses.replace(part, is_rows=view.is_rows) for part in parts]


@rule("unstack")
def _unstack(interpreter: Interpreter, eqn: JaxprEqn, view: View) -> list[View]:
    axis = eqn.params["axis"]
    return [view.slice(axis, i, 1).reshape(result_type(eqn).shape) for i in range(view.shape[axis])]
