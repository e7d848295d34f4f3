"""Generates tokens, one at a time, for one sequence or several.

The host only queues the work: each token goes from one step to the next on the device, a step ahead
of the caller.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.llm.cache import LayerCache, cache_slots, resized
from jaxq.llm.decoder import Decoder, Positions
from jaxq.llm.lanes import for_lanes, most_lanes, on_lane
from jaxq.llm.prompts import Tokens, read_prompt
from jaxq.llm.sampling import Sampler, sample
from jaxq.llm.weights import Layer, Weights

# A step reads the whole cache, so that grows with the text. Each new size compiles.
_LOOK_AHEAD = 512
# A call costs as much as reading two megabytes of weights, but each layer in it compiles apart.
_MOST_COMPILED_LAYERS = 9
# Each lane reads all the weights. That pays for a layer of up to this size for each sequence.
_BYTES_A_SEQUENCE = 3_500_000


class _Step(NamedTuple):
    """A token that was chosen, as the next input. Several sequences add an axis to each leaf."""

    token: jax.Array
    hidden: jax.Array
    positions: Positions
    sequence: jax.Array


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
    longest, groups = max(map(len, prompts)), _groups(len(prompts), weights.layers[0])
    layers = for_lanes(_layers, len(groups), donate_argnames="caches")
    choose = for_lanes(_choose, len(groups))

    def slots_from(length: int) -> int:
        return cache_slots(min(longest + count - 1, length + _LOOK_AHEAD))

    def begin(group: range) -> tuple[_Step, list[LayerCache]]:
        steps, caches = [], []
        for index in group:
            hidden, cache = read_prompt(decoder, weights, prompts[index])
            last = np.int32(len(prompts[index]) - 1)
            steps.append(choose(decoder, ends, hidden, last, np.int32(index), sampler))
            caches.append(_resize_each(cache, slots))
        # One layer at a time, so that the cache is never in memory twice.
        return _stacked(steps), [_stacked([each.pop(0) for each in caches]) for _ in weights.layers]

    def advance(step: _Step, cache: list[LayerCache]) -> _Step:
        hidden = step.hidden
        for first in range(0, len(cache), size):
            some = slice(first, first + size)
            arguments = weights.layers[some], cache[some], hidden, step.positions
            hidden, cache[some] = layers(decoder, *arguments)
        return choose(decoder, ends, hidden, step.positions.start, step.sequence, sampler)

    def tokens(steps: Sequence[_Step]) -> list[int]:
        return [token for step in steps for token in np.ravel(step.token).tolist()]

    slots = slots_from(longest)
    steps, caches = zip(*map(begin, groups), strict=True)
    yield tokens(steps)
    size = _layers_a_call(weights.layers)
    for position in range(longest, longest + count - 1):
        if position == slots:
            slots = slots_from(position)
            caches = tuple(_resize_each(cache, slots) for cache in caches)
        earlier, lanes = steps, enumerate(zip(steps, caches, strict=True))
        steps = tuple(on_lane(lane, advance, *state) for lane, state in lanes)
        if position > longest:
            yield tokens(earlier)
    if count > 1:
        yield tokens(steps)


def _groups(sequences: int, layer: Layer) -> list[range]:
    """The sequences of each lane. Groups of one size share their compiled code."""
    size, spare = divmod(sequences, most_lanes())
    if spare or sum(leaf.nbytes for leaf in jax.tree.leaves(layer)) > sequences * _BYTES_A_SEQUENCE:
        size = sequences
    return [range(first, first + size) for first in range(0, sequences, size)]


def _layers_a_call(layers: list[Layer]) -> int:
    """Calls whose layers are stored alike share a program. Files such as Q4_K_M mix them."""
    kinds = list(map(jax.tree.structure, layers))

    def cost(size: int) -> tuple[bool, int, int]:
        calls = [tuple(kinds[first : first + size]) for first in range(0, len(kinds), size)]
        compiled = sum(map(len, set(calls)))
        return compiled > _MOST_COMPILED_LAYERS, len(calls) + compiled, compiled

    return min(range(1, _MOST_COMPILED_LAYERS + 1), key=cost)


def _resize_each(cache: list[LayerCache], slots: int) -> list[LayerCache]:
    for index, layer in enumerate(cache):
        if layer.slots != slots:
            cache[index] = resized(layer, slots)
    return cache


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
