"""The `jaxq` command. Each subcommand has a file, and a line in `commands`."""

from collections.abc import Sequence

from jaxq.cli.terminal import fail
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
