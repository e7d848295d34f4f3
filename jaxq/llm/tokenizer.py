"""Text to token ids and back, with either the 0.x or the 1.x API of `tokenizers`."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from jaxq.files.folders import read_json
from jaxq.llm.config import Fields
from jaxq.support.extras import require

TOKENIZER_FILE = "tokenizer.json"
SETTINGS_FILE = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"


class Tokenizer:
    """The tokenizer in `path`. For a file of another kind, `fields` is its `tokenizer.json`.

    Attributes:
        definition: The text of `tokenizer.json`.
        settings: The fields of `tokenizer_config.json`, the chat template among them.
        special_texts: How each special token is written.
    """

    def __init__(
        self, path: Path, fields: Fields | None = None, settings: Fields | None = None
    ) -> None:
        tokenizers = require("tokenizers", "llm")
        # Padding or truncation left over from training would silently change a prompt.
        fields = (fields or read_json(path)) | {"padding": None, "truncation": None}
        self._path, self.definition, self.settings = path, json.dumps(fields), settings or {}
        try:
            tokenizer = tokenizers.Tokenizer.from_str(self.definition)
            # tokenizers 1.0 moved encode and decode to a compiled object.
            self._codec = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
            self._added = fields.get("added_tokens") or []
            self.special_texts = [each["content"] for each in self._added if each["special"]]
        except Exception as error:  # tokenizers 0.x raises nothing more specific.
            raise ValueError(
                f"{path} is not a valid tokenizer for tokenizers {tokenizers.__version__} "
                f"({error}); replace it, or install the version that wrote it"
            ) from error

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """By default with the tokens that the tokenizer adds, such as a beginning of sequence."""
        text.encode()  # For bytes that were not UTF-8, `tokenizers` would not name the cause.
        return list(self._codec.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_marked(self, text: str, mark: str) -> list[int]:
        """Nothing is added, and a special token counts only with `mark` before it."""
        added = [
            each | {"content": mark * each["special"] + each["content"]} for each in self._added
        ]
        marked = Tokenizer(self._path, json.loads(self.definition) | {"added_tokens": added})
        # The package numbers added tokens itself.
        own_id = {
            marked._codec.token_to_id(new["content"]): self._codec.token_to_id(old["content"])
            for new, old in zip(added, self._added, strict=True)
        }
        return [own_id.get(token, token) for token in marked.encode(text, add_special_tokens=False)]

    def decode(self, tokens: Sequence[int], *, after: Sequence[int] = ()) -> str:
        """The text that `tokens` add to the tokens in `after`, without special tokens."""
        # Decoded alone, a continuation would lose its leading space to SentencePiece's decoder.
        before: str = self._codec.decode(list(after))
        whole: str = self._codec.decode([*after, *tokens])
        if whole.startswith(before):
            return whole[len(before) :]
        return str(self._codec.decode(list(tokens)))  # The two share a character's bytes.

    def pieces(self, tokens: Iterable[int], *, after: Sequence[int] = ()) -> Iterator[str]:
        """`decode` as the tokens come. The bytes of a character wait until it is whole."""
        before, waiting = list(after), []
        for token in tokens:
            waiting.append(token)
            text = self.decode(waiting, after=before)
            if text and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text
                before, waiting = waiting, []
        if text := self.decode(waiting, after=before):
            yield text

    def special_token(self, role: str) -> str | None:
        """The text of the token for a role such as "bos", if the settings name one."""
        token = self.settings.get(f"{role}_token")
        token = token.get("content") if isinstance(token, dict) else token
        return token if isinstance(token, str) else None

    @property
    def chat_template(self) -> str | None:
        template = self.settings.get("chat_template")
        if isinstance(template, list):  # Some models have others too, such as one for tools.
            named = (each for each in template if isinstance(each, dict))
            template = next((t.get("template") for t in named if t.get("name") == "default"), None)
        return template if isinstance(template, str) and template.strip() else None


def read_tokenizer(folder: Path) -> Tokenizer | None:
    if not (folder / TOKENIZER_FILE).is_file():
        return None
    settings = read_json(folder / SETTINGS_FILE) if (folder / SETTINGS_FILE).is_file() else {}
    if (template := folder / TEMPLATE_FILE).is_file():
        try:
            settings["chat_template"] = template.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError(f"{template} is not UTF-8 ({error}); save it as that") from error
    return Tokenizer(folder / TOKENIZER_FILE, settings=settings)
