"""The decoder's weights, and where each one is found in a transformers checkpoint."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxq.codes.checks import to_device
from jaxq.files.slabs import Slabs
from jaxq.llm.checkpoint import Checkpoint
from jaxq.llm.config import Config
from jaxq.llm.matrices import (
    Matrix,
    Projection,
    Stored,
    have_one_structure,
    join_rows,
    parts_of,
    take_rows,
)
from jaxq.support.paths import naming
from jaxq.tensors.tensor import QuantizedTensor
from jaxq.tracing.weights import Adapted

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"

# The tensors that make up one of the decoder's, in order.
Shapes = dict[str, tuple[int, ...]]


class Layer(NamedTuple):
    """Projections that share an input are joined: one large dot is faster than several."""

    attention_norm: jax.Array
    query_key_value: Projection
    attention_out: Matrix
    mlp_norm: jax.Array
    gate_up: Projection
    down: Matrix
    attention_bias: jax.Array | None = None  # Qwen2 adds it to the queries, keys and values.
    query_norm: jax.Array | None = None  # Qwen3 normalizes each head.
    key_norm: jax.Array | None = None


class Weights(NamedTuple):
    embedding: Matrix
    layers: list[Layer]  # Not stacked: scan would copy each layer's weights out of the stack.
    final_norm: jax.Array
    head: Matrix | None  # None where the embedding is the head too.


def layer_shapes(config: Config, index: int) -> dict[str, Shapes]:
    """What each field of a `Layer` is made of."""
    width, mlp_width, head = config.width, config.mlp_width, config.head_width
    rows = {"q": config.heads * head, "k": config.kv_heads * head, "v": config.kv_heads * head}
    fields: dict[str, Shapes] = {
        "attention_norm": {"input_layernorm.weight": (width,)},
        "query_key_value": {f"self_attn.{p}_proj.weight": (n, width) for p, n in rows.items()},
        "attention_out": {"self_attn.o_proj.weight": (width, rows["q"])},
        "mlp_norm": {"post_attention_layernorm.weight": (width,)},
        "gate_up": {f"mlp.{p}_proj.weight": (mlp_width, width) for p in ("gate", "up")},
        "down": {"mlp.down_proj.weight": (width, mlp_width)},
    }
    if config.architecture == "qwen2":
        fields["attention_bias"] = {f"self_attn.{p}_proj.bias": (n,) for p, n in rows.items()}
    if config.architecture == "qwen3":
        fields["query_norm"] = {"self_attn.q_norm.weight": (head,)}
        fields["key_norm"] = {"self_attn.k_norm.weight": (head,)}
    return {
        field: {f"model.layers.{index}.{name}": shape for name, shape in shapes.items()}
        for field, shapes in fields.items()
    }


def read_weights(
    checkpoint: Checkpoint, config: Config, convert: Callable[[jax.Array], Matrix]
) -> Weights:
    """Passes each float matrix through `convert` as it is read: the float model is never whole."""
    slabs = Slabs()

    def placed(part: Stored) -> Matrix:
        if isinstance(part, QuantizedTensor):
            return part
        array = to_device(part)
        # Without the wait, float matrices would pile up behind JAX's asynchronous dispatch.
        return jax.block_until_ready(convert(array)) if part.ndim == 2 else array

    def read(shapes: Shapes) -> Any:
        joined = join_rows([checkpoint.read(name, shape) for name, shape in shapes.items()])
        parts = slabs.gather(tuple(map(placed, joined)))
        return parts[0] if len(parts) == 1 else parts

    def layer(index: int) -> Layer:
        return Layer(**{field: read(each) for field, each in layer_shapes(config, index).items()})

    table = config.vocabulary, config.width
    if config.tied_embedding and HEAD in checkpoint:
        _check_head_is_tied(checkpoint, table)
    weights = Weights(
        embedding=read({EMBEDDING: table}),
        layers=[layer(index) for index in range(config.layers)],
        final_norm=read({FINAL_NORM: (config.width,)}),
        head=None if config.tied_embedding else read({HEAD: table}),
    )
    checkpoint.check_all_read()
    return weights


def named_tensors(weights: Weights, config: Config) -> dict[str, Stored]:
    """Undo `read_weights`: the tensors as transformers names them, with projections apart."""
    tensors = {}
    for path, projection, shapes in _fields(weights, config):
        parts, start = list(parts_of(projection)), 0
        if any(isinstance(part, Adapted) for part in parts):
            raise TypeError(
                f"{path} has an adapter, which a model's files cannot hold; save the adapters "
                "apart with jaxq.save, or fold them in with lora.merge"
            )
        for name, shape in shapes.items():
            with naming(path):
                rows = np.arange(start, start + shape[0])
                tensors[name] = take_rows(parts[0], rows) if len(rows) < len(parts[0]) else parts[0]
            start += shape[0]
            if start == len(parts[0]):
                parts, start = parts[1:], 0
    return tensors


def check_weights(weights: Weights, config: Config) -> None:
    """Raise unless `weights` has the structure and shapes that `config` describes."""
    if not isinstance(weights, Weights) or len(weights.layers) != config.layers:
        raise TypeError(f"weights must be a tree like model.weights, of {config.layers} layers")
    for path, projection, shapes in _fields(weights, config):
        wanted, parts = list(shapes.values()), parts_of(projection)
        kinds = jax.Array | np.ndarray | QuantizedTensor | Adapted
        if not all(isinstance(part, kinds) for part in parts):
            raise TypeError(f"weights: {path} is {projection!r}; pass an array or quantized tensor")
        found = [part.shape for part in parts]
        borders, cuts = (np.cumsum([shape[:1] for shape in each]) for each in (wanted, found))
        same_inputs = all(shape and shape[1:] == wanted[0][1:] for shape in found)
        if not (same_inputs and set(cuts) <= set(borders) and borders[-1] in cuts):
            raise ValueError(
                f"weights: {path} has shape {', '.join(map(str, found))}, but the model needs "
                f"{(int(borders[-1]), *wanted[0][1:])}; pass a tree like model.weights"
            )


def _fields(weights: Weights, config: Config) -> Iterator[tuple[str, Projection, Shapes]]:
    table = config.vocabulary, config.width
    yield "embedding", weights.embedding, {EMBEDDING: table}
    for index, layer in enumerate(weights.layers):
        for field, shapes in layer_shapes(config, index).items():
            yield f"layers/{index}/{field}", getattr(layer, field), shapes
    yield "final_norm", weights.final_norm, {FINAL_NORM: (config.width,)}
    if weights.head is not None:
        yield "head", weights.head, {HEAD: table}


def _check_head_is_tied(checkpoint: Checkpoint, shape: tuple[int, int]) -> None:
    pair = [checkpoint.read(name, shape) for name in (HEAD, EMBEDDING)]
    if not (have_one_structure(*pair) and jax.tree.all(jax.tree.map(np.array_equal, *pair))):
        raise ValueError(
            f"tensor {HEAD} differs from the embedding, though config.json ties them; "
            "set tie_word_embeddings to false to use it"
        )
