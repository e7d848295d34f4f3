"""`dot` and `@`."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxq import gemm
from jaxq.codes import checks
from jaxq.codes.formats import FormatLike
from jaxq.codes.rounding import at_least_float32
from jaxq.contraction import (
    is_explicit_matrix,
    matmul,
    matmul_by_shards,
    result_shape,
    result_spec,
    turned,
)
from jaxq.kernels.strategy import Activations
from jaxq.quantization.from_floats import quantize
from jaxq.support.compiling import wide_jit
from jaxq.support.sharding import compiler_sharded, resharded
from jaxq.tensors.tensor import QuantizedTensor

Operand = ArrayLike | QuantizedTensor
Requantize = FormatLike | Mapping[str, Any]


@overload
def dot(
    a: Operand,
    b: Operand,
    *,
    activations: Activations = None,
    bias: ArrayLike | None = None,
    preferred_element_type: DTypeLike | None = None,
    requantize: None = None,
) -> jax.Array: ...


@overload
def dot(
    a: Operand,
    b: Operand,
    *,
    activations: Activations = None,
    bias: ArrayLike | None = None,
    requantize: Requantize,
) -> QuantizedTensor: ...


def dot(
    a: Operand,
    b: Operand,
    *,
    activations: Activations = None,
    bias: ArrayLike | None = None,
    preferred_element_type: DTypeLike | None = None,
    requantize: Requantize | None = None,
) -> jax.Array | QuantizedTensor:
    """`a @ b + bias` as in `jnp.matmul`, where either operand, or both, may be quantized.

    The result equals the product with `dequantize(q, float32)` to float32 rounding, and has the
    float operand's dtype. Only a cache-sized tile is ever in floats. The product is fastest when
    groups run along the contracted axis: quantize an `[out, in]` weight with `axis=-1`, and use
    `x @ q.T`.

    Args:
        activations: "int8" lets the product round the float operand to integers of at least 8
            bits, where that is faster. It adds under 2% of error.
        bias: Added to the product, in the result's units.
        preferred_element_type: The result's dtype. For two integer tensors, int32 gives the exact
            sums of `(code - zero_point)` products, without scales, or raises if it cannot.
        requantize: A format, or a dict of `quantize`'s arguments, for a quantized result. Its
            groups run along the last axis by default, ready for the next product.

    >>> dot(jnp.ones(4), quantize(jnp.ones((4, 2)), "int4")).tolist()
    [4.0, 4.0]
    >>> q = quantize(jnp.array([[3.0, -2.0]]), "int8", scale=1.0)
    >>> dot(q, q.T, bias=100, preferred_element_type=jnp.int32).tolist()
    [[113]]
    """
    checks.choice(activations, "activations", (None, "int8"))
    operands: list[Any] = [
        operand if isinstance(operand, QuantizedTensor) else checks.real_array(operand, name)
        for operand, name in ((a, "a"), (b, "b"))
    ]
    floats = [operand for operand in operands if not isinstance(operand, QuantizedTensor)]
    if len(floats) == 2 and activations is not None:
        raise ValueError("activations='int8' needs a quantized operand; use jaxq.quantize")
    dtype = _result_dtype(preferred_element_type, len(floats), requantize)
    if bias is not None:
        bias = _checked_bias(bias, result_shape(*(operand.shape for operand in operands)), dtype)
    if dtype == np.int32:
        result_shape(*(operand.shape for operand in operands))
        gemm.check_int32(operands[0], operands[1], bias)
    result = _dot(*operands, None if bias is None else checks.to_device(bias), activations, dtype)
    return result if requantize is None else _requantized(result, requantize, floats or operands)


def _result_dtype(preferred: DTypeLike | None, floats: int, requantize: Requantize | None) -> Any:
    """The dtype to compute, or None for that of the operands."""
    if preferred is None:
        return None if requantize is None else np.dtype(np.float32)
    if requantize is not None:
        raise ValueError(
            "preferred_element_type and requantize both name the result; pass only one"
        )
    if np.dtype(preferred) != np.int32:
        return checks.float_dtype(preferred, "preferred_element_type")
    if floats:
        raise ValueError(
            "preferred_element_type=int32 needs both operands quantized; use jaxq.quantize"
        )
    return np.dtype(np.int32)


def _checked_bias(bias: ArrayLike, shape: tuple[int, ...], dtype: Any) -> checks.AnyArray:
    array = checks.as_array(bias) if dtype == np.int32 else checks.real_array(bias, "bias")
    if dtype == np.int32 and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            f"bias has dtype {array.dtype}, but an int32 result needs integers; divide it by the "
            "scales of a and b, and round"
        )
    pairs = zip(array.shape[::-1], shape[::-1], strict=False)
    if array.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(
            f"bias has shape {array.shape}, which does not broadcast to the result's {shape}; "
            f"use {shape[-1:]}"
        )
    return array


def _requantized(result: jax.Array, how: Requantize, like: list[Any]) -> QuantizedTensor:
    options: dict[str, Any] = dict(how) if isinstance(how, Mapping) else {"format": how}
    if "format" not in options:
        raise ValueError("requantize has no 'format'; pass one, as in {'format': 'int8'}")
    if not isinstance(options.get("group_size"), tuple):
        options.setdefault("axis", -1)
    return dataclasses.replace(quantize(result, **options), dtype=_float_dtype(like))


def _float_dtype(operands: list[Any]) -> np.dtype[Any]:
    floats = [x.dtype for x in operands if jnp.issubdtype(x.dtype, jnp.floating)]
    return jnp.result_type(*floats) if floats else np.dtype(np.float32)


@functools.partial(wide_jit, static_argnums=(3, 4))
def _dot(a: Any, b: Any, bias: jax.Array | None, activations: Activations, dtype: Any) -> jax.Array:
    result_shape(a.shape, b.shape)
    product = functools.partial(_product, activations=activations, dtype=dtype)
    tensors = [operand for operand in (a, b) if isinstance(operand, QuantizedTensor)]
    if len(tensors) == 1 and bias is None and is_explicit_matrix(tensors[0]):
        return resharded(product(a, b, None, multiply=matmul_by_shards), result_spec(a, b))
    return compiler_sharded(product, result_spec(a, b), a, b, bias)


def _product(
    a: Any,
    b: Any,
    bias: jax.Array | None,
    activations: Activations,
    dtype: Any,
    multiply: Any = matmul,
) -> jax.Array:
    floats = [operand for operand in (a, b) if not isinstance(operand, QuantizedTensor)]
    if dtype == np.int32:
        return gemm.int32_product(a, b, bias)
    if len(floats) == 2:
        result = jnp.matmul(a, b, preferred_element_type=dtype)
        dtype = result.dtype if bias is None else _float_dtype([result])
    elif not floats:
        dtype = _float_dtype([a, b]) if dtype is None else dtype
        result = gemm.float_product(a, b, dtype, has_bias=bias is not None)
    else:
        own = _float_dtype(floats)
        dtype = own if dtype is None else dtype
        # Kernels round their float32 sums to x's dtype, which must not be narrower than the result.
        wide = own if dtype == own else at_least_float32(own)

        def product(x: jax.Array, q: QuantizedTensor) -> jax.Array:
            return multiply(x.astype(wide), q, activations)

        result = product(a, b) if isinstance(b, QuantizedTensor) else turned(product, a, b)
    if bias is not None:
        wide = at_least_float32(dtype)
        result = result.astype(wide) + jnp.broadcast_to(bias, result.shape).astype(wide)
    return result.astype(dtype)


QuantizedTensor.__matmul__ = lambda q, x: dot(q, x)
QuantizedTensor.__rmatmul__ = lambda q, x: dot(x, q)
