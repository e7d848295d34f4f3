"""Greedy generation through the cache, against whole forward passes."""

import logging
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from jaxq import llm
from jaxq.llm import generation, lanes

PROMPT = [5, 17, 42]


def reference_continuation(llama, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(llama.logits(tokens)[-1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize(("length", "count"), [(1, 8), (3, 0), (17, 8), (100, 28), (270, 30)])
def test_cache_agrees_with_the_full_forward_pass(llama, length, count):
    prompt = np.random.default_rng(length).integers(96, size=length).tolist()
    generated = llm.load(llama.save()).generate_tokens(prompt, count)
    assert len(generated) == count
    assert generated == llama.logits(prompt + generated)[length - 1 : -1].argmax(1).tolist()


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_stops_before_the_end_of_sequence_token(llama, file):
    expected = reference_continuation(llama, PROMPT, 8)
    stop = expected[4]
    llama.config["eos_token_id"] = stop if file == "config.json" else PROMPT[-1]
    folder = llama.save()
    if file == "generation_config.json":
        llama.write_json(file, {"eos_token_id": [PROMPT[-1], stop]})
    model = llm.load(folder)
    assert model.generate_tokens(PROMPT, 8) == expected[:4]
    assert model.generate_tokens(PROMPT, 8, stop_tokens=()) == expected
    assert model.generate_tokens(PROMPT, 8, stop_tokens=expected[:1]) == []


def test_stops_at_text_that_spans_tokens_or_ends_inside_one(llama):
    model, prompts = llm.load(llama.save()), ["w5 w17 w42", "w7"]
    tokens = reference_continuation(llama, PROMPT, 8)
    texts = model.generate_batch(prompts, 8)
    assert texts[0] == "".join(f" w{token}" for token in tokens)
    stop = f"w{tokens[1]} w"
    expected = [text.partition(stop)[0] for text in texts]
    assert model.generate_batch(prompts, 8, stop=["never seen", stop]) == expected
    assert "".join(model.stream(prompts[0], 8, stop=stop)) == expected[0]
    assert model.generate_tokens(PROMPT, 8, stop=stop) == tokens[: tokens.index(tokens[1]) + 2]
    assert model.generate(prompts[0], 8, stop=f"{texts[0]} more") == texts[0]
    with pytest.raises(TypeError, match="stop holds 3; pass strings"):
        model.generate(prompts[0], stop=[3])


def test_stops_at_text_that_follows_a_special_token(llama):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    llama.tokenizer["added_tokens"] = [{"id": 42, "content": "▁w42", "special": True} | flags]
    model, tokens = llm.load(llama.save()), reference_continuation(llama, PROMPT, 2)
    assert model.generate_tokens(PROMPT, 8, stop=f" w{tokens[0]} w{tokens[1]}") == tokens


def test_cache_grows_with_the_text(llama, monkeypatch):
    monkeypatch.setattr(generation, "_LOOK_AHEAD", 4)
    prompt = np.random.default_rng(0).integers(96, size=120).tolist()
    generated = llm.load(llama.save()).generate_tokens(prompt, 14)
    assert generated == llama.logits(prompt + generated)[119:-1].argmax(1).tolist()


def test_layers_that_take_several_calls(make_llama, monkeypatch):
    llama = make_llama(num_hidden_layers=3)
    monkeypatch.setattr(generation, "_layers_a_call", lambda _: 2)  # Two layers, and then one.
    generated = llm.load(llama.save()).generate_tokens(PROMPT, 6)
    assert generated == reference_continuation(llama, PROMPT, 6)


def test_batch_is_each_prompt_alone_and_each_stops_by_itself(llama):
    model, prompts = llm.load(llama.save()), [PROMPT, [7], list(range(9))]
    expected = [reference_continuation(llama, prompt, 8) for prompt in prompts]
    assert model.generate_batch(prompts, 8) == expected
    stop = expected[0][3]
    stopped = [tokens[: [*tokens, stop].index(stop)] for tokens in expected]
    assert model.generate_batch(prompts, 8, stop_tokens=[stop]) == stopped
    assert model.generate_batch([], 8) == []
    texts = ["w7", "w1 w2", "w3"]
    assert model.generate_batch(texts, 4) == [model.generate(text, 4) for text in texts]


def test_a_batch_in_two_lanes_is_each_prompt_alone(llama):
    model, prompts = llm.load(llama.save()), [PROMPT, [7], list(range(9)), [3, 4]]
    expected = [reference_continuation(llama, prompt, 6) for prompt in prompts]
    assert model.generate_batch(prompts, 6) == expected


def test_a_thread_that_outlives_the_main_one_still_generates(llama, monkeypatch):
    closed = ThreadPoolExecutor(1)
    closed.shutdown()  # As Python leaves every pool then.
    monkeypatch.setattr(lanes, "_second", closed)
    prompt = list(range(9))
    expected = reference_continuation(llama, prompt, 6)
    assert llm.load(llama.save()).generate_tokens(prompt, 6) == expected


def test_a_seed_repeats_the_draws_and_sequences_differ(llama):
    model = llm.load(llama.save())
    first, again, other = (
        model.generate_tokens(PROMPT, 12, temperature=1.0, seed=seed) for seed in (1, 1, 2)
    )
    assert first == again != other
    batch = model.generate_batch([PROMPT] * 3, 12, temperature=1.0, seed=1)
    assert first == batch[0] != batch[1] != batch[2]


def test_text_is_the_continuation_with_its_leading_space(llama):
    expected = "".join(f" w{token}" for token in reference_continuation(llama, PROMPT, 5))
    assert llm.load(llama.save()).generate("w5 w17 w42", max_tokens=5) == expected


def test_truncation_saved_with_the_tokenizer_is_ignored(llama):
    llama.tokenizer["truncation"] = {
        "max_length": 2,
        "strategy": "LongestFirst",
        "direction": "Right",
        "stride": 0,
    }
    assert llm.load(llama.save()).tokenizer.encode("w5 w17 w42") == PROMPT


def test_a_new_length_in_the_same_bucket_compiles_nothing(make_llama, caplog):
    model = llm.load(make_llama(rope_theta=123.0).save())  # A config that no other test compiles.
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        model.generate_tokens(PROMPT, 4)
        assert "Compiling" in caplog.text
        caplog.clear()
        model.generate_tokens(PROMPT * 2, 50, stop_tokens=[1, 2])
        assert "Compiling" not in caplog.text
