"""Changes to a matrix's inputs that make it easier to round. `then` rounds what they leave."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxq.algorithms import hessians
from jaxq.algorithms.feedback import importance
from jaxq.codes import checks
from jaxq.codes.formats import FormatLike
from jaxq.quantization.from_floats import quantize
from jaxq.quantization.planning import grouped_axis
from jaxq.support.precision import exact_matmul
from jaxq.tensors.basis import LARGEST_ROTATION, Basis, rotate
from jaxq.tensors.dequantization import dequantize
from jaxq.tensors.tensor import QuantizedTensor

Algorithm = Callable[..., QuantizedTensor]

_AWQ_STRENGTHS = np.linspace(0, 0.9, 10)
_AWQ_COLUMNS = 256
_WIDEST_SCALE = 2.0**7


def hadamard(
    w: ArrayLike,
    hessian: ArrayLike,
    format: FormatLike,
    *,
    size: int = 32,
    then: Algorithm = importance,
    **options: Any,
) -> QuantizedTensor:
    """Mix each run of inputs by a Hadamard matrix, which evens out both weights and activations.

    Runs have the largest length that divides both `size`, a power of two, and the axis.
    """
    if not 1 <= checks.integer(size, "size") <= LARGEST_ROTATION or size & size - 1:
        raise ValueError(
            f"size={size} is not a power of two up to {LARGEST_ROTATION}; use one such as 32"
        )
    layer = _Layer(w, hessian, format, options)
    size = math.gcd(size, len(layer.weight))
    q = layer.rounded(then, *_rotated(layer.weight, layer.hessian, size))
    return _changed(q, "hadamard", ("rotation", "scale", "outliers"), rotation=size)


def smoothquant(
    w: ArrayLike,
    hessian: ArrayLike,
    format: FormatLike,
    *,
    strength: float = 0.5,
    then: Algorithm = importance,
    **options: Any,
) -> QuantizedTensor:
    """Move a share, `strength`, of each input's size into its weights (Xiao et al., 2023).

    That suits `activations="int8"`. Sizes are root mean squares, which a Hessian gives.
    """
    if not 0 <= strength <= 1:
        raise ValueError(f"strength={strength} is out of range; use 0 to 1")
    layer = _Layer(w, hessian, format, options)
    return _scaled(layer, _scales(layer.weight, layer.hessian, strength, 1 - strength), then)


def awq(
    w: ArrayLike,
    hessian: ArrayLike,
    format: FormatLike,
    *,
    then: Algorithm = importance,
    **options: Any,
) -> QuantizedTensor:
    """Enlarge the weights of large inputs, by the power that errs least (Lin et al., 2024)."""
    layer = _Layer(w, hessian, format, options)
    sample = layer.weight[:, :: max(layer.weight.shape[1] // _AWQ_COLUMNS, 1)]

    def loss(scale: jax.Array) -> jax.Array:
        plain = layer.rounded(_nearest, sample / scale, None)
        return _loss(sample - layer.values(plain) * scale, layer.hessian)

    trials = [_scales(layer.weight, layer.hessian, power, power) for power in _AWQ_STRENGTHS]
    return _scaled(layer, jnp.stack(trials)[jnp.stack(list(map(loss, trials))).argmin()], then)


def outliers(
    w: ArrayLike,
    hessian: ArrayLike,
    format: FormatLike,
    *,
    count: int | None = None,
    then: Algorithm = importance,
    **options: Any,
) -> QuantizedTensor:
    """Keep the rows of the largest inputs in bfloat16, as LLM.int8() does (Dettmers et al., 2022).

    `count` rows are kept, by default one in 256. They also take up what they can of the others'
    errors.
    """
    layer = _Layer(w, hessian, format, options)
    length = len(layer.weight)
    count = -(-length // 256) if count is None else checks.integer(count, "count")
    if not 1 <= count <= length:
        raise ValueError(f"count={count} is out of range; use 1 to {length}")
    damped = hessians.damped(layer.hessian, 1e-3)
    chosen = jax.lax.top_k(hessians.diagonal(damped), count)[1]
    # What a change in the chosen rows can do for an error in each of the others.
    remedy = jnp.linalg.solve(damped[chosen][:, chosen], damped[chosen])
    rest = jnp.ones((length, 1), jnp.float32).at[chosen].set(0)
    left = (damped - exact_matmul(damped[:, chosen], remedy)) * rest * rest.T
    q = layer.rounded(then, layer.weight * rest, left)
    rows = exact_matmul(remedy, layer.weight - layer.values(q)).astype(jnp.bfloat16)
    return _changed(q, "outliers", ("outliers",), outliers=chosen[:, None], outlier_rows=rows)


class _Layer:
    """A matrix as float32 `[K, N]`, whichever way round it came."""

    def __init__(self, w: ArrayLike, hessian: ArrayLike, format: FormatLike, options: Any) -> None:
        w = checks.real_array(w, "w")
        if w.ndim != 2:
            raise ValueError(f"w has shape {w.shape}, but must be a matrix; pass one at a time")
        if given := options.keys() & {"scale", "zero_point", "super_scale"}:
            raise ValueError(f"{min(given)} would not fit the changed matrix; leave it out")
        self._turned = grouped_axis(w.shape, options.get("axis"), options.get("group_size")) == -1
        self._format, self._options, self._dtype = format, options, w.dtype
        self.weight = (w.T if self._turned else w).astype(jnp.float32)
        self.hessian = hessians.checked(hessian, 1, len(self.weight))[0]

    def rounded(self, then: Algorithm, weight: jax.Array, hessian: Any) -> QuantizedTensor:
        q = then(weight.T if self._turned else weight, hessian, self._format, **self._options)
        return dataclasses.replace(q, dtype=self._dtype)

    def values(self, q: QuantizedTensor) -> jax.Array:
        return dequantize(q.T if self._turned else q, jnp.float32)


def _nearest(w: jax.Array, hessian: None, format: FormatLike, **options: Any) -> QuantizedTensor:
    """Plain rounding, without the options that are meant for `then`."""
    known = options.keys() & inspect.signature(quantize).parameters.keys()
    return quantize(w, format, **{name: options[name] for name in known})


def _changed(
    q: QuantizedTensor, name: str, outer: tuple[str, ...], **change: Any
) -> QuantizedTensor:
    """`q` with one more change, which a product makes before those that `q` has."""
    plain = Basis(q.layout.length)
    basis = q.basis or plain
    if any(getattr(basis, field) is not getattr(plain, field) for field in outer):
        raise ValueError(
            f"then= has changed the inputs in a way that cannot follow {name}; nest them in the "
            "order outliers, awq or smoothquant, hadamard"
        )
    return dataclasses.replace(q, basis=dataclasses.replace(basis, **change))


def _scaled(layer: _Layer, scale: jax.Array, then: Algorithm) -> QuantizedTensor:
    wide = scale.astype(jnp.float32)
    q = layer.rounded(then, layer.weight / wide, layer.hessian * wide * wide.T)
    return _changed(q, "scaling", ("scale", "outliers"), scale=scale)


@jax.jit
def _scales(
    weight: jax.Array, hessian: jax.Array, of_inputs: float, of_weights: float
) -> jax.Array:
    """`[K, 1]` to multiply the inputs by, given the powers of the two sizes."""

    def logs(squares: jax.Array) -> jax.Array:
        """Of the sizes, relative to their geometric mean. What is zero counts as typical."""
        seen = squares > 0
        each = jnp.log2(jnp.where(seen, squares, 1)) / 2
        return jnp.where(seen, each - each.sum() / jnp.maximum(seen.sum(), 1), 0)

    powers = of_weights * logs((weight * weight).sum(1)) - of_inputs * logs(
        hessians.diagonal(hessian)
    )
    return jnp.clip(2**powers, 1 / _WIDEST_SCALE, _WIDEST_SCALE).astype(jnp.bfloat16)[:, None]


@functools.partial(jax.jit, static_argnums=2)
def _rotated(weight: jax.Array, hessian: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    return rotate(weight, size, -2), rotate(rotate(hessian, size, -1), size, -2)


@jax.jit
def _loss(errors: jax.Array, hessian: jax.Array) -> jax.Array:
    return (errors * exact_matmul(hessian, errors)).sum()
