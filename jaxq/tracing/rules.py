"""Rules for the primitives that rearrange a weight, look rows up in it, or multiply by it.

A rule gets the policy, the equation and its operands, of which one or more is a `View`.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding

from jaxq.codes.rounding import at_least_float32
from jaxq.contraction import is_explicit_matrix
from jaxq.ops import dot
from jaxq.support.sharding import compiler_sharded, resharded
from jaxq.tracing.convolution import convolve
from jaxq.tracing.jaxprs import result_type
from jaxq.tracing.policy import Policy
from jaxq.tracing.products import Matmul, dot_general, split_factors
from jaxq.tracing.ragged import ragged_dot
from jaxq.tracing.view import NoRuleError, View

Rule = Callable[..., Any]


def _unchanged(policy: Policy, eqn: JaxprEqn, *operands: Any) -> Any:
    return list(operands) if eqn.primitive.multiple_results else operands[0]


def _stop_gradient(policy: Policy, eqn: JaxprEqn, view: View) -> View:
    return lax.stop_gradient(view)


def _cast(policy: Policy, eqn: JaxprEqn, view: View) -> View:
    dtype = eqn.params["new_dtype"]
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
        raise NoRuleError
    return dataclasses.replace(view, dtype=dtype)


def _transpose(policy: Policy, eqn: JaxprEqn, view: View) -> View:
    return view.transpose(eqn.params["permutation"])


def _reshape(policy: Policy, eqn: JaxprEqn, view: View) -> View:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        view = view.transpose(eqn.params["dimensions"])
    return view.reshape(_shape(eqn))


def _reverse(policy: Policy, eqn: JaxprEqn, view: View) -> View:
    return view.flip(eqn.params["dimensions"])


def _reshard(policy: Policy, eqn: JaxprEqn, view: View) -> View:
    mesh, spec = result_type(eqn).sharding.mesh, result_type(eqn).sharding.spec
    view, specs = view.sharded(mesh, spec)
    return jax.tree.map(lambda x, own: jax.reshard(x, NamedSharding(mesh, own)), view, specs)


def _all_gather(policy: Policy, eqn: JaxprEqn, view: View) -> View:
    axis, shape = eqn.params["all_gather_dimension"], view.shape
    if not eqn.params["tiled"]:
        view = view.reshape([*shape[:axis], 1, *shape[axis:]])
    options = {name: eqn.params[name] for name in ("axis_name", "axis_index_groups")}
    return view.gathered(axis, functools.partial(lax.all_gather, tiled=True, **options))


def _slice(policy: Policy, eqn: JaxprEqn, view: View) -> View:
    strides = eqn.params["strides"] or [1] * len(view.axes)
    for axis, start in enumerate(eqn.params["start_indices"]):
        view = view.slice(axis, int(start), _shape(eqn)[axis], int(strides[axis]))
    return view


def _dynamic_slice(policy: Policy, eqn: JaxprEqn, view: View, *starts: Any) -> Any:
    shape, sizes = view.shape, _shape(eqn)
    cut = [axis for axis in range(len(shape)) if sizes[axis] < shape[axis]]
    if len(shape) == 2 and len(cut) == 1 and sizes[cut[0]] == 1:
        (axis,) = cut
        index = jnp.clip(starts[axis], 0, shape[axis] - 1)
        return jnp.moveaxis(_look_up(policy, view, axis, index[None]), 0, axis)
    for axis in cut:
        view = view.slice(axis, jnp.asarray(starts[axis]), sizes[axis])
    return view


def _split(policy: Policy, eqn: JaxprEqn, view: View) -> list[View]:
    axis, sizes = eqn.params["axis"], [int(size) for size in eqn.params["sizes"]]
    starts = itertools.accumulate(sizes, initial=0)
    parts = [view.slice(axis, start, size) for start, size in zip(starts, sizes, strict=False)]
    # Together they are the whole view, so they are no look-up.
    return [dataclasses.replace(part, is_rows=view.is_rows) for part in parts]


def _unstack(policy: Policy, eqn: JaxprEqn, view: View) -> list[View]:
    axis = eqn.params["axis"]
    return [view.slice(axis, i, 1).reshape(_shape(eqn)) for i in range(view.shape[axis])]


def _gather(policy: Policy, eqn: JaxprEqn, view: View, indices: jax.Array) -> Any:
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
        picked = _look_up(policy, view, axis, ids)
        if fills:
            picked = jnp.where((ids == wanted)[:, None], picked, eqn.params["fill_value"])
    elif fills and not math.isnan(eqn.params["fill_value"]):
        raise NoRuleError("packed matrices can be filled only with NaN")
    else:
        ids = jnp.where(ids == wanted, ids, shape[axis]) if fills else ids
        picked = view.take(axis, ids, "fill" if fills else "clip").transpose([axis, *others])
    # The result has the axes of the indices, with those of an entry at `offset_dims`.
    result = _shape(eqn)
    order = [*(i for i in range(len(result)) if i not in numbers.offset_dims), *numbers.offset_dims]
    picked = picked.reshape([result[i] for i in order])
    return picked.transpose([order.index(i) for i in range(len(result))])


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
        rows += jnp.moveaxis(jnp.einsum("r...,r...->...", a, b), factor, 0).astype(rows.dtype)
    return rows


def _dot_general(policy: Policy, eqn: JaxprEqn, lhs: Any, rhs: Any) -> jax.Array:
    contracted, batch = eqn.params["dimension_numbers"]
    if isinstance(lhs, View) and isinstance(rhs, View):
        return _two_weights(eqn, lhs, rhs)
    split = split_factors(rhs if isinstance(rhs, View) else lhs)
    if isinstance(rhs, View):
        product = functools.partial(dot_general, dimensions=(contracted, batch), split=split)
        return _product(policy, eqn, product, lhs, rhs, contracted[1])

    def turned(x: jax.Array, view: View, matmul: Matmul) -> jax.Array:
        result = dot_general(x, view, (contracted[::-1], batch[::-1]), matmul, split)
        first, rows = len(batch[0]), x.ndim - len(batch[0]) - len(contracted[0])
        return jnp.moveaxis(result, range(first, first + rows), range(-rows, 0))

    return _product(policy, eqn, turned, rhs, lhs, contracted[0])


def _two_weights(eqn: JaxprEqn, lhs: View, rhs: View) -> jax.Array:
    """A product of two stacks of packed matrices. Failing that, the smaller one is the input."""
    (contracted, batch), operands = eqn.params["dimension_numbers"], []
    smaller = min(lhs, rhs, key=lambda view: math.prod(view.shape))
    problem = NoRuleError("both operands are weights", smaller)
    for side, view in enumerate((lhs, rhs)):
        free = [i for i in range(len(view.axes)) if i not in (*batch[side], *contracted[side])]
        is_stack = len(free) == 1 or not (batch[side] or (side and free))
        if not view.is_packed or len(contracted[side]) != 1 or not is_stack:
            raise problem
        last = (*contracted[side], *free) if side else (*free, *contracted[side])
        try:
            operands.append(view.transpose([*batch[side], *last]).weight())
        except NoRuleError:
            raise problem from None
    return dot(*operands, preferred_element_type=result_type(eqn).dtype)


def _convolution(policy: Policy, eqn: JaxprEqn, x: Any, kernel: Any) -> jax.Array:
    if isinstance(x, View):
        raise NoRuleError("it is the input, not the kernel")
    product = functools.partial(
        convolve, options=eqn.params, must_round=policy.has_range(kernel.path)
    )
    return _product(policy, eqn, product, x, kernel, eqn.params["dimension_numbers"].rhs_spec[1:2])


def _ragged_dot(policy: Policy, eqn: JaxprEqn, x: Any, view: Any, group_sizes: Any) -> jax.Array:
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    (x_contracted, contracted), batch = numbers.dot_dimension_numbers
    plain = not (isinstance(x, View) or batch[0] or eqn.params["group_offset"] is not None)
    if not (plain and x.ndim == 2 and tuple(x_contracted) == (1,) and numbers.rhs_group_dimensions):
        raise NoRuleError
    order = [*numbers.rhs_group_dimensions, *contracted]
    view = view.transpose([*order, 3 - sum(order)])
    return _product(
        policy, eqn, functools.partial(ragged_dot, group_sizes=group_sizes), x, view, [1]
    )


def _product(
    policy: Policy, eqn: JaxprEqn, product: Rule, x: jax.Array, view: View, contracted: Any
) -> jax.Array:
    result = result_type(eqn)
    if not jnp.issubdtype(result.dtype, jnp.floating):
        raise NoRuleError
    if view.is_zero:
        return jnp.zeros(result.shape, result.dtype)
    policy.on_product(view, list(contracted), x)
    matmul = functools.partial(policy.matmul, path=view.path)

    def run(x: jax.Array, view: View) -> jax.Array:
        # Kernels round their sums to x's dtype.
        wide = x if x.dtype == result.dtype else x.astype(at_least_float32(result.dtype))
        return product(wide, view, matmul=matmul).astype(result.dtype)

    is_matrix = len(view.axes) == len(view.sizes) == 2 and view.update is None
    if (
        is_matrix
        and len(contracted) == 1
        and result.ndim == x.ndim
        and is_explicit_matrix(view.source)
    ):
        return resharded(run(x, view), list(result.sharding.spec))
    return compiler_sharded(run, list(result.sharding.spec), x, view)


def _shape(eqn: JaxprEqn) -> tuple[int, ...]:
    return result_type(eqn).shape


RULES: dict[str, Rule] = {
    **dict.fromkeys(["copy", "device_put", "name", "optimization_barrier", "pvary"], _unchanged),
    "sharding_constraint": _unchanged,
    "stop_gradient": _stop_gradient,
    "convert_element_type": _cast,
    "transpose": _transpose,
    "reshape": _reshape,
    "squeeze": _reshape,
    "rev": _reverse,
    "reshard": _reshard,
    "all_gather": _all_gather,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "split": _split,
    "unstack": _unstack,
    "gather": _gather,
    "dot_general": _dot_general,
    "conv_general_dilated": _convolution,
    "ragged_dot_general": _ragged_dot,
}
