"""The forward pass, in float32 activations. Each layer is one call of one jitted function."""

import dataclasses
import functools
from operator import getitem
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxq
from jaxq.llm.attention import attend, attend_directly, full_precision
from jaxq.llm.cache import LayerCache, Storage, write
from jaxq.llm.config import Config
from jaxq.llm.matrices import Matrix, Projection
from jaxq.llm.weights import Layer, Weights
from jaxq.support.compiling import wide_jit
from jaxq.tracing.weights import Adapted

Activations: TypeAlias = Literal["int8"] | None

_adapted_rows = jaxq.wrap(getitem)


class Positions(NamedTuple):
    """What all layers need to know about where the T tokens stand."""

    start: jax.Array
    cos: jax.Array  # [T, 1, head_width / 2]
    sin: jax.Array  # [T, 2, head_width / 2], negated for the first half of a head


@dataclasses.dataclass(frozen=True)
class Decoder:
    """The static part of a model. Equal decoders share their compiled code."""

    config: Config
    activations: Activations
    storage: Storage

    def forward(self, weights: Weights, tokens: jax.Array) -> jax.Array:
        """Hidden states [T, width] of a whole sequence, without a cache."""
        hidden, positions = self.embed(weights.embedding, tokens, 0)
        for layer in weights.layers:
            hidden, _ = self.layer(layer, None, hidden, positions)
        return hidden

    @functools.partial(wide_jit, static_argnums=0)
    def logits(self, weights: Weights, hidden: jax.Array) -> jax.Array:
        head = weights.embedding if weights.head is None else weights.head
        return self._project(self._normalize(hidden, weights.final_norm), head)

    @functools.partial(jax.jit, static_argnums=0)
    def embed(
        self, embedding: Matrix, tokens: jax.Array, start: jax.Array
    ) -> tuple[jax.Array, Positions]:
        half = self.config.head_width // 2
        frequencies = self.config.rope_theta ** (-np.arange(half) / half)
        frequencies = (frequencies / (self.config.rope_factors or 1)).astype(np.float32)
        angles = (start + jnp.arange(len(tokens)))[:, None, None] * frequencies
        sin = jnp.sin(angles) * np.array([[-1], [1]], np.float32)
        rows = (_adapted_rows if isinstance(embedding, Adapted) else getitem)(embedding, tokens)
        return rows.astype(jnp.float32), Positions(start, jnp.cos(angles), sin)

    @functools.partial(jax.jit, static_argnums=0)
    def layer(
        self, layer: Layer, cache: LayerCache | None, hidden: jax.Array, positions: Positions
    ) -> tuple[jax.Array, LayerCache | None]:
        hidden, cache = self.attention(layer, cache, hidden, positions)
        return self.mlp(layer, hidden), cache

    def attention(
        self, layer: Layer, cache: LayerCache | None, hidden: jax.Array, positions: Positions
    ) -> tuple[jax.Array, LayerCache | None]:
        joined = self._project(self._normalize(hidden, layer.attention_norm), layer.query_key_value)
        if layer.attention_bias is not None:
            joined += layer.attention_bias
        attended, cache = self._attend(layer, joined, cache, positions)
        return hidden + self._project(attended, layer.attention_out), cache

    def mlp(self, layer: Layer, hidden: jax.Array) -> jax.Array:
        joined = self._project(self._normalize(hidden, layer.mlp_norm), layer.gate_up)
        gate, up = jnp.split(joined, 2, axis=-1)
        return hidden + self._project(jax.nn.silu(gate) * up, layer.down)

    def _attend(
        self, layer: Layer, joined: jax.Array, cache: LayerCache | None, positions: Positions
    ) -> tuple[jax.Array, LayerCache | None]:
        heads, kv_heads, width = self.config.heads, self.config.kv_heads, self.config.head_width
        count, window = len(joined), self.config.window
        by_head = joined.reshape(count, -1, width).swapaxes(0, 1)
        queries, keys, values = jnp.split(by_head, [heads, heads + kv_heads])
        if layer.query_norm is not None and layer.key_norm is not None:
            queries = self._normalize(queries, layer.query_norm)
            keys = self._normalize(keys, layer.key_norm)
        queries = (_rotate(queries, positions) * width**-0.5).reshape(kv_heads, -1, count, width)
        keys = _rotate(keys, positions)
        if cache is None:
            mixed = attend_directly(queries, keys, values, window)
        else:
            cache = write(cache, keys, values, positions.start)
            mixed = attend(queries, cache, positions.start, window)
        return mixed.reshape(heads, count, width).swapaxes(0, 1).reshape(count, -1), cache

    def _normalize(self, x: jax.Array, gain: jax.Array) -> jax.Array:
        mean_square = jnp.mean(x * x, axis=-1, keepdims=True)
        return x * lax.rsqrt(mean_square + self.config.norm_epsilon) * gain

    def _project(self, x: jax.Array, matrix: Projection) -> jax.Array:
        if isinstance(matrix, tuple):
            return jnp.concatenate([self._project(x, part) for part in matrix], axis=-1)
        if isinstance(matrix, Adapted):
            return jaxq.einsum("ti,oi->to", x, matrix, activations=self.activations)
        if isinstance(matrix, jaxq.QuantizedTensor):
            return jaxq.dot(x, matrix.T, activations=self.activations)
        if len(x) == 1:  # JAX 0.12.2 decodes 1.4 times as fast with the matrix on the left.
            return jnp.dot(matrix, x[0], precision=full_precision())[None]
        return jnp.einsum("ti,oi->to", x, matrix, precision=full_precision())


def _rotate(x: jax.Array, positions: Positions) -> jax.Array:
    """RoPE on [heads, T, head_width]: entry i of a head turns with entry i + head_width / 2."""
    halves = x.reshape(*x.shape[:2], 2, -1)
    return (halves * positions.cos + halves[:, :, ::-1] * positions.sin).reshape(x.shape)
