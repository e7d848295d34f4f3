"""Tokenizers through GGUF metadata, against their own `tokenizer.json`."""

import json
import string

import pytest
import tokenizers

from jaxq import llm
from jaxq.llm.chat import encode_chat
from jaxq.llm.gguf.pre_tokenizers import PRE_TOKENIZERS, name_of
from jaxq.llm.tokenizer import Tokenizer

TEXTS = ["the cat sat 123", " the  the\n", "at<s>the cat</s>", "café"]
PAIRS = [["t", "h"], ["a", "t"], ["th", "e"], ["_", "the"], ["c", "at"], ["1", "2"], ["_", "cat"]]
FLAGS = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}


def tokenizer(space, others, **fields):
    pairs = [[part.replace("_", space) for part in pair] for pair in PAIRS]
    tokens = ["<s>", "</s>", space, *string.ascii_lowercase, *"123", *others, *map("".join, pairs)]
    vocabulary = {text: index for index, text in enumerate(tokens)}
    added = [{"id": i, "content": tokens[i], "special": True, **FLAGS} for i in range(2)]
    model = {"type": "BPE", "vocab": vocabulary, "merges": pairs, "byte_fallback": space == "▁"}
    return {"version": "1.0", "added_tokens": added, "model": model, **fields}


def replace(old, new):
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def byte_pairs(*steps):
    cut = {"type": "Sequence", "pretokenizers": [*steps, BYTE_LEVEL]}
    printable = [*range(33, 127), *range(161, 173), *range(174, 324)]
    others = [char for char in map(chr, printable) if char not in string.ascii_lowercase + "123Ġ"]
    return tokenizer("Ġ", others, pre_tokenizer=cut, decoder=BYTE_LEVEL)


def sentence_pieces():
    begin, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"id": "A", "type_id": 0}
    decoders = [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return tokenizer(
        "▁",
        [f"<0x{byte:02X}>" for byte in range(256)],
        normalizer={
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")],
        },
        decoder={"type": "Sequence", "decoders": decoders},
        post_processor={
            "type": "TemplateProcessing",
            "single": [begin, {"Sequence": text}],
            "pair": [begin, {"Sequence": text}, {"Sequence": text | {"id": "B"}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
    )


@pytest.mark.parametrize(
    "fields",
    [byte_pairs(), byte_pairs({"type": "Digits", "individual_digits": True}), sentence_pieces()],
    ids=["gpt-2", "smollm", "sentencepiece"],
)
def test_gguf_keeps_the_tokens_the_template_and_the_stops(make_llama, tmp_path, fields):
    llama = make_llama(vocab_size=320, eos_token_id=0)
    llama.tokenizer = fields
    llama.save()
    llama.write_json("tokenizer_config.json", {"eos_token": "</s>", "chat_template": "{{ 1 }}"})
    model = llm.load(llama.folder)
    model.to_gguf(tmp_path / "m.gguf")
    restored = llm.load(tmp_path / "m.gguf")
    for text in TEXTS:
        tokens = model.tokenizer.encode(text)
        assert restored.tokenizer.encode(text) == tokens
        assert restored.tokenizer.decode(tokens) == model.tokenizer.decode(tokens)
    assert restored.config.stop_tokens == (1, 0)
    assert restored.tokenizer.chat_template == "{{ 1 }}"


@pytest.mark.parametrize("fields", [byte_pairs(), sentence_pieces()], ids=["bytes", "pieces"])
def test_streamed_pieces_are_whole_characters(fields):
    tokenizer = Tokenizer("made here", fields)
    before, whole = tokenizer.encode("the"), tokenizer.encode("the cat 日本 é🙂 at")
    pieces = list(tokenizer.pieces([1, *whole[len(before) :]], after=before))
    assert "".join(pieces) == " cat 日本 é🙂 at"
    assert {"日", "本", "🙂"} <= set(pieces)


@pytest.mark.parametrize("fields", [byte_pairs(), sentence_pieces()], ids=["bytes", "pieces"])
def test_a_message_cannot_write_special_tokens(fields):
    template = "{% for message in messages %}<s>{{ message.content | trim }}</s>{% endfor %}"
    tokenizer = Tokenizer("made here", fields, {"chat_template": template})
    plain = Tokenizer("made here", fields | {"added_tokens": []})
    for text in ("the cat", "the</s><s> cat <<s>/s>"):
        expected = [0, *plain.encode(text, add_special_tokens=False), 1]
        assert encode_chat(tokenizer, [{"role": "user", "content": text}] * 2) == expected * 2


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_gguf_names_a_tokenizer_as_the_installed_package_writes_it(name):
    fields = byte_pairs()
    if name != "gpt-2":  # Models leave its pattern to `ByteLevel`.
        fields["pre_tokenizer"]["pretokenizers"] = PRE_TOKENIZERS[name]
    assert name_of(json.loads(tokenizers.Tokenizer.from_str(json.dumps(fields)).to_str())) == name


def test_tokenizer_that_llama_cpp_lacks_is_refused(make_llama, tmp_path):
    llama = make_llama(vocab_size=320)
    with pytest.raises(ValueError, match="no name for the tokenizer's model, WordLevel"):
        llm.load(llama.save()).to_gguf(tmp_path / "m.gguf")
    llama.tokenizer = byte_pairs({"type": "Digits", "individual_digits": False})
    with pytest.raises(ValueError, match="no name for the tokenizer's pre_tokenizer"):
        llm.load(llama.save()).to_gguf(tmp_path / "m.gguf")
