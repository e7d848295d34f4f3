"""The packages of the `llm` extra, imported on use so that jaxq works without them."""

import importlib
from types import ModuleType


def require(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"jaxq.llm needs {package}, from the extra jaxq[llm]; in a clone of jaxq, run "
            "pip install '.[llm]'",
            name=package,
        ) from error
