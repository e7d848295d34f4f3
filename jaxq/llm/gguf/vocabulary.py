"""A tokenizer as GGUF metadata, and back: byte-level BPE, or SentencePiece's."""

import json
import re
from pathlib import Path

from jaxq.llm.config import Config, Fields
from jaxq.llm.gguf.pre_tokenizers import ALIASES, BYTES, LLAMA_3_STYLE, PRE_TOKENIZERS, name_of
from jaxq.llm.tokenizer import Tokenizer

_PREFIX = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
# llama.cpp stops at these too, whatever the metadata says.
_STOP_TEXTS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>"}
_SPACE = "▁"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


def stop_tokens(metadata: Fields) -> list[int]:
    own = _own(metadata)
    named = [own[key] for key in _STOP_KEYS if key in own]
    known = [index for index, text in enumerate(own.get("tokens", ())) if text in _STOP_TEXTS]
    return list(dict.fromkeys(named + known))


def to_tokenizer(metadata: Fields, path: Path) -> Tokenizer | None:
    own = _own(metadata)
    kind = own.get("model", "none")
    if kind in ("none", "no_vocab"):
        return None
    if kind not in ("gpt2", "llama"):
        raise ValueError(f"{_PREFIX}model is {kind!r}; it must be 'gpt2' or 'llama'")
    tokens = own["tokens"]
    types = own.get("token_type") or [_NORMAL] * len(tokens)
    texts = {
        role: tokens[own[f"{key}_token_id"]]
        for role, key in _ROLES.items()
        if own.get(f"{key}_token_id", -1) in range(len(tokens))
    }
    vocabulary = {text: index for index, text in enumerate(tokens)}
    pre = ALIASES.get(own.get("pre", ""), own.get("pre"))
    if kind == "gpt2":
        fields = _byte_pairs(own, pre, vocabulary)
    else:
        fields = _sentence_pieces(own, vocabulary, types, texts.get("unk"))

    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    fields["added_tokens"] = [
        {"id": index, "content": text, "special": type != _USER_DEFINED, **flags}
        for index, (text, type) in enumerate(zip(tokens, types, strict=True))
        if type in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    adds_bos = own.get("add_bos_token", kind == "llama" or pre in LLAMA_3_STYLE)
    before = [texts["bos"]] if adds_bos and "bos" in texts else []
    after = [texts["eos"]] if own.get("add_eos_token") and "eos" in texts else []
    if before or after:
        fields["post_processor"] = _surrounding(before, after, vocabulary)
    settings = {f"{role}_token": text for role, text in texts.items()}
    if "tokenizer.chat_template" in metadata:
        settings["chat_template"] = metadata["tokenizer.chat_template"]
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    return Tokenizer(path, {"version": "1.0", **fields}, settings)


def from_tokenizer(tokenizer: Tokenizer | None, config: Config) -> Fields:
    if tokenizer is None:
        return {f"{_PREFIX}model": "none"}
    fields = json.loads(tokenizer.definition)
    model = fields["model"]
    if "merges" not in model:  # Early files give no type.
        raise _unknown(f"model, {model.get('type')}")
    added = {token["content"]: token for token in fields.get("added_tokens") or ()}
    ids = model["vocab"] | {text: token["id"] for text, token in added.items()}
    if max(ids.values()) >= config.vocabulary:
        raise ValueError(
            f"the tokenizer has the id {max(ids.values())}, and the model only "
            f"{config.vocabulary} tokens; use the model's own tokenizer"
        )
    # An embedding often has more rows than there are tokens.
    tokens = [f"[PAD{index}]" for index in range(config.vocabulary)]
    types = [_UNUSED] * config.vocabulary
    for text, index in ids.items():
        tokens[index], types[index] = text, _NORMAL
        if text in added:
            types[index] = _CONTROL if added[text].get("special") else _USER_DEFINED
        elif model.get("byte_fallback") and _BYTE_TOKEN.fullmatch(text):
            types[index] = _BYTE

    pairs = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    own: Fields = {"tokens": tokens, "token_type": types}
    if model.get("byte_fallback"):
        # The pair that makes the token with the highest score is the next to merge.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(pairs)))}
        first = tokenizer.encode("a", add_special_tokens=False)[0]
        own |= {
            "model": "llama",
            "scores": [-float(ranks.get(text, len(pairs))) for text in tokens],
            "add_space_prefix": tokens[first].startswith(_SPACE),
        }
    else:
        own |= {"model": "gpt2", "pre": _pre_name(fields), "merges": list(map(" ".join, pairs))}

    for role, key in _ROLES.items():
        if (text := tokenizer.special_token(role)) in ids:
            own[f"{key}_token_id"] = ids[text]
    # The tokenizer's own end comes first, since the chat template writes that one.
    ends = [own["eos_token_id"]] if "eos_token_id" in own else []
    own |= zip(_STOP_KEYS, dict.fromkeys([*ends, *config.stop_tokens]), strict=False)
    plain, whole = (tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
    for role, end in (("bos", 0), ("eos", -1)):
        own[f"add_{role}_token"] = whole[end] != plain[end]
        if whole[end] != plain[end]:
            own[f"{role}_token_id"] = whole[end]
    template = tokenizer.chat_template
    chat = {"tokenizer.chat_template": template} if template else {}
    return {_PREFIX + key: value for key, value in own.items()} | chat


def _own(metadata: Fields) -> Fields:
    return {k.removeprefix(_PREFIX): v for k, v in metadata.items() if k.startswith(_PREFIX)}


def _byte_pairs(own: Fields, pre: str | None, vocabulary: dict[str, int]) -> Fields:
    if pre not in PRE_TOKENIZERS:
        raise ValueError(
            f"{_PREFIX}pre is {pre!r}, and another way to cut text would give other tokens; use a "
            f"model with one of {', '.join(PRE_TOKENIZERS)}"
        )
    model = {
        "type": "BPE",
        "vocab": vocabulary,
        "merges": own["merges"],
        "ignore_merges": pre in LLAMA_3_STYLE,
    }
    return {
        "model": model,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": PRE_TOKENIZERS[pre]},
        "decoder": BYTES,
    }


def _sentence_pieces(
    own: Fields, vocabulary: dict[str, int], types: list[int], unknown: str | None
) -> Fields:
    """As BPE: any two tokens that make a third merge, the one with the highest score first."""
    scores = own.get("scores") or [0] * len(types)
    normal = [text for text, index in vocabulary.items() if types[index] == _NORMAL]
    merges = [
        [text[:cut], text[cut:]]
        for text in sorted(normal, key=lambda text: -scores[vocabulary[text]])
        for cut in range(len(text) - 1, 0, -1)
        if text[:cut] in vocabulary and text[cut:] in vocabulary
    ]
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges, "unk_token": unknown}
    normalizers = [_replace(" ", _SPACE)]
    decoders = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if own.get("add_space_prefix", True):
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "model": model | {"byte_fallback": True, "fuse_unk": True},
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _replace(old: str, new: str) -> Fields:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _surrounding(before: list[str], after: list[str], vocabulary: dict[str, int]) -> Fields:
    def template(sequence: str) -> list[Fields]:
        first, last = (
            [{"SpecialToken": {"id": text, "type_id": 0}} for text in texts]
            for texts in (before, after)
        )
        return [*first, {"Sequence": {"id": sequence, "type_id": 0}}, *last]

    return {
        "type": "TemplateProcessing",
        "single": template("A"),
        "pair": template("A") + template("B"),
        "special_tokens": {
            text: {"id": text, "ids": [vocabulary[text]], "tokens": [text]}
            for text in before + after
        },
    }


def _pre_name(fields: Fields) -> str:
    # Qwen's composes accents. llama.cpp never does, and runs Qwen all the same.
    if fields.get("normalizer") not in (None, {"type": "NFC"}):
        raise _unknown("normalizer")
    if (name := name_of(fields)) is None:
        raise _unknown("pre_tokenizer")
    return name


def _unknown(part: str) -> ValueError:
    return ValueError(
        f"GGUF has no name for the tokenizer's {part}, so llama.cpp would give other tokens; use "
        f"SentencePiece's BPE or that of {', '.join(PRE_TOKENIZERS)}, or use model.save"
    )
