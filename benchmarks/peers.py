"""Other libraries' int4 products. Each raises ImportError if its library cannot be loaded."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from timing import THREADS, Calls, copies_needed

import jaxq


def qwix(x: jax.Array, w: jax.Array, group_size: int) -> Calls:
    import qwix

    quantized = qwix.quantize(w, jnp.int4, channelwise_axes=[1], tiled_axes={0: group_size})
    dot = jax.jit(qwix.dot)
    copies = (jax.tree.map(jnp.copy, quantized) for _ in range(copies_needed(w.size // 2)))
    return [functools.partial(dot, x, copy) for copy in copies]


def onnxruntime(x: jax.Array, q: jaxq.QuantizedTensor) -> Calls:
    """MatMulNBits with float activations, on the very codes and scales of `q`."""
    import onnxruntime as ort
    from onnx import TensorProto, helper, numpy_helper

    depth, columns = q.shape
    codes = np.asarray(jaxq.pack(q.codes.T, "int4", offset_binary=True))
    constants = {
        "codes": codes.reshape(columns, -1, q.group_size // 2),
        "scales": np.asarray(q.scale.T, np.float32).ravel(),
    }
    sizes = {"K": depth, "N": columns, "bits": 4, "block_size": q.group_size, "accuracy_level": 1}
    graph = helper.make_graph(
        [
            helper.make_node(
                "MatMulNBits", ["x", *constants], ["y"], domain="com.microsoft", **sizes
            )
        ],
        "product",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, (len(x), columns))],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()

    _share_one_thread_pool()
    options = ort.SessionOptions()
    options.use_per_session_threads = False
    sessions = [ort.InferenceSession(model, options) for _ in range(copies_needed(q.nbytes))]
    inputs = {"x": np.asarray(x)}
    return [lambda session=session: session.run(None, inputs)[0] for session in sessions]


@functools.cache
def _share_one_thread_pool() -> None:
    """With a pool each, the idle sessions would spin against the working one."""
    import onnxruntime as ort

    ort.set_global_thread_pool_sizes(THREADS, 1)
