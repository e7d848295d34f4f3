"""What a reader is given: the arrays of one quantized layer, and the folder's config."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from jaxq.files.arrays import Array
from jaxq.files.container import Container
from jaxq.tensors.tensor import QuantizedTensor

Config = dict[str, Any]


class Layer(NamedTuple):
    """A part is what follows the layer's name in the name of an array, such as `.qweight`."""

    name: str
    config: Config
    container: Container

    def has(self, part: str) -> bool:
        return self.name + part in self.container.paths

    def read(
        self, part: str, dtypes: Collection[str], shape: Sequence[int | None] | None = None
    ) -> Array:
        """An array of one of `dtypes`. `shape`, or any size in it, may be None for unknown."""
        array = self.container.read(self.name + part)
        if array.dtype.name not in dtypes:
            raise ValueError(
                f"{self.name}{part} is {array.dtype}, but should be {' or '.join(dtypes)}; use "
                "the config that was saved with these weights"
            )
        if shape is not None:
            self.check_shape(part, array, shape)
        return array

    def check_shape(self, part: str, array: Array, shape: Sequence[int | None]) -> None:
        pairs = zip(array.shape, shape, strict=False)
        if array.ndim != len(shape) or any(wanted not in (None, size) for size, wanted in pairs):
            raise ValueError(
                f"{self.name}{part} has shape {list(array.shape)}, but the config and the layer's "
                f"other arrays imply {str(list(shape)).replace('None', 'any')}; use the config "
                "that was saved with these weights"
            )


class Reader(NamedTuple):
    """One way of storing quantized layers.

    Attributes:
        marks: The parts that only a quantized layer has. Any one of them gives it away.
        others: The other parts that go into the layer's weight.
        read: Gives the weight, as `[..., out, in]`.
        check: Refuses a config whose layout the reader does not know.
    """

    marks: tuple[str, ...]
    others: tuple[str, ...]
    read: Callable[[Layer], QuantizedTensor]
    check: Callable[[Config], object] = lambda config: None


def supported(value: Any, name: str, known: Sequence[Any]) -> Any:
    if value not in known:
        raise ValueError(
            f"{name}={value!r} is not supported; use a checkpoint with "
            f"{' or '.join(map(repr, known))}, or the model's float weights"
        )
    return known[known.index(value)]


def count(value: Any, name: str) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f"its config has {name}={value!r}; set that to an integer above 0")
    return value


def group_length(group_size: Any, depth: int) -> int:
    """Configs say -1 for one group over all of `depth`."""
    return max(depth, 1) if group_size == -1 else count(group_size, "group_size")


def matches(pattern: str, layer: Layer) -> bool:
    try:
        return re.match(pattern, layer.name) is not None
    except re.error as error:
        raise ValueError(f"its config has the bad pattern {pattern!r} ({error}); fix it") from None


def word_count(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)
