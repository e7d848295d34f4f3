"""The `jaxq` command. Each subcommand has a file, and a line in `commands`."""

import re
import sys
from collections.abc import Sequence

from jaxq.support.extras import require

# What bad input and a bad environment raise. Anything else is a fault, and keeps its traceback.
_EXPECTED = (ImportError, MemoryError, OSError, ValueError)
_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code. A failure is one line on stderr."""
    try:
        require("click", "llm")
        from jaxq.cli.commands import run  # Only now, as it imports click.

        return run(arguments)
    except KeyboardInterrupt:
        return fail("interrupted", _INTERRUPTED)
    except _EXPECTED as error:
        return fail(str(error) or type(error).__name__, 1)


def fail(message: str, code: int) -> int:
    print(f"jaxq: {printable(' '.join(message.split()))}", file=sys.stderr)
    return code


def printable(text: str) -> str:
    """Text from a file or a model must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda char: ascii(char[0])[1:-1], text)
