"""The environment variables, which are the only channel that stock mlx-lm tools leave us."""

import math
import os

import mlx.core as mx

from mlx_hyds.errors import InputError

GIB = 2**30
MAX_DRAFTS = 7  # from a drafter, or at a fixed depth
NO_TENSOR_UNITS = "no-tensor-units"


def _read(name: str) -> str:
    return os.environ.get(name, "").strip().lower() or "auto"


def home() -> str | None:
    """The folder that the user has chosen for models and caches, as typed."""
    return os.environ.get("MLX_HYDS_HOME", "").strip() or None


def enabled() -> bool:
    """False if both model types are to be left to mlx-lm."""
    return _read("MLX_HYDS") != "off"


def kernel_mode() -> str:
    """`auto` checks each kernel at first use, `on` trusts them, and `off` is plain MLX.

    `no-tensor-units` is `auto` without the variants that use those.
    """
    mode = _read("MLX_HYDS_KERNELS")
    if mode not in ("auto", NO_TENSOR_UNITS, "on", "off"):
        raise InputError(
            f"MLX_HYDS_KERNELS must be auto, {NO_TENSOR_UNITS}, on or off, not {mode!r}"
        )
    return mode


def draft_depth() -> int | None:
    """Draft tokens per round, or None to choose from what is measured."""
    depth = _read("MLX_HYDS_DRAFT")
    if depth == "auto":
        return None
    if depth not in map(str, range(MAX_DRAFTS + 1)):
        raise InputError(f"MLX_HYDS_DRAFT must be auto or 0 to {MAX_DRAFTS} tokens, not {depth!r}")
    return int(depth)


def installed_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def working_set() -> int:
    """The bytes that Metal recommends at most, or without Metal all of RAM."""
    return int(mx.device_info().get("max_recommended_working_set_size", installed_memory()))


def memory_limit() -> int:
    """The bytes that this process stays within."""
    text = _read("MLX_HYDS_MEMORY_GB")
    if text == "auto":
        return working_set()
    try:
        gib = float(text)
    except ValueError:
        gib = math.nan
    if not 0 < gib < math.inf:
        raise InputError(f"MLX_HYDS_MEMORY_GB must be a positive number of GiB, not {text!r}")
    return int(gib * GIB)
