"""A source's tensors by name, each read when it is asked for."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxq.files.problems import Version, reading
from jaxq.support.progress import progress


class Entry(NamedTuple):
    """How to read a tensor, and the file that an error should name."""

    file: Path
    read: Callable[[], Any]


class Tensors(Mapping[str, Any]):
    """Each look-up reads a `QuantizedTensor` or a NumPy array anew, and keeps no reference to it.

    Attributes:
        path: The file that stands for the source. A model's other files lie beside it.
    """

    def __init__(self, path: Path, entries: Mapping[str, Entry]) -> None:
        self.path = path
        self._entries = entries
        self._versions = {file: Version(file) for file in {each.file for each in entries.values()}}

    def __getitem__(self, name: str) -> Any:
        file, read = self._entries[name]
        with reading(file, name):
            tensor = read()
            self._versions[file].check()
        return tensor

    def names(self) -> Iterator[str]:
        """The names, with lines of progress if the caller takes long over them."""
        return progress(list(self), self.path.name, "tensors read")

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
