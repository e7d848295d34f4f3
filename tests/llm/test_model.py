"""The arguments that a model accepts and refuses."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxq import llm, lora


@pytest.fixture
def model(llama):
    return llm.load(llama.save())


def test_tokens_may_be_any_integer_sequence(model):
    kinds = [[3, 95], (3, 95), np.array([3, 95], np.uint8), jnp.array([3, 95])]
    chex.assert_trees_all_equal(*(model.logits(tokens) for tokens in kinds))


def test_apply_is_logits_under_jit_vmap_and_grad(model):
    batch = jnp.array([[3, 95, 7], [1, 2, 4]])
    logits = jax.jit(jax.vmap(model.apply, (None, 0)))(model.weights, batch)
    np.testing.assert_allclose(logits, [model.logits(tokens) for tokens in batch], atol=1e-4)
    gradients = jax.jit(jax.grad(lambda weights: model.apply(weights, batch[0]).sum()))
    assert all(jnp.linalg.norm(leaf) > 0 for leaf in jax.tree.leaves(gradients(model.weights)))


@pytest.mark.parametrize(
    ("tokens", "error", "message"),
    [
        ([], ValueError, "is empty"),
        ([1, 96], ValueError, "holds the id 96, outside the vocabulary of 0 to 95"),
        ([-1], ValueError, "holds the id -1"),
        ([2**32 + 1], ValueError, "holds the id 4294967297"),
        ([[1, 2]], ValueError, r"has shape \(1, 2\)"),
        ([1.0], TypeError, "has dtype float64"),
        ([True], TypeError, "has dtype bool"),
        ("w1", TypeError, "has dtype .*encode"),
        ([1] * 301, ValueError, "has 301 .* context of 300"),
    ],
)
def test_bad_tokens(model, tokens, error, message):
    with pytest.raises(error, match=f"tokens {message}"):
        model.logits(tokens)
    with pytest.raises(error, match=f"prompt {message}"):
        model.generate_tokens(tokens)


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "error", "message"),
    [
        ("", 5, ValueError, "prompt is empty"),
        ([1, 2], 5, TypeError, "prompt is a list"),
        ("w1", -1, ValueError, "max_tokens is -1"),
        ("w1", 2.5, TypeError, "max_tokens is 2.5"),
        ("w1 w2", 299, ValueError, "2 tokens and max_tokens is 299.* context of 300"),
    ],
)
def test_bad_arguments_to_generate(model, prompt, max_tokens, error, message):
    with pytest.raises(error, match=message):
        model.generate(prompt, max_tokens)


@pytest.mark.parametrize(
    "option",
    [{"temperature": -1}, {"temperature": np.nan}, {"top_k": 0}, {"top_p": 0}, {"seed": -1}],
)
def test_bad_sampling_is_refused_before_the_stream_is_read(model, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} is"):
        model.stream("w1", **option)


def test_stop_tokens_must_be_ids(model):
    with pytest.raises(TypeError, match="stop_tokens has dtype"):
        model.generate_tokens([1], stop_tokens=["w2"])


def test_only_text_needs_a_tokenizer(llama):
    (llama.save() / "tokenizer.json").unlink()
    model = llm.load(llama.folder)
    assert len(model.generate_tokens([1], 3)) == 3
    with pytest.raises(FileNotFoundError, match=r"no tokenizer\.json"):
        model.generate("w1")


def test_attached_adapters_act_as_their_merged_weights(llama, tmp_path):
    model = llm.load(llama.save(), "int4", activations=None, fit="minmax")
    adapters = lora.init(model.weights, {"embedding": 2, "*down": 2}, key=jax.random.key(0))
    adapters = jax.tree.map(lambda x: x + 0.05, adapters)
    attached, merged = (f(model.weights, adapters) for f in (lora.attach, lora.merge))
    tokens, tuned = jnp.array([3, 95, 7]), model.with_weights(attached)
    np.testing.assert_allclose(tuned.logits(tokens), model.apply(merged, tokens), atol=1e-3)
    with pytest.raises(TypeError, match=r"embedding has an adapter.*lora\.merge"):
        tuned.save(tmp_path / "tuned")
