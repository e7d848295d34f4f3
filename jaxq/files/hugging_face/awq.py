"""AWQ's GEMM layout: `[in, out]`, with eight outputs interleaved in each word."""

import jax
import numpy as np

from jaxq.files.arrays import FLOATS
from jaxq.files.hugging_face.gptq import from_unsigned
from jaxq.files.hugging_face.layer import Config, Layer, Reader, group_length, supported
from jaxq.files.packed import Shape, small_codes
from jaxq.tensors.tensor import QuantizedTensor

_NIBBLE_OF_OUTPUT = np.array([0, 4, 1, 5, 2, 6, 3, 7], np.int32)


def _check(config: Config) -> None:
    version = config.get("version") or config.get("format") or "gemm"
    supported(
        "llm-awq" if config.get("backend") == "llm-awq" else version.lower(), "version", ["gemm"]
    )
    supported(config.get("bits", 4), "bits", [4])


def _read(layer: Layer) -> QuantizedTensor:
    words = layer.read(".qweight", ["int32"], (None, None))
    depth, width = len(words), 8 * words.shape[1]
    size = group_length(layer.config.get("group_size", 128), depth)
    scales = layer.read(".scales", FLOATS, (-(-depth // size), width))
    nibbles = small_codes(layer.read(".qzeros", ["int32"], (len(scales), width // 8)), 4, width)
    zeros = nibbles.reshape(-1, 8).take(_NIBBLE_OF_OUTPUT, 1).reshape(scales.shape)
    return from_unsigned(words, (depth, width), 4, size, scales, zeros, unpack=_interleaved)


def _interleaved(words: jax.Array, bits: int, shape: Shape) -> jax.Array:
    return (words[..., None] >> bits * _NIBBLE_OF_OUTPUT[None, None] & 15).reshape(shape)


READER = Reader((".qweight", ".qzeros"), (".scales",), _read, _check)
