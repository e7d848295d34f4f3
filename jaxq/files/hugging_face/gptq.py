"""GPTQ: `qweight` has a bit stream down each column of `[in, out]`, and `qzeros` along each row."""

from typing import Any

import jax

from jaxq.codes.packing import regroup
from jaxq.files.arrays import FLOATS, Array
from jaxq.files.hugging_face.layer import (
    Config,
    Layer,
    Reader,
    group_length,
    matches,
    supported,
    word_count,
)
from jaxq.files.packed import Shape, from_packed, small_codes
from jaxq.tensors.tensor import QuantizedTensor


def _version(config: Config) -> str:
    name = config.get("checkpoint_format") or config.get("format") or "gptq"
    name = "marlin" if config.get("is_marlin_format") else name.lower()
    return supported(name, "checkpoint_format", ("gptq", "gptq_v2"))


def _read(layer: Layer) -> QuantizedTensor:
    config = layer.config | _overrides(layer)
    bits = supported(config.get("bits"), "bits", range(2, 9))
    words = layer.read(".qweight", ["int32"], (None, None))
    group_of = layer.read(".g_idx", ["int32", "int64"], [None]) if layer.has(".g_idx") else None
    depth, width = len(words) * 32 // bits if group_of is None else len(group_of), words.shape[1]
    if word_count(depth, bits) != len(words):
        raise ValueError(
            f"its qweight has {len(words)} rows, but bits={bits} and {depth} inputs imply "
            f"{word_count(depth, bits)}; use the config that was saved with these weights"
        )
    size = group_length(config.get("group_size", -1), depth)
    scales = layer.read(".scales", FLOATS, (-(-depth // size), width))
    packed_zeros = layer.read(".qzeros", ["int32"], (len(scales), word_count(width, bits)))
    zeros = small_codes(packed_zeros, bits, width)
    if _version(config) == "gptq":
        zeros = zeros + 1 & (1 << bits) - 1  # It stores one less, and so all ones for 0.
    parts = {"unpack": _in_columns, "group_of": group_of}
    return from_unsigned(words, (depth, width), bits, size, scales, zeros, **parts)


def from_unsigned(
    words: Array, shape: Shape, bits: int, size: int, scales: Array, zeros: Array, **parts: Any
) -> QuantizedTensor:
    """The transpose of `scales * (codes - zeros)`. A symmetric one needs no zero points."""
    if (zeros == 1 << bits - 1).all():
        return from_packed(words, shape, f"int{bits}", size, scales, axis=-2, **parts).T
    return from_packed(
        words, shape, f"uint{bits}", size, scales, axis=-2, zero_point=zeros, **parts
    ).T


def _overrides(layer: Layer) -> Config:
    """GPTQModel's settings for single layers. The first pattern that matches counts."""
    for pattern, settings in (layer.config.get("dynamic") or {}).items():
        if not pattern.startswith("-:") and matches(pattern.removeprefix("+:"), layer):
            return settings
    return {}


def _in_columns(words: jax.Array, bits: int, shape: Shape) -> jax.Array:
    if 32 % bits:  # A word's sign would spread into a code that straddles two.
        return regroup(regroup(words, 32, 16, 2 * len(words), -2), 16, bits, shape[0], -2)
    return regroup(words, 32, bits, shape[0], -2)


READER = Reader((".qweight", ".qzeros"), (".scales", ".g_idx"), _read, _version)
