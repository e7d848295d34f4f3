"""Each kind of product, restated as `[stack, rows, K] @ [stack, K, N]`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxq.algorithms.arrangement import Arrangement


def is_product(eqn: JaxprEqn, side: int) -> bool:
    """Whether `eqn` multiplies by operand number `side` in a way that is known here."""
    name = eqn.primitive.name
    if name == "conv_general_dilated":
        return side == 1 and eqn.params["batch_group_count"] == 1
    if name == "ragged_dot_general":
        numbers = eqn.params["ragged_dot_dimension_numbers"]
        return side == 1 and numbers.dot_dimension_numbers[0][0] == (1,) and len(eqn.invars) == 3
    return name == "dot_general"


def weight_matrices(eqn: JaxprEqn, side: int, weight: Arrangement) -> Arrangement:
    params = eqn.params
    if eqn.primitive.name == "conv_general_dilated":
        kernel = weight.transpose(*params["dimension_numbers"].rhs_spec)
        outputs, groups = kernel.shape[0], params["feature_group_count"]
        return kernel.reshape(groups, outputs // groups, math.prod(kernel.shape[1:])).matrices(
            [0], [2]
        )
    if eqn.primitive.name == "ragged_dot_general":
        numbers = params["ragged_dot_dimension_numbers"]
        return weight.matrices(numbers.rhs_group_dimensions, numbers.dot_dimension_numbers[0][1])
    contracted, batch = params["dimension_numbers"]
    return weight.matrices(batch[side], contracted[side])


def input_columns(eqn: JaxprEqn, side: int, x: jax.Array, *more: Any) -> jax.Array:
    """The other operand, as `[stack, K, rows]`."""
    params, x = eqn.params, x.astype(jnp.float32)
    if eqn.primitive.name == "conv_general_dilated":
        return _patches(x, eqn.invars[1].aval.shape, params)  # type: ignore[attr-defined]
    if eqn.primitive.name == "ragged_dot_general":
        ends, rows = jnp.cumsum(more[0])[:, None, None], jnp.arange(len(x))[:, None]
        return jnp.where((ends - more[0][:, None, None] <= rows) & (rows < ends), x, 0).mT
    contracted, batch = params["dimension_numbers"]
    return Arrangement(x.shape).matrices(batch[1 - side], contracted[1 - side]).apply(x)


def _patches(x: jax.Array, kernel: tuple[int, ...], params: Any) -> jax.Array:
    numbers = params["dimension_numbers"]
    names = "window_strides", "padding", "lhs_dilation", "rhs_dilation"
    patches = lax.conv_general_dilated_patches(
        x.transpose(numbers.lhs_spec),
        [kernel[axis] for axis in numbers.rhs_spec[2:]],
        **{name: params[name] for name in names},
    )
    groups = params["feature_group_count"]
    return (
        jnp.moveaxis(patches, 1, -1)
        .reshape(-1, groups, patches.shape[1] // groups)
        .transpose(1, 2, 0)
    )
