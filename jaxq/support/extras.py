"""Packages beyond the core dependencies, imported on use so that jaxq works without them."""

import importlib
from types import ModuleType


def require(package: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {package}, which comes with jaxq[{extra}]; in a clone of jaxq, run "
            f'pip install ".[{extra}]"',
            name=package,
        ) from error
