"""Reads a model's float tensors, and checks them against its config."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from jaxq.files.container import SINGLE_FILE, Container

_FLOAT_DTYPES = ("bfloat16", "float16", "float32")


class Checkpoint:
    """The tensors of a model's folder. `unread` names those that nobody has asked for yet."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._container = Container(folder / SINGLE_FILE)
        self.unread = set(self._container.paths)

    def read(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        if name not in self._container.paths:
            raise ValueError(
                f"tensor {name} is missing from {self._folder}, though config.json calls for it; "
                "use the config and the complete weights of one model"
            )
        stored = self._container.read(name)
        if stored.dtype.name not in _FLOAT_DTYPES:
            raise ValueError(
                f"tensor {name} has dtype {stored.dtype}; use a checkpoint in one of "
                f"{', '.join(_FLOAT_DTYPES)}"
            )
        if stored.shape != shape:
            raise ValueError(
                f"tensor {name} has shape {stored.shape}, but config.json implies {shape}; "
                "use the config that was saved with these weights"
            )
        tensor = np.asarray(stored, np.float32)
        if not np.isfinite(tensor).all():
            raise ValueError(f"tensor {name} holds NaN or infinity; use an undamaged checkpoint")
        self.unread.discard(name)
        return tensor
