"""llama.cpp's quantizers and matmul, from the ggml that `llama-cpp-python` compiles for this CPU.

A `kind` is a ggml type's name, such as "Q4_0". ggml's matrices are `[N, K]`, in blocks along K.
"""

import ctypes as c
import functools
import importlib.metadata
import importlib.util
import itertools
import sys
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np
from timing import THREADS, Calls, copies_needed

from peers import DISTINCT_COLUMNS, Unsupported, aligned, repeated

_FLOAT32 = 0
_GRAPH_SIZE = 4


class _InitParams(c.Structure):
    _fields_ = (("size", c.c_size_t), ("buffer", c.c_void_p), ("no_alloc", c.c_bool))


class _Traits(c.Structure):
    _fields_ = (
        ("name", c.c_char_p),
        ("block_size", c.c_int64),
        ("interleave", c.c_int64),
        ("block_bytes", c.c_size_t),
        ("is_quantized", c.c_bool),
        ("to_float", c.CFUNCTYPE(None, c.c_void_p, c.c_void_p, c.c_int64)),
    )


_POINTER, _INT, _LONG, _SIZE = c.c_void_p, c.c_int, c.c_int64, c.c_size_t
# The result's type, then the arguments'.
_SIGNATURES = {
    "backend_alloc_ctx_tensors_from_buft": (_POINTER, _POINTER, _POINTER),
    "backend_buffer_free": (None, _POINTER),
    "backend_buft_name": (c.c_char_p, _POINTER),
    "backend_cpu_buffer_from_ptr": (_POINTER, _POINTER, _SIZE),
    "backend_cpu_buffer_type": (_POINTER,),
    "backend_cpu_init": (_POINTER,),
    "backend_cpu_reg": (_POINTER,),
    "backend_cpu_set_n_threads": (None, _POINTER, _INT),
    "backend_cpu_set_threadpool": (None, _POINTER, _POINTER),
    "backend_get_device": (_POINTER, _POINTER),
    "backend_graph_compute": (_INT, _POINTER, _POINTER),
    "backend_reg_get_proc_address": (_POINTER, _POINTER, c.c_char_p),
    "backend_supports_op": (c.c_bool, _POINTER, _POINTER),
    "backend_tensor_alloc": (_INT, _POINTER, _POINTER, _POINTER),
    "backend_tensor_set": (None, _POINTER, _POINTER, _SIZE, _SIZE),
    "build_forward_expand": (None, _POINTER, _POINTER),
    "free": (None, _POINTER),
    "get_type_traits": (c.POINTER(_Traits), _INT),
    "graph_overhead_custom": (_SIZE, _SIZE, c.c_bool),
    "init": (_POINTER, _InitParams),
    "log_set": (None, _POINTER, _POINTER),
    "mul_mat": (_POINTER, _POINTER, _POINTER, _POINTER),
    "new_graph_custom": (_POINTER, _POINTER, _SIZE, c.c_bool),
    "new_tensor_2d": (_POINTER, _POINTER, _INT, _LONG, _LONG),
    "quantize_chunk": (_SIZE, _INT, _POINTER, _POINTER, _LONG, _LONG, _LONG, _POINTER),
    "tensor_overhead": (_SIZE,),
    "threadpool_new": (_POINTER, _POINTER),
    "threadpool_params_init": (None, _POINTER, _INT),
}
# From `enum ggml_type`, whose numbers never change, as files hold them.
_TYPES = {
    "Q4_0": 2, "Q4_1": 3, "Q5_0": 6, "Q5_1": 7, "Q8_0": 8, "Q2_K": 10, "Q3_K": 11, "Q4_K": 12,
    "Q5_K": 13, "Q6_K": 14, "IQ4_NL": 20, "IQ4_XS": 23, "TQ1_0": 34, "TQ2_0": 35, "MXFP4": 39,
    "NVFP4": 40, "Q1_0": 41, "Q2_0": 42, "F8_E4M3": 43,
}  # fmt: skip


@c.CFUNCTYPE(None, _INT, c.c_char_p, _POINTER)
def _log(level: int, text: bytes, _: int) -> None:
    if level in (3, 4):  # Warnings and errors. ggml would also announce each copy that it repacks.
        sys.stderr.write(text.decode())


class _Library:
    """ggml's functions, without their `ggml_` prefix."""

    def __init__(self) -> None:
        package = importlib.util.find_spec("llama_cpp")
        if package is None:
            raise ImportError("llama-cpp-python is not installed")
        suffix = "dylib" if sys.platform == "darwin" else "so"
        try:
            # Its dependency, libggml-base, is searched too.
            self._handle = c.CDLL(Path(package.origin).parent / "lib" / f"libggml-cpu.{suffix}")
        except OSError as error:
            raise ImportError(str(error)) from error
        self.log_set(_log, None)

    def __getattr__(self, name: str) -> Callable:
        function = getattr(self._handle, f"ggml_{name}")
        function.restype, *function.argtypes = _SIGNATURES[name]
        setattr(self, name, function)
        return function


_library = functools.cache(_Library)


def version() -> str:
    _library()
    return f"llama-cpp-python {importlib.metadata.version('llama-cpp-python')}"


def _traits(kind: str) -> _Traits:
    return _library().get_type_traits(_TYPES[kind]).contents


