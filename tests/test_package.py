"""What `import jaxq` does, and what the package shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jaxq

ROOT = Path(__file__).parent.parent

NEW_MODULES = """
import sys
import jax
before = set(sys.modules)
import jaxq, jaxq.cli, jaxq.llm
print(*set(sys.modules) - before)
"""


def test_import_starts_no_back_end_and_needs_only_jax():
    environment = os.environ | {"JAX_PLATFORMS": "none"}  # Starting a back end would raise.
    command = [sys.executable, "-c", NEW_MODULES]
    modules = subprocess.check_output(command, cwd=ROOT, env=environment, text=True).split()
    packages = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names
    assert packages <= {"jaxq", "jax", "jaxlib", "numpy", "ml_dtypes"}
    assert "jax.experimental.pallas" not in modules, "Pallas is slow to import"


def test_the_reference_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert set(jaxq.__all__) <= set(re.findall(r"\.\. auto\w+:: (?:jaxq\.)?(\w+)", page))
    assert [name for name in jaxq.__all__ if not getattr(jaxq, name).__doc__] == []
