"""The converter's memory and time on layers of real width, beside `cp` and mlx-vlm's converter.

    python -m benchmarks.conversion SCRATCH [--peer PYTHON_WITH_MLX_VLM] [--only time|memory]

SCRATCH needs 35 GB. Every run is a new process that starts with nothing of the source in the page
cache (on Linux) and ends when its output is on the disk.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from devtools.release_writer import write_release
from devtools.releases import RELEASES
from devtools.stand_ins import write_chat_files
from mlx_hyds.checkpoint.files import LocalFiles
from mlx_hyds.checkpoint.formats import raw_bytes
from mlx_hyds.checkpoint.reader import Checkpoint
from mlx_hyds.models import build, read_config

# Release, layers, experts and flags. Hy4's layers after the first each have a 12.9 GB tensor.
MEMORY_CASES = [
    ("flash", 1, 256, []),
    ("flash", 6, 256, []),
    ("hy4", 2, 32, []),
    ("hy4", 2, 256, []),
    ("hy4", 2, 32, ["-q"]),
    ("hy4", 3, 256, ["-q"]),
    ("hy4-fp8", 2, 32, ["-q"]),
]


def hollow_release(folder: Path, name: str, layers: int, experts: int = 256) -> Path:
    config, layout, _ = RELEASES[name]
    config = config | {"num_hidden_layers": layers, "n_routed_experts": experts}
    if "compress_ratios" in config:
        config["compress_ratios"] = config["compress_ratios"][:layers]
    weights = dict(tree_flatten(build(read_config(config)).parameters()))
    write_release(folder, config, weights, layout, hollow=True)
    write_chat_files(folder, config["model_type"])
    return folder


def fill(folder: Path) -> None:
    """Replace the holes with random finite numbers, so that reading takes what it really takes."""
    size = 2**24
    codes = np.random.default_rng(0).integers(0, 256, size, np.uint8) & 0xB7
    patterns = dict.fromkeys((mx.int8, mx.uint8, mx.uint32), codes)
    patterns |= dict.fromkeys((mx.int32, mx.int64), np.zeros(size, np.uint8))  # hash tables
    for dtype in (mx.bfloat16, mx.float32):
        patterns[dtype] = raw_bytes(0.02 * mx.random.normal((size // dtype.size,), dtype))
    for tensor in Checkpoint(LocalFiles(folder)).tensors.values():
        with open(folder / tensor.file, "r+b") as stream:
            stream.seek(tensor.offset)
            for start in range(0, tensor.nbytes, size):
                stream.write(patterns[tensor.dtype][: tensor.nbytes - start].data)


def flush(folder: Path) -> None:
    """Write a folder's files out, and drop them from the page cache."""
    for path in filter(Path.is_file, folder.iterdir()):
        with open(path, "rb") as stream:
            os.fsync(stream.fileno())
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(command: list, source: Path, out: Path) -> tuple[float, float]:
    """Seconds, and the peak of resident memory in GB."""
    flush(source)
    os.sync()  # or this run would pay for deleting the last one's output
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read()}")
    out.mkdir(exist_ok=True)  # a dry run makes none
    flush(out)
    seconds = time.perf_counter() - start
    shutil.rmtree(out)
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def converter(python: str, package: str, source: Path, out: Path) -> list:
    return [python, "-m", package, "convert", "--hf-path", source, "--mlx-path", out]


def gigabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 1e9


def compare_time(scratch: Path, layers: int, rounds: int, peer: str | None) -> None:
    source, out = hollow_release(scratch / "flash", "flash", layers), scratch / "out"
    fill(source)
    # GNU cp would share the blocks instead of copying them, where the file system can.
    real_copy = [] if sys.platform == "darwin" else ["--reflink=never"]
    commands = {
        "cp": ["cp", "-R", *real_copy, source, out],
        "mlx_hyds": converter(sys.executable, "mlx_hyds", source, out),
        "plan only": [*converter(sys.executable, "mlx_hyds", source, out), "--dry-run"],
        **({"mlx-vlm": converter(peer, "mlx_vlm", source, out)} if peer else {}),
    }
    results: dict[str, list] = {name: [] for name in commands}
    order = list(commands)
    for _ in range(rounds):
        for name in order:
            results[name].append(measure(commands[name], source, out))
        order.reverse()  # a run is slowed by the one before it
    print(f"Lossless, {layers} layers of Flash with random bytes, {gigabytes(source):.1f} GB")
    copying = statistics.median(seconds for seconds, _ in results["cp"])
    for name, runs in results.items():
        times, peaks = zip(*runs, strict=True)
        median, each = statistics.median(times), " ".join(f"{seconds:.1f}" for seconds in times)
        peak = "" if name == "cp" else f"  peak {max(peaks):.2f} GB"
        print(f"  {name:9} median {median:.1f} s ({each})  {median / copying:.2f} x cp{peak}")
    shutil.rmtree(source)


def compare_memory(scratch: Path) -> None:
    print("Peak resident memory, from sparse sources")
    for name, layers, experts, flags in MEMORY_CASES:
        source, out = hollow_release(scratch / name, name, layers, experts), scratch / "out"
        _, peak = measure(
            [*converter(sys.executable, "mlx_hyds", source, out), *flags], source, out
        )
        case = f"{name}, {layers} layers, {experts} experts, {' '.join(flags) or 'lossless'}"
        print(f"  {case:44} source {gigabytes(source):4.1f} GB  peak {peak:.2f} GB", flush=True)
        shutil.rmtree(source)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--peer", help="a Python that has mlx-vlm")
    parser.add_argument("--only", choices=["time", "memory"])
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=6)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        if args.only != "time":
            compare_memory(Path(scratch))
        if args.only != "memory":
            compare_time(Path(scratch), args.layers, args.rounds, args.peer)


if __name__ == "__main__":
    main()
