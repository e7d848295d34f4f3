"""Runs the decoder over a sequence: known tokens in chunks, then new ones one at a time.

Chunks and caches come in powers of two, so few lengths need code of their own.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from jaxq.llm.decoder import Cache, Decoder
from jaxq.llm.weights import Weights

Tokens: TypeAlias = NDArray[np.int32]

_SMALLEST_CHUNK = 16
_LARGEST_CHUNK = 256  # Bounds the attention scores, which are [heads, chunk, slots].
_SMALLEST_CACHE = 128  # Every step reads the whole cache, but each size compiles a new loop.


def sequence_logits(decoder: Decoder, weights: Weights, tokens: Tokens) -> jax.Array:
    cache = decoder.empty_cache(_bucket(len(tokens), _SMALLEST_CACHE))
    logits = []
    for start, chunk in _padded_chunks(tokens):
        hidden, cache = decoder.forward(weights, cache, chunk, start)
        logits.append(decoder.logits(weights, hidden)[: len(tokens) - start])
    return jnp.concatenate(logits)


def greedy_tokens(
    decoder: Decoder, weights: Weights, prompt: Tokens, max_tokens: int, stop_tokens: Sequence[int]
) -> list[int]:
    """The most likely continuation, token by token, without the stop token that ends it."""
    end = len(prompt) + max_tokens
    slots = _bucket(end, _SMALLEST_CACHE)
    cache = decoder.empty_cache(slots)
    # The prompt's last token is the loop's first input, so the others need no logits.
    for start, chunk in _padded_chunks(prompt[:-1]):
        _, cache = decoder.forward(weights, cache, chunk, start)

    is_stop = np.isin(np.arange(decoder.config.vocabulary), stop_tokens)
    tokens = jnp.asarray(np.pad(prompt, (0, slots - len(prompt))))
    state = _State(tokens, jnp.int32(len(prompt)), jnp.bool_(False), cache)
    state = _extend(decoder, weights, state, end, is_stop)
    length = int(state.length) - bool(state.stopped)
    return [int(token) for token in np.asarray(state.tokens)[len(prompt) : length]]


class _State(NamedTuple):
    tokens: jax.Array  # [slots], filled up to `length`
    length: jax.Array
    stopped: jax.Array
    cache: Cache  # Holds all the tokens but the last.


@functools.partial(jax.jit, static_argnames="decoder", donate_argnames="state")
def _extend(
    decoder: Decoder, weights: Weights, state: _State, end: jax.Array, is_stop: jax.Array
) -> _State:
    def step(state: _State) -> _State:
        last = state.length - 1
        hidden, cache = decoder.forward(weights, state.cache, state.tokens[last][None], last)
        token = jnp.argmax(decoder.logits(weights, hidden)[0]).astype(jnp.int32)
        tokens = state.tokens.at[state.length].set(token)
        return _State(tokens, state.length + 1, is_stop[token], cache)

    return lax.while_loop(lambda state: (state.length < end) & ~state.stopped, step, state)


def _padded_chunks(tokens: Tokens) -> list[tuple[int, jax.Array]]:
    """Padding is harmless: no token attends to later slots, and new tokens overwrite them."""
    chunks = []
    for start in range(0, len(tokens), _LARGEST_CHUNK):
        chunk = tokens[start : start + _LARGEST_CHUNK]
        padding = _bucket(len(chunk), _SMALLEST_CHUNK) - len(chunk)
        chunks.append((start, jnp.asarray(np.pad(chunk, (0, padding)))))
    return chunks


def _bucket(length: int, smallest: int) -> int:
    return max(smallest, 1 << (length - 1).bit_length())
