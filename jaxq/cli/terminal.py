"""Text for the terminal. It needs no click, whose absence is one of the failures."""

import re
import sys


def fail(message: str, code: int) -> int:
    print(f"jaxq: {printable(' '.join(message.split()))}", file=sys.stderr)
    return code


def printable(text: str) -> str:
    """Text from a file or a model must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda char: ascii(char[0])[1:-1], text)
