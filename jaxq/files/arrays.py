"""Arrays on the host, and reading them from a part of a file."""

from pathlib import Path
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

FLOATS = ("float32", "float16", "bfloat16")
FP8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")

_ALIGNMENT = 64


def aligned_bytes(size: int) -> Array:
    """New memory that JAX uses on a CPU as it is, without a copy."""
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


def read_span(path: Path, start: int, size: int) -> Array:
    data = aligned_bytes(size)
    with path.open("rb") as file:
        file.seek(start)
        if file.readinto(data.data) != size:
            raise ValueError(f"{path} is cut short; download it again")
    return data
