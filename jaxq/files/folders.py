"""A model's files, in a local folder or on the Hugging Face Hub."""

import contextlib
import glob
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxq.files.problems import existing
from jaxq.support.extras import require

CONFIG_FILE = "config.json"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class ModelFiles:
    """`folder` holds the files. For a hub model it holds those that were fetched, of one commit."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.source, self.folder = source, Path(source).expanduser()
        self._is_local = bool(source) and self.folder.is_dir()
        self._commit: str | None = None
        if not (self._is_local or (isinstance(source, str) and _HUB_ID.fullmatch(source))):
            raise FileNotFoundError(
                f"source '{source}' is not a folder; pass a model's folder or file, or a hub id as "
                "a string such as 'HuggingFaceTB/SmolLM2-135M-Instruct'"
            )

    def fetch(self, *names: str) -> None:
        """Download those of some small files that the hub has. A local folder needs nothing."""
        if self._is_local:
            return
        download = _from_hub("snapshot_download")

        class NoBar(_from_hub("tqdm", ".utils")):  # type: ignore[misc]
            """The hub would draw bars even for files that are cached."""

            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options | {"disable": True})

        patterns = [glob.escape(name) for name in names]
        with self._downloading():
            snapshot = download(
                self.source, revision=self._commit, allow_patterns=patterns, tqdm_class=NoBar
            )
        self.folder = Path(snapshot)
        self._commit = self.folder.name

    def fetch_weights(self, *names: str) -> None:
        """After `fetch`, the same for large files. On this thread, Ctrl-C ends a download."""
        if self._is_local:
            return
        download = _from_hub("hf_hub_download")
        absent = _from_hub("RemoteEntryNotFoundError", ".errors")
        for name in names:
            with self._downloading(), contextlib.suppress(absent):
                download(self.source, name, revision=self._commit)

    @contextlib.contextmanager
    def _downloading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Those of its HTTP client and of Xet are no `OSError`.
            raise OSError(
                f"source '{self.source}' is not a folder, and downloading it from the hub failed; "
                f"check the name, the connection and your access to the model. Cause: {error}"
            ) from error


def _from_hub(name: str, module: str = "") -> Any:
    return getattr(require(f"huggingface_hub{module}", "files"), name)


def read_json(path: Path) -> dict[str, Any]:
    data = existing(path).read_bytes()
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}); fix or replace it") from error
    if not isinstance(fields, dict):
        raise ValueError(f"{path} does not hold a JSON object; fix or replace it")
    return fields
