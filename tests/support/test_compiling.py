"""`wide_jit` knows when it is the outermost `jit`."""

import runpy

import jax
from jax.extend.core import get_opaque_trace_state

from jaxq.support import compiling


def test_an_import_inside_a_traced_function_does_not_take_that_trace_for_none():
    imported = {}
    jax.eval_shape(lambda: imported.update(runpy.run_path(compiling.__file__)))
    assert imported["_UNTRACED"] == get_opaque_trace_state()
