"""ONNX Runtime's MatMulNBits."""

import functools
from types import ModuleType
from typing import Any

import numpy as np
from timing import THREADS, Calls, copies_needed

from peers import DISTINCT_COLUMNS, aligned, repeated


@functools.cache
def _runtime() -> ModuleType:
    """Sets up one thread pool and one arena for every model.

    With their own, idle models would spin against the working one, and each hold its scratch.
    """
    import onnxruntime as ort

    ort.set_global_thread_pool_sizes(THREADS, 1)
    arena = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = ort.OrtMemoryInfo("Cpu", arena, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))
    return ort


def version() -> str:
    return f"ONNX Runtime {_runtime().__version__}"


def _model(constants: dict[str, np.ndarray], **attributes: int) -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    inputs = ["x", *constants]
    graph = helper.make_graph(
        [helper.make_node("MatMulNBits", inputs, ["y"], domain="com.microsoft", **attributes)],
        "product",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["M", attributes["K"]])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["M", attributes["N"]])],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


class MatMulNBits:
    """A `peers.Product` of float32 `w[K, N]` at 2, 4 or 8 bits, with float or int8 activations."""

    def __init__(self, w: np.ndarray, bits: int, group_size: int, int8: bool) -> None:
        ort, (depth, self._columns) = _runtime(), w.shape
        lines = np.pad(w[:, :DISTINCT_COLUMNS].T, [(0, 0), (0, -depth % group_size)])
        groups, zero = lines.reshape(len(lines), -1, group_size), 1 << bits - 1
        scales = np.abs(groups).max(-1, keepdims=True) / np.float32(zero - 0.5)
        codes = np.clip(np.rint(groups / np.where(scales, scales, 1)), -zero, zero - 1)
        self._lines = (codes * scales).reshape(lines.shape)[:, :depth]

        fields, each = (codes + zero).astype(np.uint8, order="C"), 8 // bits
        packed = sum(fields[..., index::each] << bits * index for index in range(each))
        constants = {
            "codes": repeated(packed, self._columns),
            "scales": repeated(scales[..., 0], self._columns),
        }
        self.nbytes = sum(constant.nbytes for constant in constants.values())
        sizes = {"K": depth, "N": self._columns, "bits": bits, "block_size": group_size}
        model = _model(constants, accuracy_level=4 if int8 else 1, **sizes)
        options = ort.SessionOptions()
        options.use_per_session_threads = False
        options.add_session_config_entry("session.use_env_allocators", "1")
        self._copies = [
            ort.InferenceSession(model, options, ["CPUExecutionProvider"])
            for _ in range(copies_needed(self.nbytes))
        ]
        for call in self.calls(np.zeros((1, depth), np.float32)):
            call()  # A model's first run is slower.

    def weights(self, columns: np.ndarray) -> np.ndarray:
        return self._lines[columns % DISTINCT_COLUMNS].T

    def calls(self, x: np.ndarray) -> Calls:
        source, out = aligned(x.shape), aligned((len(x), self._columns))
        source[:] = x

        def run(copy: Any, binding: Any, kept: np.ndarray) -> np.ndarray:
            copy.run_with_iobinding(binding)
            return out

        # Bound buffers spare each call the conversion of its input and a fresh output.
        calls = []
        for copy in self._copies:
            binding = copy.io_binding()
            binding.bind_input("x", "cpu", 0, np.float32, source.shape, source.ctypes.data)
            binding.bind_output("y", "cpu", 0, np.float32, out.shape, out.ctypes.data)
            calls.append(functools.partial(run, copy, binding, source))
        return calls
