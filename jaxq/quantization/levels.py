"""Rounding fitted scales and offsets to codes of a small format, under a second level or not."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.codes import minifloat
from jaxq.codes.formats import FloatFormat
from jaxq.codes.packing import in_runs, repeat
from jaxq.codes.rounding import TINY, divide, round_magnitude
from jaxq.quantization.planning import Plan
from jaxq.tensors.grid import Grid


def to_levels(
    grid: Grid, plan: Plan, dtype: np.dtype[Any], super_scale: jax.Array | None, cover: bool
) -> tuple[Grid, Grid | None]:
    """Turn a float32 grid into float32 codes, and a second level of `dtype` if the plan has one.

    With `cover`, integer codes are rounded so that each group keeps its whole range.
    """
    axis, run, format = plan.layout.tensor_axis, plan.scaling.run, plan.scaling.format
    assert format is not None
    scale, zero_point, offset = grid

    def over_runs(x: jax.Array) -> jax.Array:
        if plan.super_shared:
            return x.max(keepdims=True, initial=0)
        return in_runs(x, run, axis).max(axis, initial=0)

    def per_group(x: jax.Array) -> jax.Array:
        return repeat(x.astype(jnp.float32), run, scale.shape[axis], axis)

    def step_for(largest: jax.Array) -> jax.Array:
        step = jnp.maximum(divide(largest, format.max), TINY)
        return jnp.where(largest == 0, 0, round_magnitude(step, dtype, up=True))

    super_offset = None
    if offset is not None:
        top = offset + scale * plan.layout.format.max
        below, above = over_runs(-offset), over_runs(offset)
        if format.signed:
            super_offset = step_for(jnp.maximum(below, above))
        else:  # Codes reach one side of zero. An offset above zero can do with 0.
            super_offset = jnp.where(below > 0, -step_for(below), step_for(above))
        step = per_group(super_offset)
        steps = divide(offset, jnp.abs(step))
        steps = (jnp.floor(steps) if cover else jnp.round(steps)) * jnp.sign(step)
        offset = jnp.clip(steps, format.min, format.max)
        scale = jnp.where(scale == 0, 0, jnp.abs(top - offset * step) / plan.layout.format.max)

    if plan.two_level and super_scale is None:
        super_scale = step_for(over_runs(jnp.abs(scale)))
    steps = divide(scale, plan.scaling.unit if super_scale is None else per_group(super_scale))
    if isinstance(format, FloatFormat):
        # Below the smallest normal number, rounding to the nearest would clip a group badly.
        size = jnp.maximum(jnp.abs(steps), 2.0 ** (format.subnormals - format.bias))
        codes = minifloat.to_codes(jnp.copysign(size, steps), format).astype(jnp.float32)
        codes = jnp.where(scale == 0, 0, codes)
        if super_scale is None:
            codes = jnp.where(size > format.max, jnp.nan, codes)
    else:
        size = jnp.ceil(jnp.abs(steps)) if cover else jnp.maximum(jnp.round(jnp.abs(steps)), 1)
        codes = jnp.clip(size * jnp.sign(steps), format.min, format.max)
    super_grid = None if super_scale is None else Grid(super_scale, None, super_offset)
    return Grid(jnp.where(jnp.isfinite(scale), codes, jnp.nan), zero_point, offset), super_grid
