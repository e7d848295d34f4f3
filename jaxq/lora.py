"""Low-rank adapters on a frozen model (Hu et al., 2021).

Adapters are a plain dict of arrays, apart from the weights, so an optimizer sees nothing else.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq import checks
from jaxq.paths import flatten_with_paths, match_rules
from jaxq.tensor import QuantizedTensor
from jaxq.tracing.view import Adapted, View
from jaxq.tracing.wrapping import is_weight

Adapters = Mapping[str, Mapping[str, jax.Array]]


def init(params: Any, rules: Mapping[str, int | None], *, key: jax.Array) -> Adapters:
    """Adapters that change nothing yet, for the matrices whose paths `rules` give a rank.

    For a weight `[*stack, K, *outputs]` with groups along K, `a` is `[*stack, K, rank]` and `b` is
    `[*stack, rank, *outputs]`. For floats, and with groups along the last axis, K is second to
    last, so one adapter means the same on a matrix however that is stored.
    """
    paths, leaves, _ = flatten_with_paths(params, is_weight)
    matrices = {path: leaf for path, leaf in zip(paths, leaves, strict=True) if _is_matrix(leaf)}
    patterns, adapters = match_rules(rules, list(matrices)), {}
    for index, (path, weight) in enumerate(matrices.items()):
        if path not in patterns or (rank := rules[patterns[path]]) is None:
            continue
        if checks.integer(rank, f"the rank for {path}") < 1:
            raise ValueError(
                f"the rank for {path} is {rank}; use 1 or more, or None for no adapter"
            )
        stack, depth, outputs = _sizes(weight)
        shapes = {"a": (*stack, depth, rank), "b": (*stack, rank, *outputs)}
        adapters[path] = {name: jnp.zeros(shape, jnp.float32) for name, shape in shapes.items()}
        # The factor that meets the input is the random one.
        name, inputs = ("b", outputs[0]) if _axis(weight) == -1 else ("a", depth)
        noise = jax.random.normal(jax.random.fold_in(key, index), shapes[name], jnp.float32)
        adapters[path][name] = noise / math.sqrt(inputs)
    return adapters


def attach(params: Any, adapters: Adapters, scale: float = 1.0) -> Any:
    """`params` for a wrapped function, in which each adapted weight is `weight + scale * a @ b`."""
    return _map(lambda adapted: adapted, params, adapters, scale)


def merge(params: Any, adapters: Adapters, scale: float = 1.0) -> Any:
    """`params` with each adapted weight as one float array, which may then be quantized again."""
    return _map(lambda adapted: View.of(adapted, "").floats(), params, adapters, scale)


def _map(finish: Callable[[Adapted], Any], params: Any, adapters: Adapters, scale: float) -> Any:
    paths, leaves, structure = flatten_with_paths(params, is_weight)
    if unknown := adapters.keys() - set(paths):
        raise ValueError(f"params has no {min(unknown)}; pass the tree that the adapters are for")
    return structure.unflatten(
        finish(_adapted(leaf, adapters[path], scale, path)) if path in adapters else leaf
        for path, leaf in zip(paths, leaves, strict=True)
    )


def _adapted(weight: Any, adapter: Mapping[str, jax.Array], scale: float, path: str) -> Adapted:
    (stack, depth, outputs), a, b = _sizes(weight), adapter["a"], adapter["b"]
    rank = a.shape[-1]
    if (a.shape, b.shape) != ((*stack, depth, rank), (*stack, rank, *outputs)):
        raise ValueError(
            f"{path}: an adapter of {a.shape} and {b.shape} does not fit shape {weight.shape}; "
            "make it with lora.init on these params"
        )
    a = jnp.moveaxis(a, -1, 0).reshape(rank, *stack, depth, *[1] * len(outputs))
    b = scale * jnp.moveaxis(b, len(stack), 0).reshape(rank, *stack, 1, *outputs)
    return Adapted(weight, a, b)


def _is_matrix(leaf: Any) -> bool:
    kinds = jax.Array | np.ndarray | QuantizedTensor
    return isinstance(leaf, kinds) and leaf.ndim > 1 and jnp.issubdtype(leaf.dtype, jnp.floating)


def _axis(weight: Any) -> int:
    return weight.axis if isinstance(weight, QuantizedTensor) else -2


def _sizes(weight: Any) -> tuple[tuple[int, ...], int, tuple[int, ...]]:
    shape, axis = weight.shape, min(_axis(weight), -2)
    return shape[:axis], shape[axis], shape[axis + 1 :]
