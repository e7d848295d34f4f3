"""Rules that pick entries by index. Those of a matrix become floats, and a stack's stay packed."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxq.tracing import jaxprs
from jaxq.tracing.jaxprs import result_type
from jaxq.tracing.policy import Policy
from jaxq.tracing.rules.table import Interpreter, rule
from jaxq.tracing.view import NoRuleError, View
from jaxq.tracing.weights import formed_update


@rule("dynamic_slice")
def _dynamic_slice(interpreter: Interpreter, eqn: JaxprEqn, view: View, *starts: Any) -> Any:
    shape, sizes = view.shape, result_type(eqn).shape
    cut = [axis for axis in range(len(shape)) if sizes[axis] < shape[axis]]
    if len(shape) == 2 and len(cut) == 1 and sizes[cut[0]] == 1:
        (axis,) = cut
        index = jnp.clip(starts[axis], 0, shape[axis] - 1)
        return jnp.moveaxis(_look_up(interpreter.policy, view, axis, index[None]), 0, axis)
    for axis in cut:
        view = view.slice(axis, jnp.asarray(starts[axis]), sizes[axis])
    return view


@rule("gather")
def _gather(interpreter: Interpreter, eqn: JaxprEqn, view: View, indices: jax.Array) -> Any:
    """Gathers that take whole entries of one axis, as `w[ids]` and `jnp.take` do."""
    numbers, sizes, shape = eqn.params["dimension_numbers"], eqn.params["slice_sizes"], view.shape
    indexed = list(numbers.start_index_map)
    cut = [axis for axis in range(len(shape)) if sizes[axis] < shape[axis]] or indexed
    if (
        len(cut) != 1
        or sizes[cut[0]] != 1
        or cut[0] not in indexed
        or numbers.operand_batching_dims
    ):
        raise NoRuleError
    (axis,) = cut
    wanted = indices[..., indexed.index(axis)].ravel()
    ids = jnp.clip(wanted, 0, min(shape[axis] - 1, jnp.iinfo(wanted.dtype).max))
    fills = eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    others = [other for other in range(len(shape)) if other != axis]
    picked: Any
    if len(shape) == 2:
        picked = _look_up(interpreter.policy, view, axis, ids)
        if fills:
            picked = jnp.where((ids == wanted)[:, None], picked, eqn.params["fill_value"])
    elif fills and not math.isnan(eqn.params["fill_value"]):
        raise NoRuleError("packed matrices can be filled only with NaN")
    else:
        ids = jnp.where(ids == wanted, ids, shape[axis]) if fills else ids
        picked = view.take(axis, ids, "fill" if fills else "clip").transpose([axis, *others])
    # The result has the axes of the indices, with those of an entry at `offset_dims`.
    result = result_type(eqn).shape
    order = [*(i for i in range(len(result)) if i not in numbers.offset_dims), *numbers.offset_dims]
    picked = picked.reshape([result[i] for i in order])
    picked = picked.transpose([order.index(i) for i in range(len(result))])
    interpreter.rows.start_look_up(picked, view, jaxprs.use_of(eqn))
    return picked


def _look_up(policy: Policy, view: View, axis: int, ids: jax.Array) -> jax.Array:
    """Rows or columns of a matrix, as floats."""
    policy.on_look_up(view, axis)
    view = view.transpose([axis, 1 - axis])
    if not view.is_packed or view.is_zero or any(len(factors) != 1 for factors in view.axes):
        return view.take(0, ids, "clip").floats()
    if view.source.basis is not None and view.axes[0][0] in view.grouped:
        raise NoRuleError("the indexed axis is stored reordered, scaled or rotated")
    rows = dataclasses.replace(view, update=None).weight()[ids]
    if view.update is not None:
        (factor,), _ = view.axes
        a, b = (
            jnp.take(part, ids, 1 + factor, mode="clip") if part.shape[1 + factor] > 1 else part
            for part in view.update
        )
        rows += jnp.moveaxis(formed_update(a, b), factor, 0).astype(rows.dtype)
    return rows
