"""The self-check: runs a launcher beside its op's definition, and keeps the verdict.

Metal compiles one pipeline for each `Signature` that a kernel is launched with. A launcher is
judged by its examples. A pipeline that they do not reach is judged by the first real call to it.

A kernel fails only by its own fault. If something else breaks a check, such as a lack of memory or
an outage of Apple's compiler, the result is `Undecided`, and it is not stored.
"""

import hashlib
import re
from collections.abc import Callable, Iterable
from typing import Any

import mlx.core as mx

from mlx_hyds.ops.runtime import strikes, verdicts
from mlx_hyds.ops.runtime.agreement import arrays_in, disagreement
from mlx_hyds.ops.runtime.examples import Example
from mlx_hyds.ops.runtime.kernel import Kernel, Signature, gate
from mlx_hyds.ops.runtime.launcher import Launcher

Comparison = tuple[Launcher, Example, Any]  # a launcher, a call, and the result that it must give

ATTEMPTS = 2  # at a check that something else spoils
# Errors that will recur: the compiler names a line, or the pipeline is more than this GPU takes.
_REFUSAL = re.compile(
    r":\d+:\d+: (fatal )?error:|exceeds (available|the maximum)|maximum allowed threads"
)
# The compiler also names a line when it cannot write its cache of modules: the disk is full, or a
# sandbox forbids it.
_MODULE_CACHE = re.compile(r"could not build module|module file|\.pcm\b")
# macOS has ended one of this process's launches. It words the victims of another's differently.
_GPU_FAULT = re.compile("Caused GPU|Impacting Interactivity")


class Undecided(str):
    """In place of a verdict, why a check came to none. It holds until the next load."""


class _Refused(str):
    """The verdict on a kernel that Metal does not accept."""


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
            name = self._name(launcher)
            self._verdicts[launcher.digest] = strikes.ban(name) or verdicts.read(name)
        return self._verdicts[launcher.digest]

    def rejected(self) -> list[str]:
        """The digests of the launchers that this process has found to have failed."""
        return [x for x, verdict in self._verdicts.items() if verdict not in ("", verdicts.PASSED)]

    def undecided(self) -> bool:
        return any(isinstance(verdict, Undecided) for verdict in self._verdicts.values())

    def require_checked(self, kernel: Kernel, signature: Signature) -> None:
        """A `gate` that lets only those pipelines through that have passed."""
        if (pipeline := (kernel.digest, signature)) not in self._pipelines:
            if verdicts.read(_pipeline_name(pipeline)) != verdicts.PASSED:
                raise UncheckedPipeline
            self._pipelines.add(pipeline)

    def check_examples(self, launcher: Launcher, cases: Callable[[], Iterable[Comparison]]) -> str:
        """Judges `launcher` by its examples."""
        verdict = self._judge(launcher, cases)
        if not isinstance(verdict, Undecided):
            verdicts.write(self._name(launcher), verdict)
        return verdict

    def check_call(self, launcher: Launcher, call: Example, expected: Any) -> str:
        """Judges the pipelines of a real call. A mismatch is not stored: its values may be odd."""
        verdict = self._judge(launcher, lambda: [(launcher, call, expected)])
        if isinstance(verdict, _Refused):
            verdicts.write(self._name(launcher), verdict)
        return verdict

    def _judge(self, launcher: Launcher, cases: Callable[[], Iterable[Comparison]]) -> str:
        for _ in range(ATTEMPTS):
            try:
                verdict = self._first_failure(cases())
                break
            except Exception as error:  # of the examples, the definition or the Mac
                verdict = Undecided(str(error) or type(error).__name__)
                mx.clear_cache()
        if not isinstance(verdict, Undecided):
            strikes.clear(self._name(launcher))
        self._verdicts[launcher.digest] = verdict
        return verdict

    def _first_failure(self, cases: Iterable[Comparison]) -> str:
        verdict = "none of its examples reaches it"
        for case in cases:
            if (verdict := self._compare(*case)) != verdicts.PASSED:
                break
        return verdict

    def _compare(self, launcher: Launcher, call: Example, expected: Any) -> str:
        """The verdict of one comparison. Raises any error that is not the kernel's."""
        mx.eval(arrays_in(expected))  # so that only our kernels run under the mark
        launched = set()
        try:
            with strikes.marked(self._name(launcher)):
                actual = gated(lambda k, sign: launched.add((k.digest, sign)), launcher, call)
                mx.eval(arrays_in(actual))
        except Exception as error:
            if _GPU_FAULT.search(message := str(error)):  # not tried again: macOS may bar us
                strikes.add(self._name(launcher), message)
                return Undecided(message)
            if _REFUSAL.search(message) and not _MODULE_CACHE.search(message):
                return _Refused(f"it does not run: {message}")
            raise
        if fault := disagreement(actual, expected):
            return fault
        for pipeline in launched - self._pipelines:
            verdicts.write(_pipeline_name(pipeline), verdicts.PASSED)
            self._pipelines.add(pipeline)
        return verdicts.PASSED

    def _name(self, launcher: Launcher) -> str:
        return f"{self._op}-{launcher.digest}"


def gated(guard: Callable[[Kernel, Signature], None], launcher: Launcher, call: Example) -> Any:
    """The result of `call`, with `guard` called ahead of each launch."""
    token = gate.set(guard)
    try:
        return launcher(*call.args, **call.kwargs)
    finally:
        gate.reset(token)


def _pipeline_name(pipeline: tuple[str, Signature]) -> str:
    return "pipeline-" + hashlib.sha256(repr(pipeline).encode()).hexdigest()[:24]
