"""A thread block's shared memory."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.kernels.hopper.plans import Plan
from jaxq.kernels.hopper.weights import TILE, Stream, Weights

_RefUnion = getattr(pl, "RefUnion", None) or plgpu.RefUnion  # JAX 0.12 moved it.
_LINE_BYTES = 128  # The smallest copy, and the widest line that can be swizzled.
_STAGES_BYTES = 220 << 10  # Of the 227 KB that a block may have. The rest is for vectors.
_LONGEST_TABLE = 256


class Memory(NamedTuple):
    """Buffers and barriers.

    Attributes:
        x: A piece of x for each stage.
        results: 16-bit tiles on their way out. They take the place of `x`, as `parts` do.
        parts: The sums of warpgroups that share the contracted axis.
        streams: A piece of each of the weights' streams for each stage.
        vectors: The scales of the block's "rows" and "columns", and the weights' "table".
        has_vectors: Passed once `vectors` have arrived.
        full: For each stage, passed once its pieces have arrived.
        free: For each stage, passed once every warpgroup has read them.
        done: Where the warpgroups meet at the end.
    """

    x: Any
    results: Any
    parts: Any
    streams: dict[str, Any]
    vectors: dict[str, Any]
    has_vectors: Any
    full: Any
    free: Any
    done: Any

    @classmethod
    def of(cls, scratch: tuple[Any, ...]) -> "Memory":
        """From what Pallas makes of `scratch_types`."""
        (x, at_the_end), *others = scratch
        return cls(x, *at_the_end, *others)


def scratch_types(
    x: jax.Array, weights: Weights, vectors: dict[str, jax.Array], plan: Plan, dtype: Any
) -> list[Any]:
    def piece(stream: Stream) -> tuple[int, int]:
        fewest_lines = pl.cdiv(_LINE_BYTES, plan.width * stream.array.dtype.itemsize)
        return max(plan.depth // stream.span, fewest_lines), plan.width

    def buffer(stream: Stream) -> Any:
        shape, dtype = (stages, *piece(stream)), stream.array.dtype
        is_plain = stream.by_line or dtype.itemsize != 2
        return plgpu.SMEM(shape, dtype) if is_plain else _swizzled(shape, dtype, TILE)

    stage_bytes = plan.rows * plan.depth * x.dtype.itemsize + sum(
        math.prod(piece(stream)) * stream.array.dtype.itemsize
        for stream in weights.streams.values()
    )
    stages = min(plan.stages, _STAGES_BYTES // stage_bytes, pl.cdiv(x.shape[1], plan.depth))
    results = (plan.width // TILE, plan.rows, TILE) if is_staged(dtype) else (8, TILE)
    parts = (plan.workers, plan.tiles, TILE, plan.rows) if plan.along > 1 else (8, TILE)
    lengths = {"rows": max(plan.rows, TILE), "columns": plan.width, "table": _LONGEST_TABLE}
    return [
        _RefUnion(
            _swizzled((stages, plan.rows, plan.depth), x.dtype, math.gcd(weights.run, x.shape[1])),
            [_swizzled(results, dtype, TILE), _swizzled(parts, sum_dtype(x.dtype), plan.rows)],
        ),
        {name: buffer(stream) for name, stream in weights.streams.items()},
        {name: plgpu.SMEM((lengths[name],), vector.dtype) for name, vector in vectors.items()},
        plgpu.Barrier(num_arrivals=max(len(vectors), 1)),
        plgpu.Barrier(num_arrivals=1 + len(weights.streams), num_barriers=stages),
        plgpu.Barrier(num_arrivals=plan.workers, num_barriers=stages),
        plgpu.Barrier(num_arrivals=plan.workers),
    ]


def sum_dtype(x_dtype: Any) -> Any:
    return jnp.int32 if x_dtype == jnp.int8 else jnp.float32


def is_staged(dtype: Any) -> bool:
    """Whether results of `dtype` leave through shared memory. Wider ones are stored directly."""
    return jnp.dtype(dtype).itemsize == 2


def _swizzled(shape: tuple[int, ...], dtype: Any, longest: int) -> Any:
    """In lines of up to `longest` values, arranged to avoid bank conflicts."""
    itemsize = jnp.dtype(dtype).itemsize
    size = min(longest, _LINE_BYTES // itemsize)
    transforms = (
        plgpu.TilingTransform((8, size)),  # type: ignore[abstract]
        plgpu.SwizzleTransform(size * itemsize),  # type: ignore[abstract]
    )
    return plgpu.SMEM(shape, dtype, transforms=transforms)
