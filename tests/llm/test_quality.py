import json

import numpy as np
import pytest
from safetensors import deserialize

from jaxq import llm
from jaxq.cli import main, running

TEXT = " ".join(f"w{index}" for index in np.random.default_rng(0).integers(96, size=200))


@pytest.fixture
def llama(make_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(running, "_keep_compiled_code", lambda: None)  # It outlives a command.
    (tmp_path / "text.txt").write_text(TEXT)
    sizes = {"num_hidden_layers": 1, "intermediate_size": 64, "max_position_embeddings": 32}
    tiny = make_llama(tie_word_embeddings=True, **sizes)
    tiny.save()
    return tiny


def log_shares(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def test_scores_are_those_of_the_second_half_of_each_chunk(llama):
    model = llm.load("llama")
    llama.tensors["model.norm.weight"] *= 0.5
    llama.tensors["model.norm.weight"][:8] = 0
    runs = np.array([int(word[1:]) for word in TEXT.split()[:96]]).reshape(3, 32)
    own = np.concatenate([log_shares(np.float64(model.logits(run)))[16:31] for run in runs])
    base = np.concatenate([log_shares(llama.logits(run))[16:31] for run in runs])
    losses, kl = -own[range(45), runs[:, 17:].ravel()], (np.exp(base) * (base - own)).sum(1)

    scores = llm.evaluate(model, TEXT, against=llm.load(llama.save()), chunks=3)
    assert scores.tokens == 45
    assert scores.perplexity.value == pytest.approx(np.exp(losses.mean()), rel=1e-4)
    assert scores.kl == pytest.approx((kl.mean(), kl.std(ddof=1) / 45**0.5), rel=1e-3)
    assert scores.same_top_token.value == pytest.approx((own.argmax(1) == base.argmax(1)).mean())


@pytest.mark.slow
def test_the_command_keeps_its_budget_and_beats_plain_rounding(llama, tmp_path, capsys):
    assert main(["quantize", "llama", "-o", "small", "--bits", "4.8"]) == 0
    saved = deserialize((tmp_path / "small" / "model.safetensors").read_bytes())
    count = sum(tensor.size for tensor in llama.tensors.values())
    assert "bits a weight" in capsys.readouterr().out
    assert 4.5 < 8 * sum(len(tensor["data"]) for _, tensor in saved) / count <= 4.8

    assert main(["eval", "small", "--text", "text.txt", "--against", "llama", "--json"]) == 0
    plain = llm.evaluate(llm.load("llama", "int4", fit="minmax"), TEXT, against=llm.load("llama"))
    assert json.loads(capsys.readouterr().out)["kl"]["value"] < plain.kl.value


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "is empty"),
        (b"w1 w2 w3", "too short"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        (TEXT.encode("utf-16-le"), "NUL bytes"),
    ],
    ids=["empty", "short", "utf-16", "utf-16 unmarked"],
)
@pytest.mark.parametrize("command", ["quantize llama -o out --calibration", "eval llama --text"])
def test_unusable_text_gets_one_line_and_writes_nothing(
    llama, tmp_path, capsys, command, content, cause
):
    (tmp_path / "text.txt").write_bytes(content)
    assert main([*command.split(), "text.txt"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "code", "cause"),
    [
        ("-o llama", 1, "the model itself"),
        ("-o out --bits 4 --format int4", 2, "pass only one"),
        ("-o out.gguf --method hadamard", 2, "for GGUF"),
        ("-o nowhere/out.gguf", 1, "cannot write"),
    ],
)
def test_options_that_cannot_work_are_refused(llama, capsys, options, code, cause):
    assert main(["quantize", "llama", *options.split()]) == code
    assert cause in capsys.readouterr().err


def test_what_gguf_cannot_hold_is_refused_before_the_text_is_used(make_llama):
    folder = make_llama(intermediate_size=80).save()
    with pytest.raises(ValueError, match="GGUF has no name for the tokenizer"):
        llm.quantize(llm.load(folder), for_gguf=True, calibration="")
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ValueError, match="80 inputs"):
        llm.quantize(llm.load(folder), for_gguf=True, calibration="")
