"""SmolLM2-135M-Instruct, downloaded from the hub (270 MB)."""

import numpy as np
import pytest

import jaxq
from jaxq import llm

pytestmark = pytest.mark.real_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"
# Both sides sum in float32, in different orders, over 30 layers; logits of up to 46 differ by 2e-4.
LOGIT_TOLERANCE = 1e-3


def test_float32_matches_transformers():
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    reference = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = llm.load(MODEL)

    text = " ".join(f"The square of {n} is {n * n}." for n in range(30))  # More than one chunk.
    tokens = model.tokenizer.encode(text)
    assert tokens == tokenizer.encode(text)
    with torch.no_grad():
        expected = reference(torch.tensor([tokens])).logits[0].numpy()
    np.testing.assert_allclose(model.logits(tokens), expected, atol=LOGIT_TOLERANCE, rtol=0)

    prompt = tokenizer(PROMPT, return_tensors="pt")
    generated = reference.generate(**prompt, max_new_tokens=20, do_sample=False)[0]
    assert PROMPT + model.generate(PROMPT) == tokenizer.decode(generated, skip_special_tokens=True)


def test_int4_knows_the_capital_of_france():
    # Asked in the model's chat format. After the bare PROMPT even float32 gives Paris only 47%.
    chat = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    assert "Paris" in llm.load(MODEL, format="int4").generate(chat)


@pytest.mark.parametrize("format", ["int4", "int8"])
def test_int8_activations_add_under_two_percent_in_every_layer(format):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL).encode(jaxq.quantize.__doc__)[:192]
    errors = []

    def measure(layer, inputs, _):
        x, q = inputs[0][0].numpy(), jaxq.quantize(layer.weight.numpy().T, format)
        expected = x @ np.asarray(jaxq.dequantize(q))
        for rows in (8, len(x)):  # The row kernel, and the tiles.
            difference = jaxq.dot(x[:rows], q, activations="int8") - expected[:rows]
            errors.append(np.linalg.norm(difference) / np.linalg.norm(expected[:rows]))

    for layer in model.requires_grad_(False).modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(measure)
    model(torch.tensor([tokens]))
    assert len(tokens) == 192
    assert 1e-3 < max(errors) < 0.02
