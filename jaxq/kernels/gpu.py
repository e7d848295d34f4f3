"""Fitting a product to the Hopper kernel: which ones it takes, and how it shares out the work."""

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.codes.formats import FloatFormat, IntFormat
from jaxq.codes.packing import resize
from jaxq.tensors.grid import apply_grid
from jaxq.tensors.layout import Layout
from jaxq.tensors.scaling import Scaling
from jaxq.tensors.tensor import QuantizedTensor

if TYPE_CHECKING:
    from jaxq.kernels.hopper import Plan


@functools.cache
def has_hopper() -> bool:
    """Whether this process runs on Hopper GPUs, with a JAX that can compile the kernel."""
    if jax.__version_info__ < (0, 11, 2) or jax.default_backend() != "gpu":
        return False
    return all(getattr(gpu, "compute_capability", "") == "9.0" for gpu in jax.local_devices())


def fits_hopper(q: QuantizedTensor) -> bool:
    layout, format = q.layout, q.layout.format
    # The decoding multiplies by 2**(121 - bias), and reads 16-bit words of whole fields.
    floats = isinstance(format, FloatFormat) and format.exponent_bits < 8 and 0 <= format.bias < 113
    decodes = format.bits in (4, 8) and (isinstance(format, IntFormat) or floats)
    grouped = layout.groups == 1 or (layout.group_size >= 32 and layout.group_size.bit_count() == 1)
    tiled = all(size % 64 == 0 for size in q.shape)
    return decodes and grouped and tiled and not layout.swapped and q.scaling == Scaling()


def hopper_dot(x: jax.Array, q: QuantizedTensor) -> jax.Array:
    """`x @ q` in x's dtype."""
    from jaxq.kernels import hopper  # Pallas is slow to import, and only this needs it.

    rows, columns, layout = len(x), q.shape[1], q.layout
    format = layout.format
    middle = format.min + (1 << format.bits - 1) if isinstance(format, IntFormat) else 0
    centred = not middle and q.grid.zero_point is None and q.grid.offset is None
    wide = x.dtype != jnp.bfloat16 or not centred
    terms = _bfloat16_terms(x)
    stacked = jnp.concatenate(terms)
    if len(stacked) > 8:
        stacked = resize(stacked, -(-len(stacked) // 8) * 8, 0)
    scale = jnp.broadcast_to(q.grid.scale, (layout.groups, columns))
    if scale.dtype not in (jnp.bfloat16, jnp.float16):
        scale = scale.astype(jnp.float32)
    plan = _plan(len(stacked), columns, layout, wide)
    product = hopper.centred_dot(stacked, q.words, scale, layout, plan, wide)
    if not wide:
        return product[:rows]

    total = product[:, : len(terms) * rows].reshape(columns, len(terms), rows).sum(1).T
    if not centred:
        # What the middle code stands for is the same for a whole group.
        sums = layout.split(x.astype(jnp.float32), -1).sum(-1)
        values = apply_grid(jnp.full(scale.shape, middle, jnp.float32), q.grid)
        total += jnp.matmul(sums, values, precision=lax.Precision.HIGHEST)
    return total.astype(x.dtype)


def _bfloat16_terms(x: jax.Array) -> list[jax.Array]:
    """Arrays that add up to `x` exactly. They become more rows of the product."""
    if x.dtype == jnp.bfloat16:
        return [x]
    rest, terms = x.astype(jnp.float32), []
    for _ in range(2 if x.dtype == jnp.float16 else 3):
        top = lax.bitcast_convert_type(rest.view(jnp.int32) & -(1 << 16), jnp.float32)
        terms.append(top.astype(jnp.bfloat16))
        rest -= top
    return terms


def _plan(rows: int, columns: int, layout: Layout, wide: bool) -> "Plan":
    from jaxq.kernels.hopper import TILE, Plan

    tiles = columns // TILE
    if rows <= 16:
        plan = Plan(max(1 << (rows - 1).bit_length(), 8), along=4)
        if tiles > 264:
            plan = plan._replace(across=2, along=2, stages=3)
    elif rows <= 64:
        plan = Plan(1 << (rows - 1).bit_length(), along=2, cluster=2)
        if tiles > 264:
            plan = plan._replace(across=4, along=1, cluster=1)
    elif layout.groups == 1 and not wide:
        plan = Plan(128, tiles=2, across=2, stages=3)
    else:
        plan = Plan(128, across=2, cluster=2)
    if tiles % (plan.tiles * plan.across * plan.cluster):
        plan = plan._replace(tiles=1, across=1, cluster=1)
    return plan
