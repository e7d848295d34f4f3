"""What the interpreter does where a weight is multiplied, or would have to become floats."""

import dataclasses
import re
import warnings
from collections.abc import Mapping
from typing import Literal

import jax
import jax.numpy as jnp

from jaxq.codes.rounding import TINY
from jaxq.kernels.strategy import Activations
from jaxq.ops import dot
from jaxq.quantization.from_floats import quantize
from jaxq.tensors.tensor import QuantizedTensor
from jaxq.tracing.view import View

OnDequantize = Literal["error", "warn", "allow"]
# For each weight's path, the least and the greatest input to expect.
Ranges = Mapping[str, tuple[float, float]]


@dataclasses.dataclass
class Policy:
    """Subclasses watch how a function uses its weights."""

    activations: Activations | Ranges = None
    on_dequantize: OnDequantize = "error"

    def on_product(self, view: View, contracted: list[int], x: jax.Array) -> None:
        """`x` is about to be multiplied along the `contracted` axes of `view`."""

    def on_look_up(self, view: View, axis: int) -> None:
        """Entries of an `axis` of `view` are about to be picked by index."""

    def on_floats(self, view: View, use: str) -> None:
        """`view` is about to become floats, for a `use` that has no rule."""
        if not view.is_packed or view.is_rows or view.is_zero or self.on_dequantize == "allow":
            return
        problem = f"{view.path} would be rebuilt in floats for {use}"
        if self.on_dequantize == "error":
            raise TypeError(f"{problem}. {self.remedy(view.path)}")
        warnings.warn(problem, stacklevel=2)

    def remedy(self, path: str) -> str:
        rule = re.sub(r"^argument [^/]*/?", "", path)
        how = f" with rules={{{rule!r}: None}}" if rule else ""
        return (
            f"Leave it in float{how}, or pass on_dequantize='allow' to dequantize it on every call"
        )

    def has_range(self, path: str) -> bool:
        return isinstance(self.activations, Mapping) and path in self.activations

    def matmul(self, x: jax.Array, q: QuantizedTensor, path: str) -> jax.Array:
        if not isinstance(self.activations, Mapping):
            return dot(x, q, activations=self.activations)
        if not self.has_range(path):
            return dot(x, q)
        if q.basis is not None:  # The range is that of x before the change, which evens it out.
            return dot(x, q, activations="int8")
        low, high = min(self.activations[path][0], 0), max(self.activations[path][1], 0)
        scale = max((high - low) / 255, TINY)
        rounded = quantize(
            x, "uint8", axis=-1, scale=scale, zero_point=jnp.uint8(round(-low / scale))
        )
        return dot(rounded, q, preferred_element_type=x.dtype)
