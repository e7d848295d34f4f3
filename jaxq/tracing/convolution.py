"""A convolution with a packed kernel: the product of the input's patches with it.

A small kernel over many places is one tile instead, which goes to the platform's convolution.
"""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.kernels.loops import tie
from jaxq.tracing.products import Matmul, dot_general
from jaxq.tracing.view import NoRuleError, View

# The patches in hand at once. They are as many times the input as the kernel has taps.
_PATCH_BYTES = 8 << 20


def convolve(
    x: jax.Array, view: View, options: Mapping[str, Any], matmul: Matmul, must_round: bool
) -> jax.Array:
    """`lax.conv_general_dilated(x, view, **options)`, given the primitive's own options."""
    if options["batch_group_count"] != 1:
        raise NoRuleError("it has batch groups")
    outputs = view.shape[options["dimension_numbers"].rhs_spec[0]]
    native = functools.partial(_native, options=options)
    places = jax.eval_shape(native, x, view).size // outputs
    # Making patches takes time, and such a kernel in floats is smaller than they would be.
    if outputs <= places and 4 * math.prod(view.shape) <= _PATCH_BYTES and not must_round:
        return jax.checkpoint(native)(x, view)  # Differentiating then keeps no floats.
    return _by_patches(x, view, options, matmul)


def _native(x: jax.Array, tile: View, options: Mapping[str, Any]) -> jax.Array:
    x, tile = tie(x, tile)
    names = ["window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers"]
    names += ["feature_group_count", "precision"]
    return lax.conv_general_dilated(
        x, tile.floats().astype(x.dtype), **{n: options[n] for n in names}
    )


def _by_patches(x: jax.Array, view: View, options: Mapping[str, Any], matmul: Matmul) -> jax.Array:
    x_spec, kernel_spec, out_spec = options["dimension_numbers"]
    groups, strides = options["feature_group_count"], options["window_strides"]
    kernel = view.transpose([*kernel_spec[2:], kernel_spec[1], kernel_spec[0]])
    *window, inputs, outputs = kernel.shape
    rank = len(window)
    kernel = kernel.reshape([*window, inputs, groups, outputs // groups])

    x = x.transpose(x_spec[0], *x_spec[2:], x_spec[1])
    edges = zip(options["padding"], options["lhs_dilation"], strict=True)
    padding = [(0, 0, 0), *((low, high, step - 1) for (low, high), step in edges), (0, 0, 0)]
    padded = jax.eval_shape(lambda x: lax.pad(x, x.dtype.type(0), padding), x).shape[1:-1]
    taps = [
        range(0, n * step, step) for n, step in zip(window, options["rhs_dilation"], strict=True)
    ]
    reach = [max(size - tap[-1], 0) for size, tap in zip(padded, taps, strict=True)]
    places = [-(-size // stride) for size, stride in zip(reach, strides, strict=True)]

    def convolve_one(image: jax.Array) -> jax.Array:
        image = lax.pad(image, image.dtype.type(0), padding[1:])

        def shifted(corner: tuple[int, ...]) -> jax.Array:
            spans = zip(corner, reach, strides, strict=True)
            return image[tuple(slice(start, start + size, step) for start, size, step in spans)]

        patches = jnp.concatenate(list(map(shifted, itertools.product(*taps))), -1)
        patches = patches.reshape(*places, *window, groups, inputs)
        contracted = [*range(rank, 2 * rank), 2 * rank + 1], range(rank + 1)
        product = dot_general(patches, kernel, (contracted, ([2 * rank], [rank + 1])), matmul)
        return jnp.moveaxis(product, 0, -2).reshape(*places, outputs)

    image_bytes = x.dtype.itemsize * math.prod([*places, *window, x.shape[-1]])
    at_once = max(_PATCH_BYTES // max(image_bytes, 1), 1)
    if at_once >= len(x):
        result = jax.vmap(convolve_one)(x)
    else:
        at_once = max(n for n in range(1, at_once + 1) if len(x) % n == 0)
        result = lax.map(convolve_one, x, batch_size=at_once)
    # The result is `[batch, *places, feature]`.
    order = [out_spec[0], *out_spec[2:], out_spec[1]]
    return result.transpose([order.index(axis) for axis in range(rank + 2)])
