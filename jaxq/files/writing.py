"""Writing safetensors so that a failure at any point leaves the earlier checkpoint whole."""

import contextlib
import json
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from jaxq.files.arrays import Array
from jaxq.files.container import index_of, shard_names
from jaxq.support.extras import require

Arrays = dict[str, Array]

SHARD_BYTES = 5 * 10**9


def write_checkpoint(
    path: Path,
    arrays: Iterable[tuple[str, Array]],
    metadata: Callable[[], Mapping[str, str]],
    shard_bytes: int,
) -> None:
    """Write one file, or shards and an index. `metadata` is asked for after the last array.

    Shards get names of their own, so the last rename, or the removal of an earlier single file,
    is the one step that switches to the new checkpoint.
    """
    earlier, tag = own_shards(path), secrets.token_hex(4)
    written: list[Path] = []
    weight_map: dict[str, str] = {}
    total = 0
    try:
        for number, (shard, is_last) in enumerate(_in_shards(arrays, shard_bytes), 1):
            written.append(path.with_name(f"{path.stem}-{number:05}-{tag}{path.suffix}"))
            _write_arrays(written[-1], shard, metadata() if is_last else {})
            weight_map |= dict.fromkeys(shard, written[-1].name)
            total += sum(array.nbytes for array in shard.values())
            shard.clear()
        target = path if len(written) == 1 else index_of(path)
        if target != path:
            written.append(path.with_name(f"{path.name}-{tag}.json"))
            index = {"metadata": {"total_size": total}, "weight_map": weight_map}
            written[-1].write_text(json.dumps(index, indent=1), "utf-8")
            flush(written[-1])
        os.replace(written[-1], target)
    except BaseException:
        for file in written:
            file.unlink(missing_ok=True)
        raise
    for file in (index_of(path) if target == path else path, *earlier):
        file.unlink(missing_ok=True)


def file_to_write(path: str | os.PathLike[str]) -> Path:
    target = Path(path).expanduser()
    if target.is_dir() or not target.parent.is_dir():
        raise OSError(f"cannot save to {target}; name a file in a folder that exists")
    return target


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A name to write to, whose file takes the place of `path` once the block has succeeded."""
    draft = path.with_name(f".{path.name}-{secrets.token_hex(4)}")
    try:
        yield draft
        flush(draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def own_shards(path: Path) -> list[Path]:
    """The shards of an earlier save to `path`."""
    with contextlib.suppress(ValueError):  # A damaged index names none.
        names = shard_names(path)
        return [path.with_name(n) for n in names if n.startswith(f"{path.stem}-") and "/" not in n]
    return []


def _in_shards(
    arrays: Iterable[tuple[str, Array]], shard_bytes: int
) -> Iterator[tuple[Arrays, bool]]:
    shard: Arrays = {}
    size = 0
    for name, array in arrays:
        if shard and size + array.nbytes > shard_bytes:
            yield shard, False
            shard, size = {}, 0
        # The package would write a transposed array's memory under the wrong shape.
        shard[name] = np.asarray(array, order="C")
        size += array.nbytes
    yield shard, True


def _write_arrays(path: Path, arrays: Arrays, metadata: Mapping[str, str]) -> None:
    safetensors = require("safetensors", "files")
    path.touch(exist_ok=False)
    mode = path.stat().st_mode
    try:
        require("safetensors.numpy", "files").save_file(arrays, path, dict(metadata) or None)
    except safetensors.SafetensorError as error:
        raise OSError(f"writing to {path.parent} failed ({error}); nothing was replaced") from error
    path.chmod(mode)  # The package makes a file that only its owner can read.
    flush(path)


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
