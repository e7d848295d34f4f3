"""The fused dequant-dot as a JAX primitive.

The kernel is chosen when lowering, after every `vmap` has been folded into the rows and the
platform is known. The product is linear in x, and its transpose is the product with `q.mT`, so
derivatives of any order run on the same kernels and keep only the packed weight.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxq.kernels.strategy import Activations, matmul
from jaxq.kernels.tiles.plain import result_dtype
from jaxq.support.sharding import shard_count, vary_alike
from jaxq.tensors.tensor import QuantizedTensor

dequant_dot_p = Primitive("dequant_dot")


def dequant_dot(x: jax.Array, q: QuantizedTensor, activations: Activations = None) -> jax.Array:
    """`[*stack, *rows, K] @ [*stack, K, N]`, for a `q` whose packed axis is -2.

    int8 `x` multiplies the stored fields, less the middle one, and gives int32.
    """
    leaves, structure = jax.tree.flatten(q)
    return dequant_dot_p.bind(*vary_alike(x, *leaves), structure=structure, activations=activations)


def _compute(x: jax.Array, *leaves: jax.Array, structure: Any, **options: Any) -> jax.Array:
    q = structure.unflatten(leaves)
    stack, (depth, columns) = q.shape[:-2], q.shape[-2:]
    kernel: Any = functools.partial(matmul, **options)
    rows = x.reshape(*stack, math.prod(x.shape[len(stack) : -1]), depth)
    if stack and options.get("devices", 1) == 1:
        flat = jax.tree.map(lambda a: lax.collapse(a, 0, len(stack)), (rows, q))
        product = lax.map(lambda pair: kernel(*pair), flat)
    else:
        for _ in stack:  # A loop, or merging the axes, would gather a stack that is split.
            kernel = jax.vmap(kernel)
        product = kernel(rows, q)
    return product.reshape(*x.shape[:-1], columns)


def device_count(context: Any) -> int:
    """How many devices the compiler may split the operands of a primitive's lowering over."""
    # With `in_shardings` alone, the operands' types do not show the mesh.
    devices = getattr(context.module_context.axis_context, "num_devices", 1)
    for mesh in (aval.sharding.mesh for aval in context.avals_in):
        if not mesh.empty:
            devices = mesh.size // shard_count(mesh, mesh.manual_axes)
    return devices


def _lower(context: Any, *args: Any, platform: str, **params: Any) -> Any:
    kernel = functools.partial(_compute, platform=platform, devices=device_count(context))
    result = context.avals_out[0].sharding
    if result.mesh.explicit_axes and not result.mesh.auto_axes:
        # Only rows can be split over these axes, as `vmap` splits them outside of `shard_map`.
        kernel = jax.shard_map(
            functools.partial(_compute, platform=platform, devices=1, **params),
            mesh=result.mesh,
            in_specs=tuple(aval.sharding.spec for aval in context.avals_in),
            out_specs=result.spec,
            axis_names=set(result.mesh.explicit_axes),
            check_vma=False,
        )
        params = {}
    return mlir.lower_fun(kernel, multiple_results=False)(context, *args, **params)


def _result_type(x: Any, *leaves: Any, structure: Any, activations: Activations) -> Any:
    shape = (*x.shape[:-1], structure.unflatten(leaves).shape[-1])
    return x.update(shape=shape, dtype=result_dtype(x.dtype), weak_type=False)


def _batch(
    args: Sequence[jax.Array], axes: Sequence[int | None], **params: Any
) -> tuple[jax.Array, int]:
    x, *leaves = args
    if all(axis is None for axis in axes[1:]):
        assert axes[0] is not None
        first_row_axis = leaves[0].ndim - 2
        x = jnp.moveaxis(x, axes[0], first_row_axis)
        return dequant_dot_p.bind(x, *leaves, **params), first_row_axis
    pairs = list(zip(args, axes, strict=True))
    size = next(arg.shape[axis] for arg, axis in pairs if axis is not None)
    stacked = [batching.bdim_at_front(arg, axis, size) for arg, axis in pairs]
    return dequant_dot_p.bind(*stacked, **params), 0


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any
) -> tuple[jax.Array, Any]:
    (x, *leaves), (x_dot, *leaf_dots) = primals, tangents
    exact = {**params, "activations": None}  # Gradients pass straight through rounding.
    result, terms = dequant_dot_p.bind(*primals, **params), []
    if x.dtype == jnp.int8:  # Scales play no part.
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    if not isinstance(x_dot, ad.Zero):
        terms.append(dequant_dot_p.bind(x_dot, *leaves, **exact))
    if not all(isinstance(dot, ad.Zero) for dot in leaf_dots):
        # Scales are being trained. JAX differentiates the tiled kernel itself.
        tiled = functools.partial(_compute, x, **exact, platform="any")
        terms.append(jax.jvp(tiled, leaves, [ad.instantiate_zeros(dot) for dot in leaf_dots])[1])
    return result, functools.reduce(jnp.add, terms)


def _transpose(
    cotangent: Any, x: Any, *leaves: jax.Array, structure: Any, activations: Activations
) -> list[Any]:
    x_bar = dequant_dot(ad.instantiate_zeros(cotangent), structure.unflatten(leaves).mT)
    return [x_bar, *[None] * len(leaves)]


@functools.cache
def _compiled(structure: Any, activations: Activations) -> Any:
    return jax.jit(
        functools.partial(dequant_dot_p.bind, structure=structure, activations=activations)
    )


def _run(*args: jax.Array, **params: Any) -> jax.Array:
    with jax.disable_jit(False):
        return _compiled(**params)(*args)


dequant_dot_p.def_impl(_run)
dequant_dot_p.def_abstract_eval(_result_type)
batching.primitive_batchers[dequant_dot_p] = _batch
ad.primitive_jvps[dequant_dot_p] = _jvp
ad.primitive_transposes[dequant_dot_p] = _transpose
for _platform in ("cpu", "cuda", None):
    _rule = functools.partial(_lower, platform=_platform or "any")
    mlir.register_lowering(dequant_dot_p, _rule, platform=_platform)
