"""Ending a continuation at some text, which may span tokens or end inside one."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jaxq.llm.tokenizer import Tokenizer

Stop = str | Sequence[str] | None


def stop_texts(stop: Stop) -> list[str]:
    texts: list[Any] = list(stop) if isinstance(stop, list | tuple) else [stop] * (stop is not None)
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f"stop holds {text!r}; pass strings, and give ids as stop_tokens")
        if not text:
            raise ValueError("stop holds an empty string; pass the text to end at")
    return texts


def single_tokens(tokenizer: Tokenizer, texts: Sequence[str]) -> set[int]:
    """The ids of the `texts` that are one token. A special one never shows in decoded text."""
    found = set()
    for text in texts:
        # Best after other text, since SentencePiece puts a space before the first token.
        for lead in ("\n", ""):
            before, whole = (
                tokenizer.encode(each, add_special_tokens=False) for each in (lead, lead + text)
            )
            # Text that the tokenizer does not know may vanish into the lead's unknown token.
            is_whole = text in tokenizer.special_texts or text in tokenizer.decode(whole[-1:])
            if is_whole and len(whole) == len(before) + 1 and whole[:-1] == before:
                found.add(whole[-1])
                break
    return found


def context(tokenizer: Tokenizer, prompt: list[int]) -> list[int]:
    """The shortest end of `prompt` after which tokens decode as they do after all of it."""
    for start in reversed(range(len(prompt))):
        if tokenizer.decode(prompt[start:])[:1] not in ("", "\N{REPLACEMENT CHARACTER}"):
            return prompt[start:]
    return prompt


def until(pieces: Iterable[str], texts: Sequence[str]) -> Iterator[str]:
    """The `pieces` before the first of the `texts`. What may start one waits until it does not."""
    waiting = ""
    for piece in pieces:
        waiting += piece
        if ends := [waiting.index(text) for text in texts if text in waiting]:
            waiting = waiting[: min(ends)]
            break
        starts = (i for i in range(len(waiting)) for text in texts if text.startswith(waiting[i:]))
        if safe := next(starts, len(waiting)):
            yield waiting[:safe]
            waiting = waiting[safe:]
    if waiting:
        yield waiting
