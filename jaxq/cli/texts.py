"""Reading a text file that the user names."""

from pathlib import Path

import click

text_file = click.Path(exists=True, dir_okay=False, path_type=Path)

_LARGEST = 1 << 30


def read_text(path: Path) -> str:
    if path.stat().st_size > _LARGEST:
        raise ValueError(f"{path} is larger than 1 GiB; pass a part of it, as 1 MB is plenty")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from error
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, as UTF-16 and binary files do; save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{path} is empty; pass a file with some pages of text")
    return text
