"""Products with a `QuantizedTensor`: `jnp.matmul`'s rules on top of the fused kernels."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxq import checks
from jaxq.kernels.loops import Index, cut, in_pieces, paste
from jaxq.kernels.primitive import dequant_dot
from jaxq.kernels.reference import reference_dot
from jaxq.kernels.strategy import Activations
from jaxq.sharding import compiler_sharded, spec_of, vary_alike
from jaxq.tensor import QuantizedTensor

Operand = ArrayLike | QuantizedTensor


def dot(a: Operand, b: Operand, *, activations: Activations = None) -> jax.Array:
    """`a @ b` as in `jnp.matmul`, where either operand may be quantized.

    The result equals the product with `dequantize(q, float32)` to float32 rounding, and has the
    float operand's dtype. The float matrix is never built. The product is fastest when groups run
    along the contracted axis: quantize an `[out, in]` weight with `axis=-1`, and use `x @ q.T`.

    Args:
        activations: "int8" also rounds the float operand, with a scale for each block of up to 32
            values in a row, and multiplies integers. It applies to integer formats whose groups
            run along the contracted axis. Other products gain nothing from it, and stay exact.

    >>> from jaxq import quantize
    >>> dot(jnp.ones(4), quantize(jnp.ones((4, 2)), "int4")).tolist()
    [4.0, 4.0]
    """
    checks.choice(activations, "activations", (None, "int8"))
    if isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor):
        raise TypeError("a and b are both quantized; pass jaxq.dequantize of the smaller one")
    a, b = (
        operand if isinstance(operand, QuantizedTensor) else checks.real_array(operand, name)
        for operand, name in ((a, "a"), (b, "b"))
    )
    return _dot(a, b, activations)


@functools.partial(jax.jit, static_argnums=2)
def _dot(a: Any, b: Any, activations: Activations) -> jax.Array:
    _check_shapes(a.shape, b.shape)
    product = functools.partial(_either_side, activations=activations)
    return compiler_sharded(product, _result_spec(a, b), a, b)


def _result_spec(a: Any, b: Any) -> list[Any]:
    """Each axis of a product is split as in the operand that it comes from."""

    def operand_spec(x: Any) -> list[Any]:
        return spec_of(x.layout.swap(x.words) if isinstance(x, QuantizedTensor) else x)

    left, right = operand_spec(a), operand_spec(b)
    pairs = itertools.zip_longest(left[-3::-1], right[-3::-1])
    batch = [first or second for first, second in pairs][::-1]
    spec = [*batch, *left[-2:-1], *right[1:][-1:]]
    return [None if axes in spec[:index] else axes for index, axes in enumerate(spec)]


def _either_side(a: Any, b: Any, activations: Activations) -> jax.Array:
    if isinstance(b, QuantizedTensor):
        return _matmul(a, b, activations)
    if not isinstance(a, QuantizedTensor):
        if activations is not None:
            raise ValueError("activations='int8' needs a quantized operand; use jaxq.quantize")
        return jnp.matmul(a, b)
    product = _matmul(b.mT if b.ndim > 1 else b, a.mT if a.ndim > 1 else a, activations)
    return product.mT if a.ndim > 1 and b.ndim > 1 else product


def _check_shapes(a: tuple[int, ...], b: tuple[int, ...]) -> None:
    problem = f"cannot multiply a of shape {a} by b of shape {b}"
    if not a or not b:
        raise ValueError(f"{problem}: a scalar has no axis to contract; scale the result instead")
    if a[-1] != b[-2:][0]:
        raise ValueError(
            f"{problem}: the contracted lengths {a[-1]} and {b[-2:][0]} differ; "
            "for a weight stored [out, in], use x @ q.T"
        )
    if any(m != n and 1 not in (m, n) for m, n in zip(a[-3::-1], b[-3::-1], strict=False)):
        raise ValueError(f"{problem}: batch axes must be equal or 1; reshape the float operand")


def _matmul(x: jax.Array, q: QuantizedTensor, activations: Activations) -> jax.Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        x = x.astype(jnp.float32)
    if q.ndim == 1:
        column = jax.tree.map(lambda leaf: leaf[:, None], q)
        column = dataclasses.replace(column, layout=dataclasses.replace(q.layout, axis=-2))
        return dequant_dot(x, column, activations)[..., 0]
    if q.layout.axis == -1:  # Stacked vectors, which a transpose brings into the usual form.
        q = q.transpose(range(q.ndim))
    if q.layout.axis < -2:  # No matrix of the stack can be unpacked without its neighbours.
        return _by_columns(x, q)
    if q.ndim == 2:
        return dequant_dot(x, q, activations)
    if x.ndim == 1:
        return _matmul(x[None], q, activations)[..., 0, :]

    # Batch axes that q lacks become rows, so that q is never broadcast.
    batch = jnp.broadcast_shapes(x.shape[:-2], q.shape[:-2])
    sizes = (1,) * (len(batch) + 2 - q.ndim) + q.shape[:-2]
    stack = [axis for axis, size in enumerate(sizes) if size != 1]
    q = jax.tree.map(lambda a: lax.reshape(a, (*(sizes[i] for i in stack), *a.shape[-2:])), q)
    x = jnp.moveaxis(jnp.broadcast_to(x, (*batch, *x.shape[-2:])), stack, range(len(stack)))
    return jnp.moveaxis(dequant_dot(x, q, activations), range(len(stack)), stack)


def _by_columns(x: jax.Array, q: QuantizedTensor) -> jax.Array:
    def fill(out: jax.Array, start: Index, size: int) -> jax.Array:
        tile = jax.tree.map(lambda leaf: cut(leaf, start, size, -1), q)
        return paste(out, reference_dot(x, tile), start)

    out = jnp.zeros_like(vary_alike(x, q.words)[0], shape=jax.eval_shape(reference_dot, x, q).shape)
    return in_pieces(fill, out, q.shape[-1], max(q.shape[-1] // 16, 1))


QuantizedTensor.__matmul__ = lambda q, x: dot(q, x)
QuantizedTensor.__rmatmul__ = lambda q, x: dot(x, q)
