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
TOKENS = np.random.default_rng(1).integers(96, size=520)


def assert_matches_reference(model, llama, count=12):
    logits = model.logits(TOKENS[:count])
    chex.assert_shape(logits, (count, 96))
    chex.assert_type(logits, np.float32)
    np.testing.assert_allclose(logits, llama.logits(TOKENS[:count]), atol=FLOAT32_TOLERANCE)


def test_architectures(relative):
    model = llm.load(relative.save())
    assert_matches_reference(model, relative)
    generated = model.generate_tokens(TOKENS[:4], 8)
    assert generated == relative.logits([*TOKENS[:4], *generated])[3:-1].argmax(1).tolist()


@pytest.mark.parametrize("count", [1, 16, 17, 257])
def test_lengths_around_the_chunk_sizes(llama, count):
    assert_matches_reference(llm.load(llama.save()), llama, count)


def test_window_across_chunks(make_llama):
    fields = {"architectures": None, "sliding_window": 150, "max_position_embeddings": 600}
    llama = make_llama(model_type="mistral", **fields)
    assert_matches_reference(llm.load(llama.save()), llama, 520)


def test_quantized_cache(llama):
    format, error, share = "int8", 0.02, 0.29  # Three times int8's own error; 9 bits for 32.
    model, exact = llm.load(llama.save(), kv_cache=format), llm.load(llama.folder)
    logits, expected = model.logits(TOKENS[:12]), llama.logits(TOKENS[:12])
    assert error / 20 < np.linalg.norm(logits - expected) / np.linalg.norm(expected) < error
    assert model.cache_nbytes(100) < share * exact.cache_nbytes(100)
    generated = model.generate_tokens(TOKENS[:4], 8)
    assert generated == model.logits([*TOKENS[:4], *generated])[3:-1].argmax(1).tolist()


def test_quantized_model_computes_with_the_rounded_weights(make_llama):
    llama = make_llama(tie_word_embeddings=True, num_hidden_layers=1)
    options = {"group_size": 16, "fit": "minmax"}
    exact = llm.load(llama.save(), "int4", **options, activations=None)
    rounding = llm.load(llama.folder, "int4", **options)
    for name, tensor in llama.tensors.items():
        if tensor.ndim == 2:
            quantized = jaxq.quantize(tensor, "int4", axis=-1, **options)
            llama.tensors[name] = np.asarray(jaxq.dequantize(quantized))
    assert_matches_reference(exact, llama)

    expected = llama.logits(TOKENS[:12])
    error = np.linalg.norm(rounding.logits(TOKENS[:12]) - expected) / np.linalg.norm(expected)
    assert FLOAT32_TOLERANCE < error < INT8_ACTIVATION_ERROR
    assert rounding.cache_nbytes(100) == exact.cache_nbytes(100) / 2

    generated = rounding.generate_tokens(TOKENS[:4], 6)
    scores = llama.logits([*TOKENS[:4], *generated])[3:-1]
    assert (scores.max(1) - scores[range(6), generated] < INT8_ACTIVATION_ERROR).all()


def test_tied_embedding_is_stored_once(make_llama):
    llama = make_llama(tie_word_embeddings=True)
    assert llm.load(llama.save()).nbytes == sum(t.nbytes for t in llama.tensors.values())


def test_quantized_nbytes_counts_codes_scales_and_norms(llama):
    model = llm.load(llama.save(), "int4", group_size=16, fit="minmax")
    parts = jax.tree.leaves(model.weights, is_leaf=lambda x: isinstance(x, jaxq.QuantizedTensor))
    assert all(isinstance(part, jaxq.QuantizedTensor) for part in parts if len(part.shape) == 2)
    assert model.nbytes == sum(part.nbytes for part in parts)
