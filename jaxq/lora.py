"""Low-rank adapters on a frozen model (Hu et al., 2021).

Adapters are a plain dict of arrays, apart from the weights, so an optimizer sees nothing else.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxq.codes import checks
from jaxq.support.paths import flatten_with_paths, match_rules
from jaxq.tensors.tensor import QuantizedTensor
from jaxq.tracing.view import View
from jaxq.tracing.weights import Adapted, is_matrix, is_weight

Adapters = Mapping[str, Mapping[str, jax.Array]]

# Between the paths of a shared weight, in the key of its one adapter. `jit` keeps no other trace
# of the sharing.
_TIE = "|"
# No convolution's window has this many places.
_WINDOW = 64


def init(params: Any, rules: Mapping[str, int | None], *, key: jax.Array) -> Adapters:
    """Adapters that change nothing yet, as `{path: {"a": array, "b": array}}`.

    `rules` maps patterns of paths, as in `quantize_model`, to a rank, or to None for no adapter.

    For a weight `[*stack, K, *outputs]` with groups along K, `a` is `[*stack, K, rank]` and `b` is
    `[*stack, rank, *outputs]`. For floats, and with groups along the last axis, K is second to
    last, so one adapter means the same on a matrix however that is stored. A convolution's
    `[out, in, *window]` kernel is one matrix, with `out` as K.

    >>> adapters = init({"w": jnp.ones((64, 8))}, {"w": 4}, key=jax.random.key(0))
    >>> jax.tree.map(jnp.shape, adapters)
    {'w': {'a': (64, 4), 'b': (4, 8)}}
    """
    paths, leaves, _ = flatten_with_paths(params, is_weight)
    matrices = {path: leaf for path, leaf in zip(paths, leaves, strict=True) if is_matrix(leaf)}
    patterns, adapters = match_rules(rules, list(matrices)), {}
    shared: dict[int, list[str]] = {}
    for path, weight in matrices.items():
        shared.setdefault(id(weight), []).append(path)
    for index, tied in enumerate(shared.values()):
        hits, path, weight = set(map(patterns.get, tied)), _TIE.join(tied), matrices[tied[0]]
        if (rank := next((rules[pattern] for pattern in rules if pattern in hits), None)) is None:
            continue
        if checks.integer(rank, f"the rank for {path}") < 1:
            raise ValueError(
                f"the rank for {path} is {rank}; use 1 or more, or None for no adapter"
            )
        axis, is_input = _split_axis(weight)
        shapes = _shapes(weight.shape, axis, rank)
        adapters[path] = {name: jnp.zeros(shape, jnp.float32) for name, shape in shapes.items()}
        # The factor that meets the input is the random one.
        name = "a" if is_input else "b"
        inputs = weight.shape[axis] if is_input else math.prod(weight.shape[axis + 1 :])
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
    given = dict(zip(paths, leaves, strict=True))
    results = dict(given)
    for name, adapter in adapters.items():
        finished: dict[int, Any] = {}  # A shared weight stays shared.
        for path in [name] if name in given else name.split(_TIE):
            if path not in given:
                raise ValueError(f"params has no {path}; pass the tree that the adapters are for")
            if id(weight := given[path]) not in finished:
                finished[id(weight)] = finish(_adapted(weight, adapter, scale, path))
            results[path] = finished[id(weight)]
    return structure.unflatten(results[path] for path in paths)


def _adapted(weight: Any, adapter: Mapping[str, jax.Array], scale: float, path: str) -> Adapted:
    if isinstance(weight, Adapted):
        raise ValueError(f"{path} has an adapter already; pass the tree from before lora.attach")
    shape, a, b = weight.shape, adapter["a"], adapter["b"]
    axis, rank = a.ndim - 2, a.shape[-1]
    if not 0 <= axis < len(shape) - 1 or {"a": a.shape, "b": b.shape} != _shapes(shape, axis, rank):
        raise ValueError(
            f"{path}: an adapter of {a.shape} and {b.shape} does not fit shape {shape}; "
            "make it with lora.init on these params"
        )
    a = jnp.expand_dims(jnp.moveaxis(a, -1, 0), range(axis + 2, len(shape) + 1))
    return Adapted(weight, a, scale * jnp.expand_dims(jnp.moveaxis(b, axis, 0), axis + 1))


def _split_axis(weight: Any) -> tuple[int, bool]:
    """The last axis that `a` runs along, and whether that one meets the input."""
    shape = weight.shape
    grouped = len(shape) + (weight.axis if isinstance(weight, QuantizedTensor) else -2)
    is_last = grouped == len(shape) - 1
    outputs = shape[-2] if is_last else math.prod(shape[grouped + 1 :])
    # Many matrices of a few outputs each are really a kernel's output channels.
    if grouped - is_last > 0 and outputs < min(shape[0], _WINDOW):
        return 0, False
    return grouped - is_last, not is_last


def _shapes(shape: tuple[int, ...], axis: int, rank: int) -> dict[str, tuple[int, ...]]:
    return {"a": (*shape[: axis + 1], rank), "b": (*shape[:axis], rank, *shape[axis + 1 :])}
