"""Loading a model for the commands that run one."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import jax

from jaxq import llm
from jaxq.cli.common import checked_by, format_option, note
from jaxq.llm.cache import get_storage

_OPTIONS = [
    click.argument("source", metavar="MODEL"),
    format_option("Quantize float weights as they load, for example to int4."),
    click.option(
        "--kv-cache",
        callback=checked_by(get_storage),
        metavar="FORMAT",
        help="A float type, or a format such as int8.",
    ),
    click.option("--float-activations", is_flag=True, help="Do not round activations to int8."),
]


def model_options(command: Callable[..., None]) -> Callable[..., None]:
    """MODEL, and the options that `load_model` takes."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def load_model(source: str, float_activations: bool, **options: Any) -> llm.Model:
    _keep_compiled_code()
    if sys.stderr.isatty():
        note(f"Loading {source}")
    return llm.load(source, activations=None if float_activations else "int8", **options)


def _keep_compiled_code() -> None:
    """Turn on JAX's compilation cache, for small programs too. Its own variables win."""
    if not jax.config.jax_compilation_cache_dir:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        if jax.config.jax_enable_compilation_cache and os.access(_nearest(Path(home)), os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(Path(home, "jaxq")))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _nearest(folder: Path) -> Path:
    return folder if folder.exists() else folder.parent
