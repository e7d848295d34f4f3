"""Text to token ids and back, with either the 0.x or the 1.x API of `tokenizers`."""

import json
from collections.abc import Sequence
from pathlib import Path

from jaxq.extras import require
from jaxq.files.folders import read_json

TOKENIZER_FILE = "tokenizer.json"


class Tokenizer:
    def __init__(self, path: Path) -> None:
        tokenizers = require("tokenizers", "llm")
        # Padding or truncation left over from training would silently change a prompt.
        fields = read_json(path) | {"padding": None, "truncation": None}
        try:
            tokenizer = tokenizers.Tokenizer.from_str(json.dumps(fields))
            # tokenizers 1.0 moved encode and decode to a compiled object.
            self._codec = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # tokenizers 0.x raises nothing more specific.
            raise ValueError(f"{path} is not a valid tokenizer ({error}); replace it") from error

    def encode(self, text: str) -> list[int]:
        """Includes the special tokens that the tokenizer adds, such as a beginning of sequence."""
        return list(self._codec.encode(text).ids)

    def decode(self, tokens: Sequence[int], *, after: Sequence[int] = ()) -> str:
        """The text that `tokens` add to the tokens in `after`, without special tokens."""
        # Decoded alone, a continuation would lose its leading space to SentencePiece's decoder.
        before: str = self._codec.decode(list(after))
        whole: str = self._codec.decode([*after, *tokens])
        if whole.startswith(before):
            return whole[len(before) :]
        return str(self._codec.decode(list(tokens)))  # The two share a character's bytes.
