import pytest

from jaxq import llm


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "gemma"}, 'model_type is "gemma"'),
        ({"model_type": None}, "model_type is missing"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures is"),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ({"attention_bias": True}, "attention_bias is true"),
        ({"mlp_bias": True}, "mlp_bias is true"),
        ({"sliding_window": 64}, "sliding_window is 64"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"rope_interleaved": True}, "rope_interleaved is true"),
        ({"use_sliding_window": True}, "use_sliding_window is true"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types is"),
        ({"rope_scaling": {"factor": 2.0, "type": "yarn"}}, 'rope_scaling.type is "yarn"'),
        (
            {"rope_scaling": {"type": "longrope", "short_factor": [1] * 8, "long_factor": [2] * 8}},
            "rope_scaling.long_factor is",
        ),
        ({"rope_scaling": {"factor": 2.0}}, "rope_scaling.factor is 2.0"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "rope_parameters.factor is missing"),
        ({"rope_parameters": "default"}, "rope_parameters .* a JSON object"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "64"}, "hidden_size .* a positive integer"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3"),
        ({"head_dim": 15}, "head_dim is 15"),
        ({"rms_norm_eps": None}, "rms_norm_eps is missing or null"),
        ({"rope_theta": -1}, "rope_theta is -1"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings .* true or false"),
        ({"eos_token_id": "</s>"}, "eos_token_id .* a token id"),
    ],
)
def test_field_is_refused_by_name(llama, fields, message):
    llama.config |= fields
    with pytest.raises(ValueError, match=message):
        llm.load(llama.save())


def test_rope_parameters_of_transformers_5(llama):
    del llama.config["rope_theta"]
    llama.config["rope_parameters"] = {"rope_type": "default", "rope_theta": 777}
    assert llm.load(llama.save()).config.rope_theta == 777


def test_unset_fields_take_the_defaults_of_transformers(make_llama):
    llama = make_llama(num_key_value_heads=4)
    optional = ["num_key_value_heads", "head_dim", "rope_theta", "rope_scaling"]
    llama.config |= dict.fromkeys(optional)
    del llama.config["rms_norm_eps"]
    config = llm.load(llama.save()).config
    assert (config.kv_heads, config.head_width) == (4, 16)
    assert (config.rope_theta, config.norm_epsilon) == (10_000, 1e-6)
