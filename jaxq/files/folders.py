"""A model's files, in a local folder or on the Hugging Face Hub."""

import glob
import json
import os
import re
from pathlib import Path
from typing import Any

from jaxq.support.extras import require

CONFIG_FILE = "config.json"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class ModelFiles:
    """`folder` holds the files. For a hub model it holds those that `fetch` was asked for."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"source is a {type(source).__name__}; pass a hub id or a folder")
        self.folder = Path(source).expanduser()
        self._hub_id: str | None = None
        self._commit: str | None = None
        if self.folder.is_file():
            raise NotADirectoryError(
                f"source '{source}' is a file; pass the folder that holds config.json and the "
                "safetensors weights"
            )
        if source and self.folder.is_dir():
            return
        if not (isinstance(source, str) and _HUB_ID.fullmatch(source)):
            raise FileNotFoundError(
                f"source '{source}' is not a folder; pass a model's folder, or a hub id as a "
                "string such as 'HuggingFaceTB/SmolLM2-135M-Instruct'"
            )
        self._hub_id = source

    def fetch(self, *names: str) -> None:
        """Downloads those of the named files that the hub has. A local folder needs nothing."""
        if self._hub_id is None:
            return
        hub = require("huggingface_hub", "files")
        patterns = [glob.escape(name) for name in names]
        try:
            folder = hub.snapshot_download(
                self._hub_id, revision=self._commit, allow_patterns=patterns
            )
        except OSError as error:
            raise OSError(
                f"source '{self._hub_id}' is not a folder, and downloading it from the hub failed; "
                f"check the name, the connection and your access to the model. Cause: {error}"
            ) from error
        self.folder = Path(folder)
        # A snapshot is named after its commit. Pinning it keeps all the files of one version.
        self._commit = self.folder.name


def existing(path: Path) -> Path:
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} is missing; check the name, and that config.json and every shard that an "
            "index lists are in the model's folder"
        )
    return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(existing(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}); fix or replace it") from error
    if not isinstance(fields, dict):
        raise ValueError(f"{path} does not hold a JSON object; fix or replace it")
    return fields
