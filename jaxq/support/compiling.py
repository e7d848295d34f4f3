"""`jax.jit`, with the CPU's widest vectors where the program is ours."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

# XLA stops at 256 bits by default. A CPU without AVX-512, and any other platform, ignores this.
WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}
# For a program that runs beside others, which keep the other cores busy.
ONE_THREAD = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}

with jax.core.eval_context():  # The import may happen inside a traced function.
    _UNTRACED = get_opaque_trace_state()


def wide_jit(
    function: Callable[..., Any], one_thread: bool = False, **options: Any
) -> Callable[..., Any]:
    """Inside a transformation, JAX refuses compiler options, so they are left out there."""
    nested = jax.jit(function, **options)
    wishes = WIDE_VECTORS | (ONE_THREAD if one_thread else {})
    outermost = jax.jit(function, compiler_options=wishes, **options)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return (outermost if get_opaque_trace_state() == _UNTRACED else nested)(*args)

    return call
