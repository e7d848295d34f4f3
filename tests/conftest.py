import os

import jax
import pytest

# The tests share a GPU between several processes.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 8)
if jax.default_backend() != "cpu":
    # For the floats that results are compared with. test_export.py shows that jaxq needs none.
    jax.config.update("jax_default_matmul_precision", "highest")

# These test which operations are issued, and not their machine code, which is slow to optimize.
ABOVE_THE_KERNELS = {
    "export",
    "algorithms",
    "calibration",
    "files",
    "llm",
    "models",
    "tracing",
    "test_docs",
    "test_lora",
    "test_sharding",
}


@pytest.fixture(autouse=True, scope="module")
def compilation(request):
    is_above = bool(ABOVE_THE_KERNELS & {request.path.parent.name, request.path.stem})
    is_large = request.node.get_closest_marker("real_model") is not None
    jax.config.update("jax_disable_most_optimizations", is_above and not is_large)
    yield
    jax.clear_caches()  # Thousands of live executables take gigabytes, and slow every later test.
