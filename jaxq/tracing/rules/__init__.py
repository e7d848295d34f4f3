"""What each primitive does with a weight. Importing a file of rules enters them in `RULES`."""

from jaxq.tracing.rules import (  # noqa: F401
    calls,
    derivatives,
    joining,
    look_ups,
    multiplying,
    rearranging,
)
