"""The group of subcommands."""

import os
import sys
from collections.abc import Sequence

import click

from jaxq.cli import fail
from jaxq.cli.bench import bench
from jaxq.cli.evaluate import evaluate
from jaxq.cli.generate import generate
from jaxq.cli.inspect import inspect
from jaxq.cli.quantize import quantize


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="jaxq")
def jaxq() -> None:
    """Run, measure and inspect quantized language models.

    A MODEL is a Hugging Face hub id, a model's folder or a GGUF file.
    """
    if not sys.stderr.isatty():  # The hub draws its bars even for files that it has.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


jaxq.add_command(evaluate)
jaxq.add_command(generate)
jaxq.add_command(quantize)
jaxq.add_command(bench)
jaxq.add_command(inspect)


def run(arguments: Sequence[str] | None) -> int:
    try:
        return jaxq.main(arguments, "jaxq", standalone_mode=False) or 0
    except click.Abort as error:
        raise KeyboardInterrupt from error
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.ClickException as error:
        return fail(error.format_message(), error.exit_code)
