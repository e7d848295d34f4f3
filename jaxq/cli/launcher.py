"""What the `jaxq` script runs. A wheel holds it outside the package, as `_jaxq_launcher`.

Importing the package imports JAX, which takes a second, and Ctrl-C has to be caught before that.
"""

import os
import signal


def main() -> int:
    def leave(*_: object) -> None:
        # An exception could come out of a native module's import as any other error.
        os.write(2, b"jaxq: interrupted\n")
        os._exit(128 + signal.SIGINT)

    usual = signal.getsignal(signal.SIGINT)
    if usual is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, leave)
    from jaxq import cli

    signal.signal(signal.SIGINT, usual)
    return cli.main()
