"""`jaxq generate`, `convert`, `bench` and `inspect`, on the tiny model."""

import io
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxq
from jaxq import llm
from jaxq.cli import launcher, main


@pytest.fixture
def run(capsys, monkeypatch):
    settings = {}
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)  # They outlive a command.

    def run(*arguments):
        return main(list(map(str, arguments))), *capsys.readouterr()

    run.settings = settings
    return run


def test_generate(run, llama, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model = llm.load(llama.save())
    text, tokens = model.generate("w5 w17", 6), model.generate_tokens([5, 17], 6)
    assert run("generate", llama.folder, "w5 w17", "-n", 6) == (0, text + "\n", "")
    assert run.settings["jax_compilation_cache_dir"] == str(tmp_path / "jaxq")

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfw5 w17\r\n")))
    _, out, _ = run("generate", llama.folder, "-", "--stop", f"w{tokens[3]}", "-n", 6, "--json")
    (result,) = json.loads(out)["results"]
    assert (result["tokens"], result["stopped"]) == (tokens[: tokens.index(tokens[3])], True)
    stop = f"{tokens[1]} w{tokens[2]}"
    _, out, _ = run("generate", llama.folder, "w5 w17", "-n", 6, "--stop", stop)
    assert out == text.partition(stop)[0] + "\n"


def test_chat_and_sampling(run, llama):
    llama.save()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}w9"
    llama.write_json("tokenizer_config.json", {"chat_template": template})
    expected = llm.load(llama.folder).generate("w1 w2 w9", 5, temperature=0.5, seed=3)
    options = "--system", "w1", "--temperature", 0.5, "--seed", 3, "-n", 5
    assert run("generate", llama.folder, "w2", *options)[1] == expected + "\n"


def test_convert_to_gguf_and_back(run, llama, tmp_path):
    llama.tensors["model.layers.0.mlp.up_proj.weight"][0] *= 1e-4  # Its scales are no float16s.
    (llama.save() / "tokenizer.json").unlink()
    file, folder = tmp_path / "m.gguf", tmp_path / "back"
    assert run("convert", llama.folder, "-o", file, "--format", "int8")[0] == 0
    assert "the model itself" in run("convert", tmp_path, "-o", file)[2]
    _, out, _ = run("convert", file, "-o", folder, "--for-transformers", "--dequantize", "--json")
    assert json.loads(out)["bits_per_weight"] == 32
    for name, array in load_file(folder / "model.safetensors").items():
        original = llama.tensors[name]
        np.testing.assert_allclose(array, original, atol=np.abs(original).max() / 127)


def test_bench(run, llama):
    code, out, err = run("bench", llama.save(), "-p", 8, "-n", 4, "--repeats", 1, "--json")
    figures = json.loads(out)
    assert (code, "run 1 of 1" in err) == (0, True)
    assert figures["kv_cache_megabytes"] == 2 * 2 * 128 * 2 * 16 * 4 / 1e6
    assert figures["generated_tokens_per_second"] > 0


def test_inspect(run, llama, tmp_path):
    llm.load(llama.save(), "int4", fit="minmax").save(tmp_path / "out")
    found = json.loads(run("inspect", tmp_path / "out", "--json")[1])
    assert found["total"]["weights"] == sum(tensor.size for tensor in llama.tensors.values())
    bits = {each["format"]: each["bits_per_weight"] for each in found["formats"]}
    assert bits == {"int4/32": 4.5, "float32": 32}
    assert "model.norm.weight" in run("inspect", tmp_path / "out")[1]
    q = jaxq.from_codes(np.ones((2, 2), int), "int8", 1.0, group_size="tensor")
    jaxq.save(tmp_path / "q.safetensors", q)
    assert "int8/tensor" in run("inspect", tmp_path / "q.safetensors")[1]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["generate", "absent", "w1"], 1, "'absent' is not a folder"),
        (["generate", "absent.gguf", "w1"], 1, "absent.gguf is missing"),
        (["generate", None, ""], 2, "PROMPT is empty"),
        (["generate", None, "\udce9"], 2, "not UTF-8"),
        (["generate", None, "w1 " * 400], 1, "context of 300"),
        (["generate", None, "w1", "--top-p", 2], 2, "--top-p"),
        (["generate", None, "w1", "--stop", ""], 2, "--stop is empty"),
        (["generate", None, "w1", "--format", "int44"], 2, "did you mean"),
        (["generate", None, "w1", "--kv-cache", "int44"], 2, "--kv-cache"),
        (["bench", None], 2, "context of 300"),
        (["inspect", "absent\x1b"], 1, r"absent\x1b"),
        (["absent"], 2, "No such command"),
    ],
)
def test_failure_is_one_line(run, llama, arguments, code, message):
    found, out, err = run(*(llama.save() if each is None else each for each in arguments))
    assert (found, out, err.count("\n")) == (code, "", 1)
    assert message in err


@pytest.mark.parametrize("package", ["click", "tokenizers"])
def test_missing_extra(run, llama, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    code, _, err = run("generate", llama.save(), "w1")
    assert (code, err.count("\n"), "jaxq[llm]" in err) == (1, 1, True)


def test_interrupt_while_jax_is_imported():
    program = f"""
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
class Interrupter:
    def find_spec(self, name, *_):
        if name == "jax":
            signal.raise_signal(signal.SIGINT)
sys.meta_path.insert(0, Interrupter())
runpy.run_path({launcher.__file__!r})["main"]()
"""
    root = Path(launcher.__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, cwd=root)
    assert (done.returncode, done.stderr) == (130, b"jaxq: interrupted\n")


def test_interrupt(run, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(llm, "load", interrupt)
    code, _, err = run("generate", "model", "w1")
    assert (code, err.strip()) == (130, "jaxq: interrupted")
