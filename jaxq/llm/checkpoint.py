"""Reads a model's tensors by their names in transformers, and checks them against its config."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jaxq.files.arrays import FLOATS
from jaxq.files.folders import CONFIG_FILE
from jaxq.files.tensors import Tensors
from jaxq.llm.matrices import Stored
from jaxq.tensors.tensor import QuantizedTensor

# RoPE's frequencies follow from the config, and the others only round activations.
_NOT_NEEDED = ("rotary_emb.inv_freq", "input_scale", "input_global_scale", "k_scale", "v_scale")


class Checkpoint:
    """The tensors of a model's folder."""

    described_by = CONFIG_FILE

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._unread = set(tensors)
        self._progress = tensors.names()

    def stored_name(self, name: str) -> str:
        return name

    def __contains__(self, name: str) -> bool:
        return self.stored_name(name) in self._tensors

    def read(self, name: str, shape: tuple[int, ...]) -> Stored:
        """A float32 NumPy array, or a quantized matrix as it is."""
        name = self.stored_name(name)
        if name not in self._tensors:
            raise ValueError(
                f"tensor {name} is missing from {self._tensors.path}, though {self.described_by} "
                "calls for it; use the config and the complete weights of one model"
            )
        next(self._progress, None)
        stored = self._tensors[name]
        self._unread.discard(name)
        is_matrix = isinstance(stored, QuantizedTensor) and len(shape) == 2
        if not is_matrix and not (isinstance(stored, np.ndarray) and _is_float(stored)):
            kind = f"dtype {stored.dtype}" if isinstance(stored, np.ndarray) else f"{stored!r}"
            raise ValueError(
                f"tensor {name} has {kind}; use a checkpoint in one of {', '.join(FLOATS)}"
            )
        if stored.shape != shape:
            raise ValueError(
                f"tensor {name} has shape {stored.shape}, but {self.described_by} implies {shape}; "
                "use the config that was saved with these weights"
            )
        if is_matrix:
            return dataclasses.replace(stored, dtype=np.dtype(np.float32))
        tensor = np.asarray(stored, np.float32)
        if not np.isfinite(tensor).all():
            raise ValueError(f"tensor {name} holds NaN or infinity; use an undamaged checkpoint")
        return tensor

    def check_all_read(self) -> None:
        if unused := sorted(self._unused()):
            raise ValueError(
                f"tensor {unused[0]} has no place in the model that {self.described_by} describes "
                f"({len(unused)} unused in all); use a plain model with its own config"
            )

    def _unused(self) -> Iterator[str]:
        for name in self._unread:
            # Some GPTQ tools give every layer a bias of zeros.
            is_zero_bias = name.endswith(".bias") and not np.any(self._tensors[name])
            if not (is_zero_bias or name.endswith(_NOT_NEEDED)):
                yield name


def _is_float(array: Stored) -> bool:
    return array.dtype.name in FLOATS
