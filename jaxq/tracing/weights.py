"""The leaves of a tree that `wrap` keeps packed."""

import dataclasses
from typing import ClassVar, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.support.precision import exact
from jaxq.tensors.tensor import QuantizedTensor


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Adapted:
    """A weight plus the low-rank update `(a * b).sum(0)`, which is never formed."""

    base: QuantizedTensor | jax.Array
    a: jax.Array
    b: jax.Array

    __array_ufunc__: ClassVar[None] = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def __repr__(self) -> str:
        base = self.base if isinstance(self.base, QuantizedTensor) else type(self.base).__name__
        return f"Adapted({base})"

    def _unwrapped(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "a weight with an adapter is not an array; pass the result of lora.attach to "
            "jaxq.wrap(fn), or use lora.merge"
        )

    __array__ = __getitem__ = __matmul__ = __rmatmul__ = astype = reshape = _unwrapped
    T = property(_unwrapped)


Weight = QuantizedTensor | Adapted | jax.Array


def formed_update(a: jax.Array, b: jax.Array) -> jax.Array:
    """The floats that the parts of a low-rank update stand for."""
    return exact(jnp.einsum, "r...,r...->...", a, b)


def is_weight(leaf: object) -> bool:
    return isinstance(leaf, QuantizedTensor | Adapted)


def is_matrix(leaf: object) -> bool:
    """Whether `leaf` is a weight, or floats that could be one."""
    if isinstance(leaf, jax.Array | np.ndarray):
        return leaf.ndim > 1 and jnp.issubdtype(leaf.dtype, jnp.floating)
    return isinstance(leaf, QuantizedTensor | Adapted) and len(leaf.shape) > 1
