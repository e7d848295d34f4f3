"""Checks an installed jaxq that has no extras. Run it with `python -I`."""

import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import jaxq
from jaxq import llm

CHECKOUT = Path(__file__).resolve().parent.parent


def files_in(package: Path) -> set[Path]:
    files = (path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(package) for path in files}


def error_of(feature: Callable[[], object]) -> str:
    try:
        feature()
    except ModuleNotFoundError as error:
        return str(error)
    return "it ran"


installed = Path(jaxq.__file__).resolve().parent
assert installed != CHECKOUT / "jaxq"
odd = files_in(installed) ^ files_in(CHECKOUT / "jaxq")
assert odd == {Path("cli/launcher.py")}, odd  # That one lies beside the package.

with tempfile.TemporaryDirectory() as folder:
    gguf, onnx = Path(folder, "model.gguf"), Path(folder, "model.onnx")
    gguf.write_bytes(b"GGUF" + bytes(20))
    onnx.touch()
    for extra, feature in [
        ("files", lambda: jaxq.save(f"{folder}/model.safetensors", {"step": 1})),
        ("files", lambda: jaxq.load(CHECKOUT / "tests/files/version_1.safetensors")),
        ("files", lambda: jaxq.load("owner/model")),
        ("files", lambda: jaxq.load(gguf)),
        ("files", lambda: jaxq.export.to_gguf(gguf, {})),
        ("onnx", lambda: jaxq.load(onnx)),
        ("onnx", lambda: jaxq.export.to_onnx(f"{folder}/out.onnx", {}, model=onnx)),
        ("llm", lambda: llm.load("owner/model")),
    ]:
        assert f"jaxq[{extra}]" in (error := error_of(feature)), (extra, error)

command = subprocess.run(["jaxq", "--help"], capture_output=True, text=True)
assert (command.returncode, "jaxq[llm]" in command.stderr) == (1, True), command
