"""Reading text from a file that the user names, or from stdin."""

import os

import click

text_file = click.Path(exists=True, dir_okay=False, allow_dash=True)

_LARGEST = 1 << 30


def read_text(path: str) -> str:
    name = "stdin" if path == "-" else path
    if path != "-" and os.path.getsize(path) > _LARGEST:
        raise ValueError(f"{path} is larger than 1 GiB; pass a part of it, as 1 MB is plenty")
    try:
        with click.open_file(path, encoding="utf-8-sig") as file:
            text: str = file.read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 text ({error}); save it as UTF-8") from error
    if "\0" in text:
        raise ValueError(f"{name} holds NUL bytes, as UTF-16 and binary files do; save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{name} is empty; pass some text")
    return text