def quantize(lines: np.ndarray, kind: str, out: np.ndarray | None = None) -> np.ndarray:
    """Float32 `[N, K]` to uint8 `[N, bytes]`, on one thread.

    The GIL is released, so threads can share out the lines and the matching parts of `out`.
    """
    lines, traits = np.ascontiguousarray(lines, np.float32), _traits(kind)
    count, depth = lines.shape
    if depth % traits.block_size:
        raise Unsupported(f"{kind} needs K to be a multiple of {traits.block_size}")
    shape = (count, depth // traits.block_size * traits.block_bytes)
    if out is None:
        out = np.empty(shape, np.uint8)
    if out.shape != shape or out.dtype != np.uint8 or not out.flags.c_contiguous:
        raise ValueError(f"out must be contiguous uint8 of shape {shape}")
    source, target = lines.ctypes.data, out.ctypes.data
    _library().quantize_chunk(_TYPES[kind], source, target, 0, count, depth, None)
    return out


def dequantize(data: np.ndarray, kind: str) -> np.ndarray:
    """The float32 `[N, K]` that `quantize`'s result stands for."""
    data, traits = np.ascontiguousarray(data), _traits(kind)
    out = np.empty((len(data), data.shape[1] // traits.block_bytes * traits.block_size), np.float32)
    traits.to_float(data.ctypes.data, out.ctypes.data, out.size)
    return out


@functools.cache
def _backend() -> int:
    """The CPU backend, with a pool that lasts: by default each product would start its own."""
    ggml = _library()
    backend, parameters = ggml.backend_cpu_init(), c.create_string_buffer(4096)
    ggml.threadpool_params_init(parameters, THREADS)
    ggml.backend_cpu_set_n_threads(backend, THREADS)
    ggml.backend_cpu_set_threadpool(backend, ggml.threadpool_new(parameters))
    return backend


def _buffer_types() -> list[int]:
    """Weight layouts in llama.cpp's order of preference: AMX, repacked and so on, then plain."""
    ggml = _library()
    address = ggml.backend_reg_get_proc_address(
        ggml.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts"
    )
    extra = c.CFUNCTYPE(c.POINTER(_POINTER), _POINTER)(address)(ggml.backend_get_device(_backend()))
    return [*itertools.takewhile(bool, extra), ggml.backend_cpu_buffer_type()]


class _Context:
    """Tensors, graphs and their memory, which are freed with this object."""

    def __init__(self, items: int) -> None:
        self.ggml = ggml = _library()
        each = ggml.tensor_overhead() + ggml.graph_overhead_custom(_GRAPH_SIZE, False)
        self.handle = ggml.init(_InitParams(items * each, None, True))
        weakref.finalize(self, ggml.free, self.handle)

    def matrix(self, type_id: int, lines: int, depth: int) -> int:
        return self.ggml.new_tensor_2d(self.handle, type_id, depth, lines)

    def allocate(self, buffer_type: int) -> None:
        self._own(self.ggml.backend_alloc_ctx_tensors_from_buft(self.handle, buffer_type))

    def place(self, tensors: list[int], array: np.ndarray) -> None:
        """Make each tensor a view of `array`."""
        buffer = self.ggml.backend_cpu_buffer_from_ptr(array.ctypes.data, array.nbytes)
        self._own(buffer, array)
        for tensor in tensors:
            self.ggml.backend_tensor_alloc(buffer, tensor, array.ctypes.data)

    def _own(self, buffer: int | None, *kept: object) -> None:
        if not buffer:
            raise MemoryError("ggml could not allocate a buffer")
        free = self.ggml.backend_buffer_free
        weakref.finalize(self, lambda *_: free(buffer), *kept)


def _best_buffer_type(kind: str, depth: int, columns: int) -> int:
    """Asks first, as filling a layout that lacks this type or shape crashes."""
    ggml = _library()
    for buffer_type in _buffer_types():
        trial = _Context(3)
        w = trial.matrix(_TYPES[kind], columns, depth)
        trial.allocate(buffer_type)
        product = ggml.mul_mat(trial.handle, w, trial.matrix(_FLOAT32, 512, depth))
        if ggml.backend_supports_op(_backend(), product):
            return buffer_type
    raise Unsupported(f"ggml has no product for {kind}")


class Matmul:
    """A `peers.Product` of float32 `w[K, N]`. Activations are int8, except for F8_E4M3."""

    def __init__(self, w: np.ndarray, kind: str) -> None:
        ggml, (depth, self._columns) = _library(), w.shape
        self._kind = kind
        self._data = repeated(quantize(w[:, :DISTINCT_COLUMNS].T, kind), self._columns)
        self.nbytes = self._data.nbytes
        buffer_type = _best_buffer_type(kind, depth, self._columns)
        self.layout = ggml.backend_buft_name(buffer_type).decode()
        count = copies_needed(self.nbytes)
        self._context = context = _Context(count)
        self._copies = [context.matrix(_TYPES[kind], self._columns, depth) for _ in range(count)]
        context.allocate(buffer_type)
        for copy in self._copies:
            ggml.backend_tensor_set(copy, self._data.ctypes.data, 0, self.nbytes)

    def weights(self, columns: np.ndarray) -> np.ndarray:
        return dequantize(self._data[columns], self._kind).T

    def calls(self, x: np.ndarray) -> Calls:
        ggml, backend, context = _library(), _backend(), _Context(1 + len(self._copies))
        source, out = aligned(x.shape), aligned((len(x), self._columns))
        source[:] = x
        activations = context.matrix(_FLOAT32, *x.shape)
        products = [ggml.mul_mat(context.handle, w, activations) for w in self._copies]
        context.place([activations], source)
        context.place(products, out)

        def run(graph: int, *kept: object) -> np.ndarray:
            if status := ggml.backend_graph_compute(backend, graph):
                raise RuntimeError(f"ggml failed with status {status}")
            return out

        graphs = [ggml.new_graph_custom(context.handle, _GRAPH_SIZE, False) for _ in products]
        for graph, product in zip(graphs, products, strict=True):
            ggml.build_forward_expand(graph, product)
        return [functools.partial(run, graph, context, self) for graph in graphs]
