"""The decoder's weights, and where each one is found in a transformers checkpoint."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

import jaxq
from jaxq.llm.checkpoint import Checkpoint
from jaxq.llm.config import Config

Matrix: TypeAlias = jax.Array | jaxq.QuantizedTensor  # Always [out, in].

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


class Layer(NamedTuple):
    """Projections that share an input are joined: one large dot is faster than several."""

    attention_norm: jax.Array
    query_key_value: Matrix
    attention_out: Matrix
    mlp_norm: jax.Array
    gate_up: Matrix
    down: Matrix


class Weights(NamedTuple):
    embedding: Matrix
    layers: list[Layer]  # Not stacked: scan would copy each layer's weights out of the stack.
    final_norm: jax.Array
    head: Matrix | None  # None where the embedding is the head too.


def read_weights(
    checkpoint: Checkpoint, config: Config, convert: Callable[[jax.Array], Matrix]
) -> Weights:
    """Passes each matrix through `convert` as it is read, so the float model is never whole."""
    width, mlp_width = config.width, config.mlp_width
    query_width = config.heads * config.head_width
    kv_width = config.kv_heads * config.head_width

    def norm(name: str) -> jax.Array:
        return jnp.asarray(checkpoint.read(name, (width,)))

    def matrix(rows_by_name: dict[str, int], columns: int = width) -> Matrix:
        parts = (checkpoint.read(name, (rows, columns)) for name, rows in rows_by_name.items())
        converted = convert(jnp.asarray(np.concatenate(list(parts))))
        # Without the wait, float matrices would pile up behind JAX's asynchronous dispatch.
        return jax.block_until_ready(converted)

    def layer(prefix: str) -> Layer:
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        return Layer(
            attention_norm=norm(f"{prefix}.input_layernorm.weight"),
            query_key_value=matrix(
                {
                    f"{attention}.q_proj.weight": query_width,
                    f"{attention}.k_proj.weight": kv_width,
                    f"{attention}.v_proj.weight": kv_width,
                }
            ),
            attention_out=matrix({f"{attention}.o_proj.weight": width}, query_width),
            mlp_norm=norm(f"{prefix}.post_attention_layernorm.weight"),
            gate_up=matrix(
                {f"{mlp}.gate_proj.weight": mlp_width, f"{mlp}.up_proj.weight": mlp_width}
            ),
            down=matrix({f"{mlp}.down_proj.weight": width}, mlp_width),
        )

    if config.tied_embedding and _HEAD in checkpoint.unread:
        _check_head_is_tied(checkpoint, (config.vocabulary, width))
    weights = Weights(
        embedding=matrix({_EMBEDDING: config.vocabulary}),
        layers=[layer(f"model.layers.{index}") for index in range(config.layers)],
        final_norm=norm("model.norm.weight"),
        head=None if config.tied_embedding else matrix({_HEAD: config.vocabulary}),
    )
    _check_all_read(checkpoint)
    return weights


def _check_head_is_tied(checkpoint: Checkpoint, shape: tuple[int, int]) -> None:
    if not np.array_equal(checkpoint.read(_HEAD, shape), checkpoint.read(_EMBEDDING, shape)):
        raise ValueError(
            f"tensor {_HEAD} differs from the embedding, though config.json ties them; "
            "set tie_word_embeddings to false to use it"
        )


def _check_all_read(checkpoint: Checkpoint) -> None:
    # Old checkpoints store RoPE's frequencies, which follow from the config.
    unused = sorted(name for name in checkpoint.unread if not name.endswith("rotary_emb.inv_freq"))
    if unused:
        raise ValueError(
            f"tensor {unused[0]} has no place in the model that config.json describes "
            f"({len(unused)} unused in all); use a plain Llama model with its own config"
        )
