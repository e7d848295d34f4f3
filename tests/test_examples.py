"""The examples' float models equal PyTorch's, so the examples measure against the real thing.

What the examples claim of the quantized models, they assert themselves; CI runs them with --quick.
"""

import importlib
from pathlib import Path

import jax
import numpy as np
import pytest

pytestmark = pytest.mark.real_model


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "examples")
    return importlib.import_module


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        yield torch


def test_gpt2_matches_transformers(example, torch):
    transformers, gpt2 = pytest.importorskip("transformers"), example("gpt2")
    reference = transformers.AutoModelForCausalLM.from_pretrained(gpt2.HUB_ID)
    tokens = np.array([example("common").download_tokenizer(gpt2.HUB_ID).encode(gpt2.PROMPT)])
    params = gpt2.load()

    expected = reference(torch.tensor(tokens)).logits
    # Logits are about -100, and are summed in float32 in different orders.
    np.testing.assert_allclose(jax.jit(gpt2.logits)(params, tokens), expected, atol=2e-3, rtol=0)

    expected = reference.generate(torch.tensor(tokens), max_new_tokens=gpt2.NEW_TOKENS)
    continuation = jax.jit(gpt2.generate)(params, tokens)
    np.testing.assert_array_equal(continuation, expected[:, tokens.shape[1] :])


def test_minilm_matches_transformers(example, torch):
    transformers, minilm = pytest.importorskip("transformers"), example("minilm")
    reference = transformers.AutoModel.from_pretrained(minilm.HUB_ID)
    batch = transformers.AutoTokenizer.from_pretrained(minilm.HUB_ID)(
        [*minilm.PARAPHRASES, *minilm.PARAPHRASES.values()], padding=True, return_tensors="pt"
    )
    pooled = (reference(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)

    embeddings = jax.jit(minilm.MiniLM().apply)(minilm.load(), minilm.sentences())
    np.testing.assert_allclose(embeddings, torch.nn.functional.normalize(pooled), atol=1e-5, rtol=0)


def test_resnet_matches_torch(example, torch):
    pytest.importorskip("sklearn")
    resnet, functional = example("resnet"), torch.nn.functional
    arrays = example("common").download_tensors(resnet.HUB_ID)
    tensors = {name: torch.tensor(array) for name, array in arrays.items()}
    images = resnet.photos()[::16]

    def conv_norm(x, conv, norm, stride=1):
        weight = tensors[f"{conv}.weight"]
        x = functional.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)
        fields = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(tensors[f"{norm}.{field}"] for field in fields))

    x = conv_norm(torch.tensor(np.array(images)), "conv1", "bn1", 2).relu()
    x = functional.max_pool2d(x, 3, 2, 1)
    for stage in (1, 2, 3, 4):
        for index in (0, 1):
            name, stride = f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1
            y = conv_norm(x, f"{name}.conv1", f"{name}.bn1", stride).relu()
            if stride == 2:
                x = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
            x = (x + conv_norm(y, f"{name}.conv2", f"{name}.bn2")).relu()
    expected = functional.linear(x.mean((2, 3)), tensors["fc.weight"], tensors["fc.bias"])

    np.testing.assert_allclose(resnet.classify(resnet.load(), images), expected, atol=1e-3, rtol=0)
