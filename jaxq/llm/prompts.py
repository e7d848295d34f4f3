"""Reads known tokens into a cache. Chunks come in few sizes, so most lengths share their code."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxq.llm.cache import LayerCache, cache_slots, empty_cache
from jaxq.llm.decoder import Decoder
from jaxq.llm.lanes import for_lanes, most_lanes, on_lane
from jaxq.llm.weights import Weights

Tokens: TypeAlias = NDArray[np.int32]

_CHUNKS = (8, 16, 32, 64, 128, 192, 256)


def sequence_logits(decoder: Decoder, weights: Weights, tokens: Tokens) -> jax.Array:
    cache, ends = _cache_for(decoder, tokens), weights._replace(layers=[])
    chunks = _hidden_states(decoder, weights, tokens, cache)
    return jnp.concatenate([decoder.logits(ends, x)[: len(tokens) - start] for start, x in chunks])


def read_prompt(
    decoder: Decoder, weights: Weights, prompt: Tokens
) -> tuple[NDArray[Any], list[LayerCache]]:
    """The hidden state [1, width] of its last token, and its cache."""
    cache = _cache_for(decoder, prompt)
    for start, hidden in _hidden_states(decoder, weights, prompt, cache):
        last = np.asarray(hidden)[None, min(len(prompt) - start, len(hidden)) - 1]
    return last, cache


def _hidden_states(
    decoder: Decoder, weights: Weights, tokens: Tokens, cache: list[LayerCache]
) -> Iterator[tuple[int, jax.Array]]:
    """Each chunk's start and result. The second lane follows the first, a layer behind."""
    # Padding is harmless: no token attends to later slots, and new tokens overwrite them.
    padded = np.pad(tokens, (0, _CHUNKS[-1]))
    for starts, size in _rounds(len(tokens)):
        chunks = ((padded[start : start + size], np.int32(start)) for start in starts)
        embedded = (decoder.embed(weights.embedding, *chunk) for chunk in chunks)
        hidden, positions = map(list, zip(*embedded, strict=True))
        # As one program, a layer would take twice the memory to compile.
        attention = for_lanes(Decoder.attention, len(starts), donate_argnames="cache")
        mlp = for_lanes(Decoder.mlp, len(starts))
        for index, layer in enumerate(weights.layers):
            for lane, place in enumerate(positions):
                arguments = decoder, layer, cache[index], hidden[lane], place
                hidden[lane], cache[index] = on_lane(lane, attention, *arguments)
                hidden[lane] = on_lane(lane, mlp, decoder, layer, hidden[lane])
        yield from zip(starts, hidden, strict=True)


def _rounds(length: int) -> Iterator[tuple[range, int]]:
    """The starts of the chunks that are read together, and their size."""
    lanes = most_lanes()
    for first in range(0, length, lanes * _CHUNKS[-1]):
        end = min(first + lanes * _CHUNKS[-1], length)
        size = next(size for size in _CHUNKS if lanes * size >= end - first)
        yield range(first, end, size), size


def _cache_for(decoder: Decoder, tokens: Tokens) -> list[LayerCache]:
    *_, (starts, size) = _rounds(len(tokens))
    slots, config = cache_slots(starts[-1] + size), decoder.config
    return [empty_cache(config, decoder.storage, slots) for _ in range(config.layers)]
