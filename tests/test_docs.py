"""The Python blocks of the README and of each page in docs/ run, in order."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def pages_with_code():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
        marks = [pytest.mark.real_model] if any("llm.load" in block for block in blocks) else []
        if blocks:
            yield pytest.param(blocks, id=page.name, marks=marks)


@pytest.mark.parametrize("blocks", list(pages_with_code()))
def test_examples_run(blocks):
    namespace = {}
    for block in blocks:
        if flax := re.match(r"from flax import (\w+)", block):  # It lags behind the newest JAX.
            pytest.importorskip(f"flax.{flax[1]}", exc_type=ImportError)
        exec(block, namespace)
    assert {"jaxq", "llm"} & namespace.keys(), "an example should show its imports"
