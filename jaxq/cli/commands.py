"""The group of subcommands."""

from collections.abc import Sequence

import click

from jaxq.cli.bench import bench
from jaxq.cli.convert import convert
from jaxq.cli.evaluate import evaluate
from jaxq.cli.generate import generate
from jaxq.cli.inspect import inspect
from jaxq.cli.quantize import quantize
from jaxq.cli.terminal import fail


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="jaxq")
def jaxq() -> None:
    """Quantize, convert, run and measure language models.

    A MODEL is a Hugging Face hub id, a model's folder or a GGUF file.
    """


jaxq.add_command(convert)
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
