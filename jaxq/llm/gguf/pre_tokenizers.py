"""The ways to cut text before BPE. A GGUF file holds only the name of one."""

from jaxq.llm.config import Fields

BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_SPLIT: Fields = {"type": "Split", "behavior": "Isolated", "invert": False}


def _split(*alternatives: str) -> list[Fields]:
    pattern = {"Regex": "|".join([*alternatives, r"\s+(?!\S)", r"\s+"])}
    return [_SPLIT | {"pattern": pattern}, BYTES]


_LEAD, _SIGNS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", _LEAD + r"\p{L}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_BREAKS = r"\s*[\r\n]+"
_GPT_2 = _split(r"'s|'t|'re|'ve|'m|'ll|'d", r" ?\p{L}+", r" ?\p{N}+", _SIGNS)
PRE_TOKENIZERS = {
    "gpt-2": _GPT_2,
    "smollm": [{"type": "Digits", "individual_digits": True}, *_GPT_2],
    "llama-bpe": _split(*_WORDS, r"\p{N}{1,3}", _SIGNS + r"[\r\n]*", _BREAKS),
    "qwen2": _split(*_WORDS, r"\p{N}", _SIGNS + r"[\r\n]*", _BREAKS),
    "tekken": _split(*_CASED_WORDS, r"\p{N}", _SIGNS + r"[\r\n/]*", _BREAKS),
}
ALIASES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "deepseek-r1-qwen": "qwen2"}
# These take a word that is in the vocabulary whole, and begin with BOS unless told otherwise.
LLAMA_3_STYLE = ("llama-bpe", "tekken")


def name_of(fields: Fields) -> str | None:
    """GGUF's name for the way that a `tokenizer.json` cuts text, if it has one."""
    steps = _steps(fields.get("pre_tokenizer") or {})
    if fields["model"].get("byte_level"):  # As `tokenizers` 1.0 writes it.
        steps.append(BYTES)
    return next((name for name, known in PRE_TOKENIZERS.items() if steps == known), None)


def _steps(step: Fields) -> list[Fields]:
    """In the one spelling that `PRE_TOKENIZERS` has."""
    if "pretokenizers" in step:
        return [each for inner in step["pretokenizers"] for each in _steps(inner)]
    if step.get("type") == "ByteLevel" and not step.get("add_prefix_space"):
        return list(_GPT_2) if step.get("use_regex", True) else [BYTES]
    if isinstance(regex := step.get("pattern", {}).get("Regex"), dict):
        return [_SPLIT | step | {"pattern": {"Regex": regex["pattern"]}}]
    return [step]
