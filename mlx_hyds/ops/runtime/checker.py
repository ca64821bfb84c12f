"""The self-check: runs a launcher beside its op's definition, and keeps the verdict.

Metal compiles one pipeline for each `Signature` that a kernel is launched with. A launcher is
judged by its samples, and a pipeline that they do not reach by the first call that does.
"""

import hashlib
import re
from collections.abc import Callable, Iterable
from typing import Any

import mlx.core as mx

from mlx_hyds.ops.runtime import verdicts
from mlx_hyds.ops.runtime.agreement import arrays_in, disagreement
from mlx_hyds.ops.runtime.kernel import Kernel, Signature, gate
from mlx_hyds.ops.runtime.launcher import Launcher
from mlx_hyds.ops.runtime.samples import Sample

# What MLX says of a kernel that will fail again: Metal cannot build it, or macOS ended it because
# it hung or faulted. Any other error may only mean that memory was short.
_LASTING_ERROR = re.compile("Unable to build metal library|Caused GPU|Impacting Interactivity")


class UncheckedPipeline(Exception):
    """Stops a launch whose pipeline has never been compared with the definition."""


class Checker:
    """The verdicts on one op's launchers."""

    def __init__(self, name: str) -> None:
        self._op = name
        self._verdicts: dict[str, str] = {}  # by digest; not all of them get stored
        self._pipelines: set[tuple[str, Signature]] = set()  # those that have passed

    def verdict(self, launcher: Launcher) -> str:
        """`PASSED`, the reason for a failure, or nothing if it has not been checked."""
        if not self._verdicts.get(launcher.digest):
            self._verdicts[launcher.digest] = verdicts.read(self._name(launcher))
        return self._verdicts[launcher.digest]

    def rejected(self) -> list[str]:
        """The digests of the launchers that this process has found to have failed."""
        return [x for x, verdict in self._verdicts.items() if verdict not in ("", verdicts.PASSED)]

    def require_checked(self, kernel: Kernel, signature: Signature) -> None:
        """A `gate` that lets only those pipelines through that have passed."""
        if (pipeline := (kernel.digest, signature)) not in self._pipelines:
            if verdicts.read(_pipeline_name(pipeline)) != verdicts.PASSED:
                raise UncheckedPipeline
            self._pipelines.add(pipeline)

    def check_samples(
        self, launcher: Launcher, trials: Iterable[tuple[Launcher, Sample, Any]]
    ) -> str:
        """Judges `launcher` by trials: a launcher of the same kernels, a call, and its result."""
        verdict = lasting = "none of its samples reaches it"
        try:
            for twin, sample, expected in trials:
                verdict = lasting = self._compare(twin, sample, expected)
                if verdict != verdicts.PASSED:
                    break
        except Exception as error:  # whatever Apple's compiler or the GPU objects to
            verdict = f"it does not run: {error}"
            lasting = verdict if _LASTING_ERROR.search(verdict) else ""
        verdicts.write(self._name(launcher), lasting)
        self._verdicts[launcher.digest] = verdict
        return verdict

    def check_call(self, launcher: Launcher, call: Sample, expected: Any) -> str:
        """Judges the pipelines of a real call. A mismatch is not stored: its values may be odd."""
        try:
            verdict = self._compare(launcher, call, expected)
        except Exception as error:
            verdict = f"it does not run: {error}"
            if _LASTING_ERROR.search(verdict):
                verdicts.write(self._name(launcher), verdict)
        self._verdicts[launcher.digest] = verdict
        return verdict

    def _compare(self, launcher: Launcher, call: Sample, expected: Any) -> str:
        mx.eval(arrays_in(expected))  # so that only our kernels run under the mark
        launched = set()
        with verdicts.marked(self._name(launcher)):
            actual = gated(lambda k, sign: launched.add((k.digest, sign)), launcher, call)
            mx.eval(arrays_in(actual))
        if fault := disagreement(actual, expected):
            return fault
        for pipeline in launched - self._pipelines:
            verdicts.write(_pipeline_name(pipeline), verdicts.PASSED)
            self._pipelines.add(pipeline)
        return verdicts.PASSED

    def _name(self, launcher: Launcher) -> str:
        return f"{self._op}-{launcher.digest}"


def gated(guard: Callable[[Kernel, Signature], None], launcher: Launcher, call: Sample) -> Any:
    """The result of `call`, with `guard` called ahead of each launch."""
    token = gate.set(guard)
    try:
        return launcher(*call.args, **call.kwargs)
    finally:
        gate.reset(token)


def _pipeline_name(pipeline: tuple[str, Signature]) -> str:
    return "pipeline-" + hashlib.sha256(repr(pipeline).encode()).hexdigest()[:24]
