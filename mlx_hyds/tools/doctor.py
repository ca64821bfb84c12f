"""Checks what can differ from one installation to the next: the hook, and the Metal kernels."""

import site
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
from mlx_lm import utils

from mlx_hyds import settings
from mlx_hyds.models.network import Network
from mlx_hyds.models.self_check import launchers_of
from mlx_hyds.ops.runtime import verdicts
from mlx_hyds.ops.runtime.dispatch import forget_verdicts, plain
from mlx_hyds.plugin.register import MODEL_TYPES, hook_active, register
from mlx_hyds.tools.synthetic import CONFIGS, synthetic_model


class Finding(NamedTuple):
    subject: str
    healthy: bool
    summary: str
    advice: str = ""


def examine(folder: Path | None = None) -> Iterator[Finding]:
    """With a `folder`, checks that model's kernels. Without, those of all three releases."""
    register()
    yield hook()
    yield metal()
    if not mx.metal.is_available():
        return
    if folder is None:
        for name in CONFIGS:
            yield from kernels(name, synthetic_model(name))
    elif settings.enabled():
        with plain():  # or loading would start a check of its own
            model, _ = utils.load_model(folder, lazy=True)
        yield from kernels(folder.name, model)


def hook() -> Finding:
    if not settings.enabled():
        advice = "Unset it to run DeepSeek-V4 and Hy4 with mlx_hyds."
        return Finding("hook", False, "turned off by MLX_HYDS=off", advice)
    if not hook_active():
        packages = site.getsitepackages()[0]
        advice = (
            "Install with plain `pip install`, since Python skips hooks under --target. If macOS "
            f"has hidden the hook, run: chflags nohidden '{packages}'/mlx_hyds.*\n"
            "Until then, `import mlx_hyds` in your own program has the same effect."
        )
        return Finding(
            "hook", False, "Python did not run it, so stock tools lack our models", advice
        )
    return Finding("hook", True, "active: stock mlx-lm loads " + " and ".join(MODEL_TYPES))


def metal() -> Finding:
    if not mx.metal.is_available():
        return Finding("metal", True, "not on this machine, so every op runs in plain MLX")
    advice = {
        "on": "MLX_HYDS_KERNELS=on skips the self-check: unset it to be safe from a bad kernel.",
        "off": "The kernels are turned off: unset MLX_HYDS_KERNELS to use them.",
    }
    return Finding("metal", True, verdicts.machine(), advice.get(settings.kernel_mode(), ""))


def kernels(model: str, network: Network) -> Iterator[Finding]:
    """Checks afresh, one op after another, and replaces the stored verdicts."""
    by_op = defaultdict(list)
    for op, launcher in launchers_of(network):
        by_op[op].append(launcher)
    for op, launchers in by_op.items():
        subject = f"{model} {op.name}"
        faults = [verdict for verdict in map(op.check, launchers) if verdict != verdicts.PASSED]
        if faults:
            advice = (
                "Results stay right, but slower: plain MLX runs instead, unless MLX_HYDS_KERNELS "
                "is on. Update macOS, mlx and mlx_hyds; if it still fails, report this output."
            )
            summary = f"{len(faults)} of {len(launchers)} failed: {faults[0]}"
            yield Finding(subject, False, summary, advice)
        else:
            slower = op.name in verdicts.slower_ops()
            note = "Not in use: `mlx_hyds bench` found plain MLX faster here." if slower else ""
            yield Finding(subject, True, f"{len(launchers)} passed", note)
    forget_verdicts()
