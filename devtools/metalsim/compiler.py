"""Builds the runtime and kernels with the clang of the `ziglang` wheel, and caches them on disk."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import platform
import re
import subprocess
from collections.abc import Callable
from functools import cache
from pathlib import Path

import mlx.core as mx

from .errors import CompileError

_HERE = Path(__file__).parent
_MACHINE = platform.machine()
_TARGET = [
    f"--target={_MACHINE}-linux-gnu",
    *(["-march=x86-64-v3"] if _MACHINE == "x86_64" else []),  # for half conversions
    *["-nostdinc", "-fPIC", "-fno-exceptions", "-fno-rtti", "-fno-strict-aliasing"],
    "-Wno-everything",
]
_METAL = [
    *["-cl-std=clc++2021", "-cl-no-stdinc", "-cl-single-precision-constant", "-fdeclspec"],
    "-Xclang",
    "-cl-ext=-all,+cl_khr_fp16,+__opencl_c_generic_address_space,+__opencl_c_int64",
    *["-O1", "-fwrapv", "-fvisibility=hidden", "-ftrivial-auto-var-init=pattern"],
    *["-ferror-limit=8", "-fno-threadsafe-statics"],
    f"-I{_HERE / 'shim'}",
    f"-I{Path(mx.__file__).parent / 'include'}",
]
# Metal 3.1 is C++14. The shim needs C++17, and is precompiled without this.
_KERNEL = ["-Werror=pre-c++17-compat", "-Werror=pre-c++17-compat-pedantic"]
_UNDEFINED = "alignment,array-bounds,integer-divide-by-zero,return"
_CHECKS = [
    # The driver refuses to pair the thread sanitizer with the minimal runtime; clang itself can.
    *["-Xclang", f"-fsanitize=thread,{_UNDEFINED}", "-Xclang", "-fsanitize-minimal-runtime"],
    *["-mllvm", "-tsan-instrument-func-entry-exit=0"],
    *["-mllvm", "-tsan-instrument-read-before-write"],
    *["-mllvm", "-enable-tail-merge=false"],  # so that a fault points at its own line
]


@cache
def runtime_library() -> Path:
    def build(library: Path) -> None:
        source = _HERE / "runtime" / "scheduler.cpp"
        flags = ["-std=c++20", "-O2", "-fno-semantic-interposition", "-fno-math-errno"]
        _link(library, [*_TARGET, *flags, source], "-Bsymbolic")

    return _cached("runtime.so", build)


def kernel_library(cpp: str, checked: bool) -> Path:
    """One pass both type-checks `cpp` and compiles it."""

    def build(library: Path) -> None:
        _link(library, _kernel_flags(checked), runtime_library(), source=cpp)

    return _cached(f"{_digest(cpp.encode())}-{'checked' if checked else 'fast'}.so", build)


def library_with_lines(cpp: str) -> Path:
    """The checked library again, with a symbol `line_N_...` where each call on line N returns."""

    def build(library: Path) -> None:
        flags = [*_kernel_flags(True), "-gline-tables-only", "-S", "-o", "-"]
        labelled, line = [], "0"
        for n, text in enumerate(_zig("clang", *flags, source=cpp).splitlines()):
            labelled.append(text)
            if location := re.search(r"\.loc\s.*?<stdin>:([1-9]\d*)", text):
                line = location[1]
            elif re.match(r"\s+(callq?|bl)\s", text):
                labelled.append(f".globl line_{line}_{n}\nline_{line}_{n}:")
        flags = [*_TARGET, "-xassembler", "-"]
        _link(library, flags, runtime_library(), source="\n".join(labelled) + "\n")

    return _cached(f"{_digest(cpp.encode())}-lines.so", build)


@cache
def _kernel_flags(checked: bool) -> list[str | Path]:
    flags = [*_TARGET, *_METAL, *(_CHECKS if checked else [])]

    def build(header: Path) -> None:
        precompile = ["-Xclang", "-emit-pch", "-fpch-instantiate-templates", "-S"]
        _zig("clang", *flags, *precompile, "-xclcpp", _HERE / "shim" / "prelude.h", "-o", header)

    # The folder's name covers what the header holds, so file times need not match.
    header = _cached(f"prelude-{'checked' if checked else 'fast'}.pch", build)
    prelude: list[str | Path] = ["-include-pch", header, "-Xclang", "-fno-validate-pch"]
    return [*flags, *_KERNEL, *prelude, "-xclcpp", "-"]


def _link(library: Path, compile_flags: list, *link_flags: str | Path, source: str = "") -> None:
    unlinked = library.with_suffix(".o")
    _zig("clang", *compile_flags, "-c", "-o", unlinked, source=source)
    _zig("ld.lld", "-shared", "--threads=1", unlinked, *link_flags, "-o", library)
    unlinked.unlink()


def _zig(*arguments: str | Path, source: str = "") -> str:
    package = importlib.util.find_spec("ziglang")
    assert package and package.origin, "the simulator needs: pip install '.[test]'"
    command = [Path(package.origin).with_name("zig"), *arguments]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    if done.returncode:
        raise CompileError(done.stderr)
    return done.stdout


def _cached(name: str, build: Callable[[Path], None]) -> Path:
    """Build the file unless it exists. Other processes wait, and never see half of it."""
    path = _cache_folder() / name
    if not path.exists():
        with open(path.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                unfinished = path.with_suffix(".part")
                build(unfinished)
                unfinished.rename(path)
    return path


@cache
def _cache_folder() -> Path:
    """Named after everything but the kernel that goes into a build."""
    sources = [Path(__file__), *_HERE.glob("runtime/*"), *_HERE.glob("shim/**/*")]
    tools = f"{_HERE} {_MACHINE} {mx.__version__} {importlib.metadata.version('ziglang')}"
    contents = b"".join(path.read_bytes() for path in sorted(sources) if path.is_file())
    folder = _HERE / "__pycache__" / _digest(tools.encode() + contents)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
