"""Times `jaxq.load` from the page cache, on generated checkpoints, and gives its peak memory.

    python benchmarks/files.py [--gigabytes 4]

Each load runs in a fresh process, so its time includes compilation. Peak memory needs Linux.
"""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path

import gguf
import jax
import numpy as np

import jaxq

SHAPE = (4096, 4096)


def write_own(path: Path, size: float, format: str) -> None:
    q = jaxq.quantize(jax.random.normal(jax.random.key(0), SHAPE), format)
    # New objects over the same arrays are not taken for tied weights, and need no memory.
    jaxq.save(path, [jax.tree.map(lambda leaf: leaf, q) for _ in range(int(size / q.nbytes) + 1)])


def write_gguf(path: Path, size: float, name: str) -> None:
    kind = gguf.GGMLQuantizationType[name]
    shape = gguf.quant_shape_to_byte_shape(SHAPE, kind)
    data = np.random.default_rng(0).integers(64, size=shape, dtype=np.uint8)  # Finite as scales.
    writer = gguf.GGUFWriter(path, "llama")
    for index in range(int(size / data.nbytes) + 1):
        writer.add_tensor(f"w{index}", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def peak_bytes() -> int:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def measure(path: Path) -> None:
    jax.block_until_ready(jax.numpy.zeros(1) + 1)
    before, start = peak_bytes(), time.perf_counter()
    jax.block_until_ready(jaxq.load(path))
    seconds, size = time.perf_counter() - start, path.stat().st_size
    print(
        f"{path.name:20}{size / 1e9:5.2f} GB {size / seconds / 1e9:5.2f} GB/s"
        f"   peak memory {(peak_bytes() - before) / size:.2f} of the file"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1)
    size = parser.parse_args().gigabytes * 1e9
    for name in ("int4.safetensors", "int8.safetensors", "Q4_0.gguf", "Q4_K.gguf", "Q6_K.gguf"):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, name)
            (write_gguf if path.suffix == ".gguf" else write_own)(path, size, path.stem)
            process = multiprocessing.get_context("spawn").Process(target=measure, args=[path])
            process.start()
            process.join()


if __name__ == "__main__":
    main()
