"""Chat templates. They come with a model, so they run in Jinja's sandbox."""

import datetime
import json
import math
import re
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

from jaxq.llm.tokenizer import Tokenizer
from jaxq.support.extras import require

Messages: TypeAlias = Sequence[Mapping[str, Any]]

_LONGEST_TEXT = 1 << 25
_MOST_SECONDS = 10
# transformers' own tag, which only marks the assistant's words for training.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def encode_chat(tokenizer: Tokenizer, messages: Messages) -> list[int]:
    """The ids of `render_chat`. Only the template writes special tokens, and no message can."""
    texts = sorted(tokenizer.special_texts, key=len, reverse=True)
    special, mark = re.compile("|".join(map(re.escape, texts)) or "(?!)"), secrets.token_hex(8)

    def hide(text: str) -> str:
        return special.sub(lambda found: f"{mark}x{found[0].encode().hex()}x", text)

    # Many templates would write a None, and transformers leaves its key out too.
    given = [{k: v for k, v in message.items() if v is not None} for message in messages]
    text = render_chat(tokenizer, _plain(given, hide))
    if mark not in text:
        return tokenizer.encode(text, add_special_tokens=False)
    text = special.sub(lambda found: mark + found[0], text)
    text = re.sub(f"{mark}x([0-9a-f]+)x", lambda found: bytes.fromhex(found[1]).decode(), text)
    return tokenizer.encode_marked(text, mark)


def _plain(value: Any, convert: Callable[[str], str]) -> Any:
    """With `convert` of each string, and in JSON's types: a template could call other objects."""
    if isinstance(value, str):
        return convert(str.__str__(value))
    if isinstance(value, Mapping):
        return {_plain(k, convert): _plain(v, convert) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, convert) for item in value]
    if value is None or type(value) in (bool, int, float):
        return value
    raise TypeError(f"a message holds a {type(value).__name__}; use text, numbers, lists and dicts")


def render_chat(tokenizer: Tokenizer, messages: Messages) -> str:
    """The prompt for the assistant's next turn, as transformers writes it."""
    if tokenizer.chat_template is None:
        raise ValueError("this model has no chat template; pass plain text, or use a chat model")
    source = _GENERATION_TAG.sub(r"\1\2with\3", tokenizer.chat_template)
    roles = {role: tokenizer.special_token(role) for role in ("bos", "eos", "unk", "pad")}
    variables = {f"{role}_token": text for role, text in roles.items() if text is not None}
    sandbox = _sandbox()
    try:
        text = ""
        for piece in sandbox.from_string(source).generate(
            messages=messages, tools=None, documents=None, add_generation_prompt=True, **variables
        ):
            text += piece
            _check_length(len(text))
    except Exception as error:  # A template can make anything go wrong.
        raise ValueError(
            f"the model's chat template failed ({error}); check the messages, or pass plain text"
        ) from error
    return text


def _sandbox() -> Any:
    deadline = time.monotonic() + _MOST_SECONDS

    class Sandbox(require("jinja2.sandbox", "llm").ImmutableSandboxedEnvironment):  # type: ignore[misc]
        """Jinja keeps a template from Python's objects. This also ends most that run away."""

        intercepted_binops = frozenset({"*", "**"})

        def call(self, /, *arguments: Any, **options: Any) -> Any:
            if time.monotonic() > deadline:
                _refuse(f"it ran for over {_MOST_SECONDS} seconds")
            return super().call(*arguments, **options)

        def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
            if operator == "**":
                math.pow(left, right)  # It overflows where integers would grow without end.
                return left**right
            for items, times in ((left, right), (right, left)):
                if isinstance(items, Sequence):
                    _check_length(len(items) * times)
            return left * right

    sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.filters["tojson"] = lambda x, **more: json.dumps(x, **{"ensure_ascii": False} | more)
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda format: datetime.datetime.now().strftime(format)
    return sandbox


def _check_length(length: int) -> None:
    if length > _LONGEST_TEXT:
        _refuse(f"it made over {_LONGEST_TEXT} characters")


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
