"""Folders, and a stand-in for the hub that serves a local one."""

import codecs
import fnmatch
import shutil
import sys
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub.errors import RemoteEntryNotFoundError

import jaxq
from jaxq import llm


@pytest.fixture
def snapshot(llama, tmp_path, monkeypatch):
    """The folder that downloads of "tiny/llama" go to."""
    folder = tmp_path / "snapshot"

    def snapshot_download(hub_id, *, revision, allow_patterns, tqdm_class):
        if hub_id != "tiny/llama":
            raise RuntimeError("404 Repository Not Found")  # Not every failure is an OSError.
        assert revision in (folder.name, None)
        folder.mkdir(exist_ok=True)
        for file in llama.folder.iterdir():
            if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, folder)
        return str(folder)

    def hf_hub_download(hub_id, name, *, revision):
        assert revision == folder.name
        if not (llama.folder / name).exists():
            raise RemoteEntryNotFoundError("404", response=mock.MagicMock(headers={}))
        return shutil.copy(llama.folder / name, folder)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    return folder


def names(folder):
    return {file.name for file in folder.iterdir()}


@pytest.mark.parametrize("shards", [1, 2])
def test_only_the_needed_files_are_downloaded(llama, snapshot, shards):
    needed = names(llama.save(shards))
    for name in ("pytorch_model.bin", "consolidated.safetensors"):
        (llama.folder / name).touch()
    llm.load("tiny/llama")
    assert names(snapshot) == needed


def test_unsupported_model_is_refused_before_its_weights_download(llama, snapshot):
    llama.config["model_type"] = "gpt2"
    llama.save()
    with pytest.raises(ValueError, match="gpt2"):
        llm.load("tiny/llama")
    assert names(snapshot) == {"config.json"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int44"}, "int44"),
        ({"format": "int4", "group_size": 0}, "group_size"),
        ({"kv_cache": "int44"}, "kv_cache: .*int44"),
        ({"group_size": 32}, "group_size is 32 but format is None"),
        ({"format": "int4", "activations": "int4"}, "activations is 'int4'"),
    ],
)
def test_bad_option_is_refused_before_any_download(snapshot, options, message):
    with pytest.raises(ValueError, match=message):
        llm.load("tiny/llama", **options)
    assert not snapshot.exists()


@pytest.mark.usefixtures("snapshot")
def test_unknown_hub_id():
    with pytest.raises(OSError, match=r"'tiny/alpaca' is not a folder.*404"):
        llm.load("tiny/alpaca")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.usefixtures("snapshot")
def test_file_that_the_hub_lacks(llama, name):
    (llama.save() / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"{name} is missing from tiny/llama"):
        llm.load("tiny/llama")


def test_folder_stands_for_its_only_gguf_file(llama, tmp_path):
    (llama.save() / "tokenizer.json").unlink()
    model = llm.load(llama.folder)
    model.to_gguf(tmp_path / "a.gguf")
    assert llm.load(tmp_path).nbytes == model.nbytes
    assert "token_embd.weight" in jaxq.load(tmp_path)
    (tmp_path / "b.gguf").touch()
    with pytest.raises(ValueError, match=r"holds a\.gguf, b\.gguf; pass one"):
        llm.load(tmp_path)


def test_index_that_does_not_fit_its_shards(llama):
    index = llama.save(shards=2) / "model.safetensors.index.json"
    llama.write_json(index.name, {"weight_map": {"absent": "part-1.safetensors"}})
    with pytest.raises(ValueError, match=r"tensor absent is missing from .*part-1"):
        jaxq.load(llama.folder)
    index.unlink()
    with pytest.raises(FileNotFoundError, match=r"add model\.safetensors\.index\.json if part-0"):
        jaxq.load(llama.folder)


def test_source_that_is_no_folder(llama, tmp_path):
    for source in (tmp_path / "absent", str(tmp_path / "absent"), "./absent", ""):
        with pytest.raises(FileNotFoundError, match="is not a folder"):
            llm.load(source)
    with pytest.raises(NotADirectoryError, match="pass the folder"):
        llm.load(llama.save() / "model.safetensors")
    with pytest.raises(TypeError, match="source is a NoneType"):
        llm.load(None)


@pytest.mark.parametrize(
    ("name", "shards"), [("config.json", 1), ("model.safetensors", 1), ("part-1.safetensors", 2)]
)
def test_missing_file_is_named(llama, name, shards):
    (llama.save(shards) / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"{name} is missing"):
        llm.load(llama.folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_truncated_file_is_named(llama, name):
    file = llama.save() / name
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(ValueError, match=f"{name} is not"):
        llm.load(llama.folder)


def test_json_that_is_no_tokenizer(llama):
    llama.tokenizer = {"model": 3}
    with pytest.raises(ValueError, match="not a valid tokenizer"):
        llm.load(llama.save())


def test_json_with_a_byte_order_mark(llama):
    for file in llama.save(shards=2).glob("*.json"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())
    assert llm.load(str(llama.folder)).tokenizer.encode("w7 w8") == [7, 8]


def test_bare_install_is_sent_to_the_right_extra(monkeypatch):
    for package in ("gguf", "huggingface_hub", "safetensors", "tokenizers"):
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=r"jaxq\[llm\]"):
        llm.load("tiny/llama")
    with pytest.raises(ImportError, match=r"huggingface_hub.*jaxq\[files\]"):
        jaxq.load("tiny/llama")
