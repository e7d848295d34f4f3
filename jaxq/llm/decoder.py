"""The Llama forward pass over a KV cache, in float32 activations.

`forward` works both ways: called directly it compiles one layer and runs it for each layer, which
suits prompts; under `jit` it becomes one program, which suits the token-by-token loop.
"""

import dataclasses
import functools
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxq
from jaxq.llm.config import Config
from jaxq.llm.matrices import Matrix, Projection
from jaxq.llm.weights import Layer, Weights

Activations: TypeAlias = Literal["int8"] | None


class LayerCache(NamedTuple):
    keys: jax.Array  # [kv_heads, head_width, slots]: the dot then has nothing to transpose.
    values: jax.Array  # [kv_heads, slots, head_width]


Cache: TypeAlias = list[LayerCache]


class _Positions(NamedTuple):
    """What all layers need to know about where the T tokens stand."""

    start: jax.Array
    cos: jax.Array  # [T, 1, head_width / 2]
    sin: jax.Array  # [T, 2, head_width / 2], negated for the first half of a head


@dataclasses.dataclass(frozen=True)
class Decoder:
    """The static part of a model. Equal decoders share their compiled code."""

    config: Config
    activations: Activations

    def empty_cache(self, slots: int) -> Cache:
        heads, width = self.config.kv_heads, self.config.head_width
        zeros = functools.partial(jnp.zeros, dtype=jnp.float32)
        return [
            LayerCache(zeros((heads, width, slots)), zeros((heads, slots, width)))
            for _ in range(self.config.layers)
        ]

    def forward(
        self, weights: Weights, cache: Cache, tokens: jax.Array, start: jax.Array | int
    ) -> tuple[jax.Array, Cache]:
        """Hidden states [T, width] of the tokens at `start`, `start + 1`, ..., and the new cache.

        The cache must have `start + T` slots or more. It is donated: use only the returned one.
        """
        hidden, positions = self._embed(weights.embedding, tokens, start)
        updated = []
        for layer, layer_cache in zip(weights.layers, cache, strict=True):
            hidden, layer_cache = self._layer(layer, layer_cache, hidden, positions)
            updated.append(layer_cache)
        return hidden, updated

    @functools.partial(jax.jit, static_argnums=0)
    def logits(self, weights: Weights, hidden: jax.Array) -> jax.Array:
        head = weights.embedding if weights.head is None else weights.head
        return self._project(self._normalize(hidden, weights.final_norm), head)

    @functools.partial(jax.jit, static_argnums=0)
    def _embed(
        self, embedding: Matrix, tokens: jax.Array, start: jax.Array
    ) -> tuple[jax.Array, _Positions]:
        half = self.config.head_width // 2
        frequencies = self.config.rope_theta ** (-np.arange(half) / half)
        frequencies = (frequencies / (self.config.rope_factors or 1)).astype(np.float32)
        angles = (start + jnp.arange(len(tokens)))[:, None, None] * frequencies
        sin = jnp.sin(angles) * np.array([[-1], [1]], np.float32)
        return embedding[tokens], _Positions(start, jnp.cos(angles), sin)

    @functools.partial(jax.jit, static_argnums=0, donate_argnames="cache")
    def _layer(
        self, layer: Layer, cache: LayerCache, hidden: jax.Array, positions: _Positions
    ) -> tuple[jax.Array, LayerCache]:
        joined = self._project(self._normalize(hidden, layer.attention_norm), layer.query_key_value)
        if layer.attention_bias is not None:
            joined += layer.attention_bias
        attended, cache = self._attend(layer, joined, cache, positions)
        hidden += self._project(attended, layer.attention_out)

        joined = self._project(self._normalize(hidden, layer.mlp_norm), layer.gate_up)
        gate, up = jnp.split(joined, 2, axis=-1)
        return hidden + self._project(jax.nn.silu(gate) * up, layer.down), cache

    def _attend(
        self, layer: Layer, query_key_value: jax.Array, cache: LayerCache, positions: _Positions
    ) -> tuple[jax.Array, LayerCache]:
        heads, kv_heads, width = self.config.heads, self.config.kv_heads, self.config.head_width
        count, slots = len(query_key_value), cache.values.shape[1]
        by_head = query_key_value.reshape(count, -1, width).swapaxes(0, 1)
        queries, keys, values = jnp.split(by_head, [heads, heads + kv_heads])
        if layer.query_norm is not None and layer.key_norm is not None:
            queries = self._normalize(queries, layer.query_norm)
            keys = self._normalize(keys, layer.key_norm)
        cache = LayerCache(
            _write(cache.keys, _rotate(keys, positions).mT, positions.start, 2),
            _write(cache.values, values, positions.start, 1),
        )

        # The heads that share a key become rows of one dot, so the cache is never repeated.
        queries = (_rotate(queries, positions) * width**-0.5).reshape(kv_heads, -1, width)
        scores = jnp.einsum("hqw,hws->hqs", queries, cache.keys, precision=_full_precision())
        query_positions = positions.start + jnp.arange(scores.shape[1]) % count
        ages = query_positions[:, None] - jnp.arange(slots)
        scores = jnp.where((ages >= 0) & (ages < (self.config.window or slots)), scores, -jnp.inf)
        shares = jax.nn.softmax(scores)
        mixed = jnp.einsum("hqs,hsw->hqw", shares, cache.values, precision=_full_precision())
        return mixed.reshape(heads, count, width).swapaxes(0, 1).reshape(count, -1), cache

    def _normalize(self, x: jax.Array, gain: jax.Array) -> jax.Array:
        mean_square = jnp.mean(x * x, axis=-1, keepdims=True)
        return x * lax.rsqrt(mean_square + self.config.norm_epsilon) * gain

    def _project(self, x: jax.Array, matrix: Projection) -> jax.Array:
        if isinstance(matrix, tuple):
            return jnp.concatenate([self._project(x, part) for part in matrix], axis=-1)
        if not isinstance(matrix, jax.Array):
            return jaxq.dot(x, matrix.T, activations=self.activations)
        if len(x) == 1:  # JAX 0.12.2 decodes 1.4 times as fast with the matrix on the left.
            return jnp.dot(matrix, x[0], precision=_full_precision())[None]
        return jnp.einsum("ti,oi->to", x, matrix, precision=_full_precision())


def _rotate(x: jax.Array, positions: _Positions) -> jax.Array:
    """RoPE on [heads, T, head_width]: entry i of a head turns with entry i + head_width / 2."""
    halves = x.reshape(*x.shape[:2], 2, -1)
    return (halves * positions.cos + halves[:, :, ::-1] * positions.sin).reshape(x.shape)


def _write(buffer: jax.Array, new: jax.Array, start: jax.Array, axis: int) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(buffer, new, start, axis, allow_negative_indices=False)


def _full_precision() -> lax.Precision:
    # GPUs and TPUs round a dot's operands by default. CPUs do not, and there JAX 0.12.2 runs a
    # one-row dot at least 4 times slower with HIGHEST.
    return lax.Precision.DEFAULT if jax.default_backend() == "cpu" else lax.Precision.HIGHEST
