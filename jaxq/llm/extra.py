"""The packages of the `llm` extra, imported on use so that jaxq works without them."""

import importlib
from types import ModuleType


def require(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"jaxq.llm needs {package}, from the llm extra: pip install 'jaxq[llm]'", name=package
        ) from error
