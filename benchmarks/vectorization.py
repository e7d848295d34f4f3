"""Reads the machine code that XLA dumps for the one-row kernels. Needs `objdump` and x86-64."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

_COMPILE = """
import jax, jaxq
w, x = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(4096, 11008), (1, 4096)])
q = jax.eval_shape(lambda w: jaxq.quantize(w, "int4"), w)
jax.jit(lambda x, q: jaxq.dot(x, q, activations={!r})).lower(x, q).compile()
"""
_VECTOR_MULTIPLY = re.compile(r"\s(vfmadd\d+ps|vmulps|vpmull[wd])\s.*%([yz]mm)")
_SCALAR_MULTIPLY = re.compile(r"\s(vfmadd\d+ss|vmulss)\s")


def count_multiplies(activations: str | None) -> tuple[int, int, str]:
    """The main loop's vector and scalar multiplies, and the commonest vector instruction."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "XLA_FLAGS": f"--xla_dump_to={folder}"}
        subprocess.run(
            [sys.executable, "-c", _COMPILE.format(activations)], env=environment, check=True
        )
        listings = [
            subprocess.run(
                ["objdump", "-d", path], capture_output=True, text=True, check=True
            ).stdout
            for path in Path(folder).glob("*.o")
        ]
    loops = [(_VECTOR_MULTIPLY.findall(text), _SCALAR_MULTIPLY.findall(text)) for text in listings]
    wanted = "vpmull" if activations else "vfmadd"
    vector, scalar = max(loops, key=lambda loop: sum(wanted in name for name, _ in loop[0]))
    commonest = " on ".join(max(set(vector), key=vector.count)) if vector else "none"
    return len(vector), len(scalar), commonest
