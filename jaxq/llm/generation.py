"""Runs the decoder over sequences: known tokens in chunks, then new ones one at a time.

Chunks and caches come in few sizes, so most lengths need no code of their own. The host only queues
the work: each token goes from one step to the next on the device, a step ahead of the caller.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxq.llm.cache import LayerCache, empty_cache, resized
from jaxq.llm.decoder import Decoder, Positions
from jaxq.llm.sampling import Sampler, sample
from jaxq.llm.weights import Layer, Weights

Tokens: TypeAlias = NDArray[np.int32]

_CHUNKS = (16, 32, 64, 128, 256, 384, 512)
# A step reads the whole cache, so that grows with the text. Each new size compiles.
_LOOK_AHEAD = 512
# A call costs about as much as reading a megabyte of weights, but each layer in it compiles apart.
_BYTES_A_CALL = 10_000_000
_MOST_COMPILED_LAYERS = 9


class _Step(NamedTuple):
    """A token that was chosen, as the next input. Several sequences add an axis to each leaf."""

    token: jax.Array
    hidden: jax.Array
    positions: Positions
    sequence: jax.Array


def sequence_logits(decoder: Decoder, weights: Weights, tokens: Tokens) -> jax.Array:
    cache, ends = _cache_for(decoder, tokens), weights._replace(layers=[])
    logits = [
        decoder.logits(ends, decoder.forward(weights, chunk, cache, start))[: len(tokens) - start]
        for start, chunk in _padded_chunks(tokens)
    ]
    return jnp.concatenate(logits)


def continuations(
    decoder: Decoder,
    weights: Weights,
    prompts: Sequence[Tokens],
    count: int,
    sampler: Sampler | None,
) -> Iterator[list[int]]:
    """The next token of each prompt, `count` times."""
    if not (count and prompts):
        return
    ends = weights._replace(layers=[])
    longest = max(map(len, prompts))

    def slots_from(length: int) -> int:
        return cache_slots(min(longest + count - 1, length + _LOOK_AHEAD))

    slots, steps, caches = slots_from(longest), [], []
    for index, prompt in enumerate(prompts):
        hidden, cache = _read_prompt(decoder, weights, prompt)
        last = np.int32(len(prompt) - 1)
        steps.append(_choose(decoder, ends, hidden, last, np.int32(index), sampler))
        caches.append(_resize_each(cache, slots))
    step = _stacked(steps)
    yield np.ravel(step.token).tolist()

    # One layer at a time, so that the cache is never in memory twice.
    cache = [_stacked([each.pop(0) for each in caches]) for _ in weights.layers]
    size = _layers_a_call(weights.layers)

    def advance(step: _Step) -> _Step:
        hidden = step.hidden
        for first in range(0, len(cache), size):
            some = slice(first, first + size)
            arguments = weights.layers[some], cache[some], hidden, step.positions
            hidden, cache[some] = _layers(decoder, *arguments)
        return _choose(decoder, ends, hidden, step.positions.start, step.sequence, sampler)

    for position in range(longest, longest + count - 1):
        if position == slots:
            _resize_each(cache, slots := slots_from(position))
        earlier, step = step, advance(step)
        if position > longest:
            yield np.ravel(earlier.token).tolist()
    if count > 1:
        yield np.ravel(step.token).tolist()


def cache_slots(length: int) -> int:
    """128, or a multiple of 256. From 2,048 on, sizes are up to an eighth apart."""
    step = 128 if length <= 128 else max(256, 1 << length.bit_length() - 4)
    return -(-length // step) * step


def _read_prompt(
    decoder: Decoder, weights: Weights, prompt: Tokens
) -> tuple[NDArray[Any], list[LayerCache]]:
    """The hidden state [1, width] of its last token, and its cache."""
    cache = _cache_for(decoder, prompt)
    for start, chunk in _padded_chunks(prompt):
        hidden = jax.block_until_ready(decoder.forward(weights, chunk, cache, start))
    return np.asarray(hidden)[None, len(prompt) - 1 - start], cache


def _cache_for(decoder: Decoder, tokens: Tokens) -> list[LayerCache]:
    start, last = _padded_chunks(tokens)[-1]
    slots = cache_slots(start + len(last))
    config = decoder.config
    return [empty_cache(config, decoder.storage, slots) for _ in range(config.layers)]


def _resize_each(cache: list[LayerCache], slots: int) -> list[LayerCache]:
    for index, layer in enumerate(cache):
        if layer.slots != slots:
            cache[index] = resized(layer, slots)
    return cache


def _padded_chunks(tokens: Tokens) -> list[tuple[int, Tokens]]:
    """Padding is harmless: no token attends to later slots, and new tokens overwrite them."""
    chunks = []
    for start in range(0, len(tokens), _CHUNKS[-1]):
        chunk = tokens[start : start + _CHUNKS[-1]]
        size = next(size for size in _CHUNKS if size >= len(chunk))
        chunks.append((start, np.pad(chunk, (0, size - len(chunk)))))
    return chunks


def _layers_a_call(layers: list[Layer]) -> int:
    """Calls whose layers are stored alike share a program. Files such as Q4_K_M mix them."""
    nbytes = sum(leaf.nbytes for leaf in jax.tree.leaves(layers[0]))
    kinds = list(map(jax.tree.structure, layers))

    def compiled(size: int) -> int:
        return sum(map(len, {tuple(kinds[i : i + size]) for i in range(0, len(kinds), size)}))

    most = min(-(-_BYTES_A_CALL // nbytes), len(layers), _MOST_COMPILED_LAYERS)
    return next((n for n in range(most, 1, -1) if compiled(n) <= _MOST_COMPILED_LAYERS), 1)


@functools.partial(jax.jit, static_argnames="decoder", donate_argnames="caches")
def _layers(
    decoder: Decoder,
    layers: list[Layer],
    caches: list[LayerCache],
    hidden: jax.Array,
    positions: Positions,
) -> tuple[jax.Array, list[LayerCache]]:
    updated = []
    for layer, cache in zip(layers, caches, strict=True):
        run = _for_each(functools.partial(decoder.layer, layer), hidden)
        hidden, cache = run(cache, hidden, positions)
        updated.append(cache)
    return hidden, updated


@functools.partial(jax.jit, static_argnames="decoder")
def _choose(
    decoder: Decoder,
    ends: Weights,
    hidden: jax.Array,
    position: jax.Array,
    sequence: jax.Array,
    sampler: Sampler | None,
) -> _Step:
    def choose(hidden: jax.Array, position: jax.Array, sequence: jax.Array) -> _Step:
        token = sample(decoder.logits(ends, hidden)[0], sampler, sequence, position)
        hidden, positions = decoder.embed(ends.embedding, token[None], position + 1)
        return _Step(token, hidden, positions, sequence)

    return _for_each(choose, hidden)(hidden, position, sequence)


def _for_each(function: Callable[..., Any], hidden: jax.Array) -> Callable[..., Any]:
    """Under `vmap`, the sequences become the rows of one product."""
    return jax.vmap(function) if hidden.ndim == 3 else function


def _stacked(trees: list[Any]) -> Any:
    return trees[0] if len(trees) == 1 else _stack(trees)


@jax.jit
def _stack(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)
