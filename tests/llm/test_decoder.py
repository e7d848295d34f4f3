"""Logits against the float64 reference."""

import chex
import jax
import numpy as np
import pytest

import jaxq
from jaxq import llm

# Logits are of order 1. Float32 rounding, of RoPE's angles above all, moves them by about 1e-5.
FLOAT32_TOLERANCE = 1e-4
# Rounding to int8 adds under 1% to the input of each of the nine dots on the way to the logits.
INT8_ACTIVATION_ERROR = 0.05
TOKENS = np.random.default_rng(1).integers(96, size=300)


def assert_matches_reference(model, llama, count=12):
    logits = model.logits(TOKENS[:count])
    chex.assert_shape(logits, (count, 96))
    chex.assert_type(logits, np.float32)
    np.testing.assert_allclose(logits, llama.logits(TOKENS[:count]), atol=FLOAT32_TOLERANCE)


def round_matrices(llama, format, group_size=None):
    """Gives the reference the weights that a quantized model holds."""
    for name, tensor in llama.tensors.items():
        if tensor.ndim == 2:
            quantized = jaxq.quantize(tensor, format, axis=-1, group_size=group_size, fit="mse")
            llama.tensors[name] = np.asarray(jaxq.dequantize(quantized))


@pytest.mark.parametrize(
    "fields",
    [
        {"tie_word_embeddings": True},
        {"num_key_value_heads": 4},
        {"num_key_value_heads": 1, "head_dim": 24},
    ],
    ids=["tied", "a key per head", "one wide key"],
)
def test_architectures(make_llama, fields):
    llama = make_llama(**fields)
    assert_matches_reference(llm.load(llama.save()), llama)


@pytest.mark.parametrize("count", [1, 16, 17, 257, 300])
def test_lengths_around_the_chunk_sizes(llama, count):
    assert_matches_reference(llm.load(llama.save()), llama, count)


@pytest.mark.parametrize(
    ("format", "group_size", "tied"), [("int4", 16, True), ("int8", None, False)]
)
def test_quantized_model_computes_with_the_rounded_weights(make_llama, format, group_size, tied):
    llama = make_llama(tie_word_embeddings=tied)
    model = llm.load(llama.save(), format, group_size=group_size, activations=None)
    round_matrices(llama, format, group_size)
    assert_matches_reference(model, llama)


def test_quantized_model_rounds_activations_by_default(llama):
    model = llm.load(llama.save(), "int4")
    round_matrices(llama, "int4")
    expected = llama.logits(TOKENS[:12])
    error = np.linalg.norm(model.logits(TOKENS[:12]) - expected) / np.linalg.norm(expected)
    assert FLOAT32_TOLERANCE < error < INT8_ACTIVATION_ERROR


def test_tied_embedding_is_stored_once(make_llama):
    llama = make_llama(tie_word_embeddings=True)
    assert llm.load(llama.save()).nbytes == sum(t.nbytes for t in llama.tensors.values())


def test_quantized_nbytes_counts_codes_scales_and_norms(llama):
    model = llm.load(llama.save(), "int4")
    parts = jax.tree.leaves(model.weights, is_leaf=lambda x: isinstance(x, jaxq.QuantizedTensor))
    assert all(isinstance(part, jaxq.QuantizedTensor) for part in parts if len(part.shape) == 2)
    assert model.nbytes == sum(part.nbytes for part in parts)
