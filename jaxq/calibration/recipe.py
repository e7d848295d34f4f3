"""The methods that `quantize_model` takes by name, and how they combine on one layer."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxq import algorithms
from jaxq.algorithms import hessians
from jaxq.algorithms.bases import Algorithm
from jaxq.calibration.sequence import Statistics
from jaxq.codes import checks
from jaxq.tensors.tensor import QuantizedTensor

# Outermost first.
_BASES: dict[str, Algorithm] = {
    "outliers": algorithms.outliers,
    "awq": algorithms.awq,
    "smoothquant": algorithms.smoothquant,
    "hadamard": algorithms.hadamard,
}
METHODS = ("importance", "gptq", *_BASES, "tune")
DEFAULT = ("hadamard", "gptq")

# A layer makes up for only this share of the errors before it. More would cost on unlike inputs.
_CORRECTED_SHARE = 0.6
# An input that is nearly always zero would get huge weights, which ruin its group's scale, and the
# result once it is not zero. So an input's weights move by at most this share of a typical weight.
_LARGEST_CORRECTION = 0.1


@dataclasses.dataclass(frozen=True)
class Recipe:
    methods: frozenset[str]

    @classmethod
    def of(cls, method: str | Sequence[str] | None) -> "Recipe":
        names = DEFAULT if method is None else [method] if isinstance(method, str) else method
        for name in names or [""]:
            checks.choice(name, "method", METHODS)
        if {"awq", "smoothquant"} <= set(names):
            raise ValueError("method has awq and smoothquant, which both scale inputs; keep one")
        return cls(frozenset(names))

    @property
    def corrects(self) -> bool:
        """Whether a layer makes up for the errors of those before it."""
        return "gptq" in self.methods

    @property
    def tunes(self) -> bool:
        return "tune" in self.methods

    @property
    def changes_basis(self) -> bool:
        return not self.methods.isdisjoint(_BASES)

    @property
    def stores_more(self) -> bool:
        """Whether a tensor gets arrays besides its codes and scales."""
        return not self.methods.isdisjoint(_BASES.keys() - {"hadamard"})

    def round(
        self, layer: jax.Array, seen: Statistics, options: Mapping[str, Any], is_whole: bool
    ) -> QuantizedTensor:
        """A basis changes only if the model multiplies by the grouped axis whole: `is_whole`."""
        arrangement, hessian, drift = seen
        weight, hessian = layer.astype(jnp.float32), hessians.damped(hessian, hessians.DAMPING)
        if drift is not None:
            matrices = arrangement.apply(weight)
            corrected = hessians.corrected(matrices, hessian, _CORRECTED_SHARE * drift)
            weight = arrangement.undo(_towards(matrices, corrected))
        algorithm: Algorithm = functools.partial(algorithms.importance, arrangement=arrangement)
        if "gptq" in self.methods:
            algorithm = functools.partial(algorithms.gptq, arrangement=arrangement, damping=0)
        if is_whole and layer.ndim == 2 and arrangement.reads_along(options["axis"]):
            for name in reversed([name for name in _BASES if name in self.methods]):
                algorithm = functools.partial(_BASES[name], then=algorithm)
        return dataclasses.replace(algorithm(weight, hessian, **options), dtype=layer.dtype)


@jax.jit
def _towards(weight: jax.Array, corrected: jax.Array) -> jax.Array:
    """`corrected`, a stack of `[K, N]`, with no row further from `weight` than is safe."""
    limit = _LARGEST_CORRECTION * jnp.sqrt(jnp.square(weight).mean((1, 2), keepdims=True))
    change = corrected - weight
    size = jnp.sqrt(jnp.square(change).mean(2, keepdims=True))
    return jnp.where(size > limit, weight + change * (limit / size), corrected)
