"""Packages beyond the core dependencies, imported on use so that jaxq works without them."""

import importlib
from types import ModuleType


def require(package: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {package}; in a clone of jaxq, run pip install '.[{extra}]'. Language "
            "models need all of jaxq[llm]",
            name=package,
        ) from error
