"""Checks what can differ from one installation to the next: hook, macOS, kernels, tracing."""

import platform
import shlex
import site
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

from mlx_hyds import settings
from mlx_hyds.model_types import MODEL_TYPES
from mlx_hyds.models.network import Network
from mlx_hyds.models.tracing import BUILDS_BEFORE_TRACING, TracingWarning
from mlx_hyds.ops.runtime import strikes, verdicts
from mlx_hyds.ops.runtime.checker import Undecided
from mlx_hyds.ops.runtime.dispatch import Op, forget_verdicts, kernel_mode, plain
from mlx_hyds.ops.runtime.launcher import Launcher
from mlx_hyds.plugin.load import load_lazily
from mlx_hyds.plugin.register import hook_active, register
from mlx_hyds.tools.synthetic import CONFIGS, runnable_model, synthetic_model
from mlx_hyds.tuning.self_check import launchers_of

MIN_MACOS = 15  # MLX installs on 14, but wires no memory there
_REPORT = "Update macOS, mlx and mlx_hyds; if it still fails, report this output."


class Finding(NamedTuple):
    subject: str
    healthy: bool
    summary: str
    advice: str = ""


def examine(folder: Path | None = None) -> Iterator[Finding]:
    """With a `folder`, checks that model's kernels. Without, those of all three releases."""
    register()
    yield hook()
    if version := platform.mac_ver()[0]:
        yield macos(version)
    yield metal()
    if not mx.metal.is_available():
        return
    if folder is None:
        yield from kernels({name: synthetic_model(name, drafts=True) for name in CONFIGS})
        if kernel_mode() == "auto":
            yield tracing(runnable_model("flash"))
    elif settings.enabled():
        with plain():  # or loading would start a check of its own
            model = load_lazily(folder)
        yield from kernels({folder.name: model})


def hook() -> Finding:
    if not settings.enabled():
        advice = "Unset it to run DeepSeek-V4 and Hy4 with mlx_hyds."
        return Finding("hook", False, "turned off by MLX_HYDS=off", advice)
    if not hook_active():
        packages = site.getsitepackages()[0]
        advice = (
            "Install as the README says: Python skips hooks under `pip install --target`. If macOS "
            f"has hidden the hook, run: chflags nohidden {shlex.quote(packages)}/mlx_hyds.*\n"
            "Until then, `import mlx_hyds` in your own program has the same effect."
        )
        return Finding(
            "hook", False, "Python did not run it, so stock tools lack our models", advice
        )
    return Finding("hook", True, "active: stock mlx-lm loads " + ", ".join(MODEL_TYPES))


def macos(version: str) -> Finding:
    if int(version.partition(".")[0]) >= MIN_MACOS:
        return Finding("macOS", True, f"{version}, which can keep a model wired in memory")
    advice = f"Update to macOS {MIN_MACOS} or later. Until then, a large model may run far slower."
    return Finding("macOS", False, f"{version} cannot keep a model wired in memory", advice)


def metal() -> Finding:
    if not mx.metal.is_available():
        return Finding("metal", True, "not on this machine, so every op runs in plain MLX")
    advice = {
        "on": "MLX_HYDS_KERNELS=on skips the self-check: unset it to be safe from a bad kernel.",
        "off": "The kernels are turned off: unset MLX_HYDS_KERNELS to use them.",
    }
    return Finding("metal", True, verdicts.machine(), advice.get(settings.kernel_mode(), ""))


def kernels(networks: Mapping[str, Network]) -> Iterator[Finding]:
    """Checks every variant afresh, one op after another, and replaces the stored verdicts.

    An op whose kernel has hung or killed a process goes last, since it may do so again.
    """
    groups = defaultdict(list)
    for model, network in networks.items():
        for op, launcher in launchers_of(network):
            groups[f"{model} {op.name}", op].append(launcher)
    deadly = [
        (subject, op)
        for (subject, op), launchers in groups.items()
        if any(op.checker.verdict(each).startswith(strikes.BANNED) for each in launchers)
    ]
    for subject, op in sorted(groups, key=deadly.__contains__):
        if (subject, op) in deadly:
            yield Finding(subject, True, f"trying again, though {strikes.BANNED}")
        yield _checked(subject, op, groups[subject, op])
        mx.clear_cache()  # examples of real width would add up on a small Mac
    forget_verdicts()


def _checked(subject: str, op: Op, launchers: list[Launcher]) -> Finding:
    failed = [(x, verdict) for x in launchers if (verdict := op.check(x)) != verdicts.PASSED]
    if doubts := [verdict for _, verdict in failed if isinstance(verdict, Undecided)]:
        summary = f"{len(doubts)} of {len(launchers)} could not be checked: {doubts[0]}"
        return Finding(subject, False, summary, "Close other programs that use the GPU, and retry.")
    if faults := [verdict for launcher, verdict in failed if not launcher.variant.optional]:
        advice = (
            "Results stay right, but slower: another variant or plain MLX runs instead, unless "
            f"MLX_HYDS_KERNELS is on. {_REPORT}"
        )
        summary = f"{len(faults)} of {len(launchers)} failed: {faults[0]}"
        return Finding(subject, False, summary, advice)
    lacking = "; ".join(sorted({launcher.variant.name for launcher, _ in failed}))
    note = lacking and f"This Mac cannot run the optional variants {lacking}."
    return Finding(subject, True, f"{len(launchers) - len(failed)} passed", note)


def tracing(network: Network) -> Finding:
    """Decodes until a step has been traced, which compares it with an untraced one."""
    cache, token = network.new_cache(), mx.ones((1, 1), mx.uint32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TracingWarning)
        for _ in range(4 * BUILDS_BEFORE_TRACING):
            mx.eval(Network.__call__(network, token, cache))
    if network.replays is not None and any(network.replays.verdicts.values()):
        return Finding("tracing", True, "a traced step agrees with an untraced one")
    reasons = (str(each.message) for each in caught if each.category is TracingWarning)
    return Finding("tracing", False, next(reasons, "no step was traced"), _REPORT)
