"""Times `jaxq.load` from the page cache, on generated checkpoints, and gives its peak memory.

    python benchmarks/files.py [--gigabytes 4] [--side 4096] [KIND ...]

Each load runs in a fresh process, so its time includes compilation. Peak memory needs Linux.
"""

import argparse
import functools
import json
import multiprocessing
import tempfile
import time
from pathlib import Path

import gguf
import jax
import ml_dtypes
import numpy as np
import onnx
from safetensors.numpy import save_file

import jaxq

GROUP = 128


def noise(dtype: type, *shape: int) -> np.ndarray:
    """Bytes below 64, which are finite in every float type."""
    size = (*shape[:-1], shape[-1] * np.dtype(dtype).itemsize)
    return np.random.default_rng(0).integers(64, size=size, dtype=np.uint8).view(dtype)


def write_own(format: str, folder: Path, size: float, side: int) -> Path:
    q = jaxq.quantize(jax.random.normal(jax.random.key(0), (side, side)), format)
    # New objects over the same arrays are not taken for tied weights, and need no memory.
    copies = [jax.tree.map(lambda leaf: leaf, q) for _ in range(int(size / q.nbytes) + 1)]
    jaxq.save(folder / "model.safetensors", copies)
    return folder


def write_gguf(name: str, folder: Path, size: float, side: int) -> Path:
    kind = gguf.GGMLQuantizationType[name]
    data = noise(np.uint8, *gguf.quant_shape_to_byte_shape((side, side), kind))
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    for index in range(int(size / data.nbytes) + 1):
        writer.add_tensor(f"w{index}", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf"


def layer(kind: str, n: int) -> tuple[dict, dict[str, np.ndarray]]:
    """A config, and the arrays of one layer of `n` by `n`."""
    groups, settings = n // GROUP, {"bits": 4, "group_size": GROUP}
    by_group = {".qzeros": noise(np.int32, groups, n // 8), ".scales": noise(np.float16, groups, n)}
    scales = noise(np.float16, n, groups)
    if kind in ("gptq", "gptq-act-order"):
        order = np.arange(n) if kind == "gptq" else np.random.default_rng(0).permutation(n)
        arrays = {".qweight": noise(np.int32, n // 8, n), ".g_idx": np.int32(order // GROUP)}
        return {"quant_method": "gptq", **settings}, arrays | by_group
    if kind == "awq":
        return {"quant_method": kind, **settings}, {
            ".qweight": noise(np.int32, n, n // 8),
            **by_group,
        }
    if kind == "compressed-tensors":
        group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": GROUP}}
        config = {"quant_method": kind, "format": "pack-quantized", "config_groups": {"a": group}}
        arrays = {".weight_packed": noise(np.int32, n, n // 8), ".weight_shape": np.array([n, n])}
        return config, arrays | {".weight_scale": scales}
    if kind == "fp8":
        codes, scales = noise(ml_dtypes.float8_e4m3fn, n, n), noise(np.float32, groups, groups)
        return {"quant_method": kind}, {".weight": codes, ".weight_scale_inv": scales}
    if kind == "mxfp4":
        blocks, scales = noise(np.uint8, 1, n, n // 32, 16), noise(np.uint8, 1, n, n // 32)
        return {"quant_method": kind}, {"_blocks": blocks, "_scales": scales}
    if kind == "mlx":
        arrays = {".weight": noise(np.uint32, n, n // 8), ".scales": scales, ".biases": scales}
        return {"quant_method": kind, **settings}, arrays
    state = {"quant_type": "nf4", "blocksize": 64, "shape": [n, n]}
    state |= {"nested_blocksize": 256, "nested_offset": 1}
    return {"quant_method": "bitsandbytes"}, {
        ".weight": noise(np.uint8, n * n // 2),
        ".weight.absmax": noise(np.uint8, n * n // 64),
        ".weight.quant_map": np.float32(jaxq.get_format("nf4").values),
        ".weight.nested_absmax": np.ones(n * n // 64 // 256, np.float32),
        ".weight.nested_quant_map": np.ones(256, np.float32),
        ".weight.quant_state.bitsandbytes__nf4": np.frombuffer(json.dumps(state).encode(), "u1"),
    }


def write_folder(kind: str, folder: Path, size: float, side: int) -> Path:
    config, parts = layer(kind, side)
    count = int(size / sum(array.nbytes for array in parts.values())) + 1
    arrays = {f"w{index}{part}": array for index in range(count) for part, array in parts.items()}
    save_file(arrays, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


def write_onnx(folder: Path, size: float, side: int) -> Path:
    """MatMulNBits nodes, with external data."""
    groups, model = side // GROUP, onnx.ModelProto()
    parts = {"w": noise(np.uint8, side, groups, GROUP // 2), "s": noise(np.float32, side, groups)}
    sizes = {"K": side, "N": side, "bits": 4, "block_size": GROUP}
    for index in range(int(size / sum(array.nbytes for array in parts.values())) + 1):
        names = [f"{part}{index}" for part in parts]
        model.graph.node.append(onnx.helper.make_node("MatMulNBits", ["x", *names], [], **sizes))
        model.graph.initializer.extend(map(onnx.numpy_helper.from_array, parts.values(), names))
    onnx.save(model, folder / "model.onnx", save_as_external_data=True)
    return folder / "model.onnx"


FOLDERS = "gptq gptq-act-order awq compressed-tensors fp8 mxfp4 bitsandbytes mlx".split()  # noqa: SIM905
WRITERS = {
    **{kind: functools.partial(write_own, kind) for kind in ("int3", "int4", "int8")},
    **{kind: functools.partial(write_gguf, kind) for kind in ("Q4_0", "Q4_K", "Q6_K")},
    **{kind: functools.partial(write_folder, kind) for kind in FOLDERS},
    "onnx": write_onnx,
}


def peak_bytes() -> int:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def measure(kind: str, path: Path, size: int) -> None:
    jax.block_until_ready(jax.numpy.zeros(1) + 1)
    before, start = peak_bytes(), time.perf_counter()
    tensors = jax.tree.leaves(jax.block_until_ready(jaxq.load(path)))
    seconds, held = time.perf_counter() - start, sum(leaf.nbytes for leaf in tensors)
    print(
        f"{kind:20}{size / 1e9:5.2f} GB {size / seconds / 1e9:5.2f} GB/s   result {held / size:.2f}"
        f" of the file, peak {(peak_bytes() - before - held) / 1e6:.0f} MB above it"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help=", ".join(WRITERS))
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--side", type=int, default=4096, help="of each square matrix")
    options = parser.parse_args()
    for kind in options.kinds or WRITERS:
        with tempfile.TemporaryDirectory() as folder:
            path = WRITERS[kind](Path(folder), options.gigabytes * 1e9, options.side)
            size = sum(file.stat().st_size for file in Path(folder).iterdir())
            process = multiprocessing.get_context("spawn").Process(
                target=measure, args=[kind, path, size]
            )
            process.start()
            process.join()


if __name__ == "__main__":
    main()
