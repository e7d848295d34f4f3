"""Replacing several files of a model's folder as one."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxq.files.container import SINGLE_FILE, index_of
from jaxq.files.folders import CONFIG_FILE
from jaxq.files.writing import flush, own_shards


@contextlib.contextmanager
def replacing_model(folder: Path, stale: Iterable[str]) -> Iterator[Path]:
    """An empty folder to write to. If the block succeeds, its files move into `folder`.

    They take the place of the earlier weights, of files of their names, and of the `stale` ones.
    Others stay. After a failure `folder` is as it was, and it never opens as a mix of the two.
    """
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    new, old = work / "new", work / "old"
    moves: list[tuple[Path, Path]] = []
    try:
        new.mkdir()
        old.mkdir()
        yield new
        names = {file.name for file in new.iterdir()}
        for name in names:
            flush(new / name)
        single = folder / SINGLE_FILE
        weights = {file.name for file in (single, index_of(single), *own_shards(single))}
        earlier = {name for name in (*names, *weights, *stale) if os.path.lexists(folder / name)}
        planned = [(folder / name, old / name) for name in _keystone_last(earlier)[::-1]]
        planned += [(new / name, folder / name) for name in _keystone_last(names)]
        for move in planned:
            moves.append(move)  # First, or an interrupt could lose track of a file.
            os.replace(*move)
    except BaseException:
        for source, target in reversed(moves):
            if not os.path.lexists(source):
                os.replace(target, source)
        shutil.rmtree(work)
        if is_new:
            with contextlib.suppress(OSError):  # Something else has written there meanwhile.
                folder.rmdir()
        raise
    shutil.rmtree(work)


def _keystone_last(names: set[str]) -> list[str]:
    """No loader opens a folder without its config: it is the first to go and the last to come."""
    return sorted(names, key=lambda name: (name == CONFIG_FILE, name))
