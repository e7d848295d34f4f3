"""Cutting a text into the runs of tokens that calibration and scoring take."""

import numpy as np

from jaxq.llm.model import Model
from jaxq.llm.prompts import Tokens

LENGTH = 512
# No token is longer on average, so more of a text than this need not be encoded.
_MOST_CHARACTERS_A_TOKEN = 64


def chunks(model: Model, text: str, most: int, least: int, spread: bool) -> Tokens:
    """`[count, length]` ids from the start of `text`, or if `spread`, evenly from all of it."""
    if not isinstance(text, str):
        raise TypeError(f"the text is a {type(text).__name__}; read the file, and pass a string")
    length = min(LENGTH, model.config.context)
    share = length * _MOST_CHARACTERS_A_TOKEN
    step = max(len(text) // most, share) if spread else share
    starts = range(0, len(text), step)[:most]
    ids = model.tokenizer.encode("".join(text[start : start + share] for start in starts))
    count = len(ids) // length
    if count < least:
        raise ValueError(
            f"the text is too short: it has {len(ids)} tokens, and {least * length} are needed; "
            "use a longer one"
        )
    every = np.array(ids[: count * length], np.int32).reshape(count, length)
    if start := model.tokenizer.encode("")[:1]:  # A model that has one expects it each time.
        every[:, 0] = start[0]
    return every[np.linspace(0, count - 1, min(count, most), dtype=int)] if spread else every[:most]
