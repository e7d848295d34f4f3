"""Rules that multiply by a weight."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxq.codes.rounding import at_least_float32
from jaxq.contraction import is_explicit_matrix
from jaxq.ops import dot
from jaxq.support.sharding import compiler_sharded, resharded
from jaxq.tracing.convolution import convolve
from jaxq.tracing.jaxprs import result_type
from jaxq.tracing.policy import Policy
from jaxq.tracing.products import Matmul, dot_general, split_factors
from jaxq.tracing.ragged import ragged_dot
from jaxq.tracing.rules.table import Interpreter, rule
from jaxq.tracing.view import NoRuleError, View


@rule("dot_general")
def _dot_general(interpreter: Interpreter, eqn: JaxprEqn, lhs: Any, rhs: Any) -> jax.Array:
    contracted, batch = eqn.params["dimension_numbers"]
    if isinstance(lhs, View) and isinstance(rhs, View):
        return _two_weights(eqn, lhs, rhs)
    split = split_factors(rhs if isinstance(rhs, View) else lhs)
    if isinstance(rhs, View):
        product = functools.partial(dot_general, dimensions=(contracted, batch), split=split)
        return _product(interpreter.policy, eqn, product, lhs, rhs, contracted[1])

    def turned(x: jax.Array, view: View, matmul: Matmul) -> jax.Array:
        result = dot_general(x, view, (contracted[::-1], batch[::-1]), matmul, split)
        first, rows = len(batch[0]), x.ndim - len(batch[0]) - len(contracted[0])
        return jnp.moveaxis(result, range(first, first + rows), range(-rows, 0))

    return _product(interpreter.policy, eqn, turned, rhs, lhs, contracted[0])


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


@rule("conv_general_dilated")
def _convolution(interpreter: Interpreter, eqn: JaxprEqn, x: Any, kernel: Any) -> jax.Array:
    if isinstance(x, View):
        raise NoRuleError("it is the input, not the kernel")
    product = functools.partial(
        convolve, options=eqn.params, must_round=interpreter.policy.has_range(kernel.path)
    )
    return _product(
        interpreter.policy, eqn, product, x, kernel, eqn.params["dimension_numbers"].rhs_spec[1:2]
    )


@rule("ragged_dot_general")
def _ragged_dot(
    interpreter: Interpreter, eqn: JaxprEqn, x: Any, view: Any, group_sizes: Any
) -> jax.Array:
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    (x_contracted, contracted), batch = numbers.dot_dimension_numbers
    plain = not (isinstance(x, View) or batch[0] or eqn.params["group_offset"] is not None)
    if not (plain and x.ndim == 2 and tuple(x_contracted) == (1,) and numbers.rhs_group_dimensions):
        raise NoRuleError
    order = [*numbers.rhs_group_dimensions, *contracted]
    view = view.transpose([*order, 3 - sum(order)])
    return _product(
        interpreter.policy,
        eqn,
        functools.partial(ragged_dot, group_sizes=group_sizes),
        x,
        view,
        [1],
    )


def _product(
    policy: Policy,
    eqn: JaxprEqn,
    product: Callable[..., jax.Array],
    x: jax.Array,
    view: View,
    contracted: Any,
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
