"""A GPU kernel in place of a JAX function, wherever that needs no transformation of the kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxq.kernels.primitive import device_count
from jaxq.support.sharding import vary_alike

Function = Callable[..., jax.Array]

shortcut_p = Primitive("shortcut")


def with_shortcut(function: Function, kernel: Function, *args: Any, dtype: Any) -> jax.Array:
    """`function(*args, dtype)`, which `kernel` computes if it is lowered for one NVIDIA GPU."""
    leaves, structure = jax.tree.flatten(args)
    options = {"function": function, "kernel": kernel, "structure": structure, "dtype": dtype}
    return shortcut_p.bind(*vary_alike(*leaves), **options)


def _flat(function: Function, structure: Any, dtype: Any, **_: Any) -> Function:
    return lambda *leaves: function(*structure.unflatten(leaves), dtype)


def _result_type(*leaves: Any, **params: Any) -> Any:
    return jax.make_jaxpr(_flat(**params))(*leaves).out_avals[0]


def _lower(context: Any, *leaves: Any, on_gpu: bool, **params: Any) -> Any:
    if on_gpu and device_count(context) == 1:
        params["function"] = params["kernel"]
    return mlir.lower_fun(_flat(**params), multiple_results=False)(context, *leaves)


def _batch(leaves: Sequence[Any], axes: Sequence[Any], **params: Any) -> tuple[jax.Array, int]:
    return jax.vmap(_flat(**params), tuple(axes))(*leaves), 0


def _jvp(leaves: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    return jax.jvp(_flat(**params), list(leaves), [ad.instantiate_zeros(t) for t in tangents])


shortcut_p.def_impl(lambda *leaves, **params: _flat(**params)(*leaves))
shortcut_p.def_abstract_eval(_result_type)
batching.primitive_batchers[shortcut_p] = _batch
ad.primitive_jvps[shortcut_p] = _jvp
mlir.register_lowering(shortcut_p, functools.partial(_lower, on_gpu=False))
mlir.register_lowering(shortcut_p, functools.partial(_lower, on_gpu=True), platform="cuda")
