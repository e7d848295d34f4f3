"""A layer's keys and values, as floats or quantized.

They lie in tiles of 64 slots, so that a loop over them reads memory from start to end. Groups run
along a head, so each token has scales of its own, and writing one changes no other.
"""

import functools
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxq
from jaxq.codes.formats import BlockFormat, Format, FormatLike
from jaxq.codes.packing import resize
from jaxq.llm.config import Config

TILE = 64

Storage: TypeAlias = np.dtype[Any] | Format | BlockFormat
Tiles: TypeAlias = jax.Array | jaxq.QuantizedTensor

_FLOATS = ("float32", "float16", "bfloat16")


class LayerCache(NamedTuple):
    keys: Tiles  # [tiles, kv_heads, head_width, TILE]
    values: Tiles  # [tiles, kv_heads, TILE, head_width]

    @property
    def slots(self) -> int:
        return self.keys.shape[-4] * TILE


def get_storage(format: FormatLike) -> Storage:
    name = np.dtype(format).name if isinstance(format, type | np.dtype) else format
    if name in _FLOATS:
        return jnp.dtype(str(name))
    found = jaxq.get_format(format)
    if isinstance(found, BlockFormat) and found.super_group_size == "tensor":
        raise ValueError(f"{found.name} has a scale for all tokens; use 'int4' or 'mxfp4'")
    return found


def cache_slots(length: int) -> int:
    """128, or a multiple of 256. From 2,048 on, sizes are up to an eighth apart."""
    step = 128 if length <= 128 else max(256, 1 << length.bit_length() - 4)
    return -(-length // step) * step


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def empty_cache(config: Config, storage: Storage, slots: int) -> LayerCache:
    def zeros(axis: int, *tile: int) -> Tiles:
        shape = slots // TILE, config.kv_heads, *tile
        if isinstance(storage, np.dtype):
            return jnp.zeros(shape, storage)
        return jaxq.quantize(jnp.zeros(shape, jnp.float32), storage, axis=axis)

    return LayerCache(zeros(-2, config.head_width, TILE), zeros(-1, TILE, config.head_width))


@functools.partial(jax.jit, static_argnums=1)
def resized(cache: LayerCache, slots: int) -> LayerCache:
    """With more or fewer slots. Bytes of zero stand for finite values in any storage."""
    return jax.tree.map(lambda leaf: resize(leaf, slots // TILE, -4), cache)


def write(cache: LayerCache, keys: jax.Array, values: jax.Array, start: jax.Array) -> LayerCache:
    """Store `[kv_heads, T, head_width]`: whole tiles, or tokens that stay within one."""
    heads, count, width = keys.shape
    tile, slot = jnp.divmod(start, TILE)

    def written(tiles: Tiles, new: jax.Array, *starts: Any) -> Tiles:
        if isinstance(tiles, jaxq.QuantizedTensor):
            return jaxq.dynamic_update_slice(tiles, new, starts)
        largest = float(jnp.finfo(tiles.dtype).max)
        new = jnp.clip(new, -largest, largest).astype(tiles.dtype)
        indices = [jnp.int32(index) for index in starts]
        return lax.dynamic_update_slice(tiles, new, indices, allow_negative_indices=False)

    keys, values = (
        x.reshape(heads, -1, min(count, TILE), width).swapaxes(0, 1) for x in (keys, values)
    )
    return LayerCache(
        written(cache.keys, keys.mT, tile, 0, 0, slot),
        written(cache.values, values, tile, 0, slot, 0),
    )


def read(cache: LayerCache, start: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Whole tiles in float32: keys as `[kv_heads, head_width, count]`, and values turned."""

    def floats(tiles: Tiles) -> jax.Array:
        tile, size = start // TILE, count // TILE
        if isinstance(tiles, jaxq.QuantizedTensor):
            part = jaxq.dynamic_slice(tiles, (tile, 0, 0, 0), (size, *tiles.shape[1:]))
            return jaxq.dequantize(part)
        stored = lax.dynamic_slice_in_dim(tiles, tile, size, allow_negative_indices=False)
        return stored.astype(jnp.float32)

    keys, values = floats(cache.keys), floats(cache.values)
    return lax.collapse(jnp.moveaxis(keys, 0, 2), 2), lax.collapse(values.swapaxes(0, 1), 1, 3)
