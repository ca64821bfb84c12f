"""Chooses what runs an op: one variant of its Metal kernel, or its plain definition."""

import functools
import hashlib
import textwrap
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import mlx.core as mx

from mlx_hyds import settings
from mlx_hyds.ops.runtime import strikes, verdicts
from mlx_hyds.ops.runtime.agreement import arrays_in
from mlx_hyds.ops.runtime.checker import Checker, Comparison, UncheckedPipeline, Undecided, gated
from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.gpu import Gpu, this_gpu
from mlx_hyds.ops.runtime.kernel import sources_digest
from mlx_hyds.ops.runtime.launcher import PLAIN, Launcher, Trial, Variant

P = ParamSpec("P")
R = TypeVar("R")
L = TypeVar("L", bound=type[Launcher])
Key = tuple[Hashable, ...]
INT8_ALLOWED = ", int8 allowed"  # ends the name of a trial that has int8 variants


class Call(NamedTuple):
    op: "Op"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class KernelWarning(UserWarning):
    """A kernel failed its self-check, and something slower runs instead."""


@dataclass(frozen=True)
class Overrides:
    """What takes the place of this Mac's own choice of variants."""

    off: bool = False  # no kernels at all
    gpu: Gpu | None = None  # instead of this one
    winners: Mapping[str, str] | None = None  # instead of the stored ones
    refused: frozenset[tuple[str, str]] = frozenset()  # names of an op and a variant never to run
    forced: Mapping[str, Hashable] = field(default_factory=dict)  # see `forcing`


OPS: dict[str, "Op"] = {}  # those that have kernels

_plain: ContextVar["plain | None"] = ContextVar("plain", default=None)
_calls: ContextVar[list[Call] | None] = ContextVar("calls", default=None)
_setting = functools.cache(settings.kernel_mode)
_overrides = Overrides()
_epoch = 0  # counts the times that ops may have changed their choices


def kernel_mode() -> str:
    """`auto`, `on` or `off`: the last inside `plain`, without Metal, or with MLX on the CPU."""
    if _plain.get() or _overrides.off or not mx.metal.is_available():
        return "off"
    if mx.default_device() != mx.gpu and mx.is_available(mx.gpu):
        return "off"
    return "auto" if _setting() == settings.NO_TENSOR_UNITS else _setting()


def usable_gpu() -> Gpu:
    """What of the GPU our kernels may use."""
    gpu = _overrides.gpu or this_gpu()
    return gpu._replace(tensor_units=False) if _setting() == settings.NO_TENSOR_UNITS else gpu


def read_kernel_mode() -> None:
    """Reads MLX_HYDS_KERNELS for the whole process. Loading a model does this."""
    _setting.cache_clear()
    _setting()


class Op(Generic[P, R]):
    """Decorates a plain definition, which is the specification, the CPU and the training path."""

    _kind: type[Launcher]
    _on_int8: Callable[P, R]

    def __init__(self, definition: Callable[P, R]) -> None:
        self.definition, self.name = definition, definition.__name__
        functools.update_wrapper(self, definition)
        self.key: Callable[..., Key | None] = lambda *args, **kwargs: None
        self._launchers: dict[tuple[Key, str], Launcher] = {}
        self.forget()

    def launcher(self, kind: L) -> L:
        """Decorates the class that runs this op on Metal."""
        self._kind, self.key = kind, kind.key
        OPS[self.name] = self
        return kind

    def on_int8(self, definition: Callable[P, R]) -> Callable[P, R]:
        """Decorates the definition of its int8 variants, which only ever serves to check them."""
        self._on_int8 = definition
        return definition

    def definition_of(self, variant: Variant) -> Callable[P, R]:
        return self._on_int8 if variant.int8 else self.definition

    def forget(self) -> None:
        """Makes the next calls consult the stored verdicts and winners again."""
        self.checker = Checker(self.name)
        self._chosen: dict[tuple[Key, str], Launcher | None] = {}
        self._warned = False

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        launcher, mode = None, kernel_mode()
        if mode != "off" and (key := self.key(*args, **kwargs)) is not None:
            launcher = self.choose(key, mode)
        if launcher is None:
            result = self.definition(*args, **kwargs)
        elif mode == "on":
            result = launcher(*args, **kwargs)
        else:
            result = self._run_checked(launcher, Example(*args, **kwargs))
        if (calls := _calls.get()) is not None:
            calls.append(Call(self, args, kwargs, result))
        return result

    def trial(self, key: Key) -> Trial:
        """The variants for calls with this key, under a name that no other op's trial has."""
        name, variants = self._kind.trial(*key)
        tiled = any("tensor_units" in variant.options for variant in variants)
        if tiled and not usable_gpu().tensor_units:  # its winner may be none where they run
            name += ", no tensor units"
        if any(variant.int8 for variant in variants):  # no other call may inherit its winner
            name += INT8_ALLOWED
        return Trial(f"{self.name} {name}".strip(), variants)

    def plan(self, key: Key, variant: Variant) -> Launcher:
        """The launcher of one variant for calls with this key, checked or not."""
        if (key, variant.name) not in self._launchers:
            launcher = self._launchers[key, variant.name] = self._kind(*key, **variant.options)
            launcher.variant = variant
        return self._launchers[key, variant.name]

    def candidates(self, key: Key, mode: str) -> Iterator[Launcher]:
        """The launchers to try before the definition: the winner, then the declared order.

        The mode `on` checks nothing, so it passes over optional variants and stored winners.
        """
        name, variants = self.trial(key)
        winners, wanted = _winners(mode), _overrides.forced
        forced = [each for each in variants if wanted and wanted.items() <= each.options.items()]
        for variant in forced or sorted(variants, key=lambda each: each.name != winners.get(name)):
            if variant is PLAIN:
                return
            unproven = variant.int8 and variant.name != winners.get(name)
            risky = (unproven or (mode == "on" and variant.optional)) and not forced
            if not risky and (self.name, variant.name) not in _overrides.refused:
                yield self.plan(key, variant)

    def choose(self, key: Key, mode: str) -> Launcher | None:
        """The launcher that runs calls with this key, or None for the definition."""
        try:
            return self._chosen[key, mode]
        except KeyError:
            trusted = (x for x in self.candidates(key, mode) if mode == "on" or self.trusts(x))
        return self._chosen.setdefault((key, mode), next(trusted, None))

    def launches(self, *args: P.args, **kwargs: P.kwargs) -> bool:
        """Whether a kernel would serve this call."""
        mode = kernel_mode()
        key = None if mode == "off" else self.key(*args, **kwargs)
        return key is not None and self.choose(key, mode) is not None

    def launcher_for(self, *args: P.args, **kwargs: P.kwargs) -> Launcher | None:
        """The launcher that serves this call when nothing is checked, as in the mode `on`."""
        key = self.key(*args, **kwargs)
        return None if key is None else self.choose(key, "on")

    def launchers_for(self, *args: P.args, **kwargs: P.kwargs) -> list[Launcher]:
        """A launcher for each variant that can serve this call."""
        if (key := self.key(*args, **kwargs)) is None:
            return []
        return [self.plan(key, each) for each in self.trial(key).variants if each is not PLAIN]

    def check(self, launcher: Launcher) -> str:
        """Compares a launcher with the definition on its examples, and returns the verdict."""
        with plain(), recording():  # the examples are no part of anyone's recording
            return self.checker.check_examples(launcher, lambda: self._comparisons(launcher))

    def trusts(self, launcher: Launcher) -> bool:
        """Whether `auto` may run this launcher. Checks it first, if this Mac never has."""
        verdict = self.checker.verdict(launcher) or self.check(launcher)
        if verdict == verdicts.PASSED:
            return True
        if isinstance(verdict, Undecided):
            cause = "could not be checked (the next load tries again)"
        elif not launcher.variant.optional or verdict.startswith(strikes.BANNED):
            cause = "failed the self-check (`mlx_hyds doctor` tries it again)"
        else:
            return False
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"mlx_hyds runs {self.name} in a slower way, because a Metal kernel {cause}: "
                + textwrap.shorten(verdict, 1000),
                KernelWarning,
                stacklevel=2,
            )
        return False

    def doubt(self, key: Key) -> str:
        """Why a variant for calls with this key could not be checked, if that is so of any."""
        launchers = (self.plan(key, each) for each in self.trial(key).variants if each is not PLAIN)
        return next(
            (x for x in map(self.checker.verdict, launchers) if isinstance(x, Undecided)), ""
        )

    def _comparisons(self, launcher: Launcher) -> Iterator[Comparison]:
        definition = self.definition_of(launcher.variant)
        for example in launcher.examples(Draw()):
            for twin in self.launchers_for(*example.args, **example.kwargs):
                if (twin.digest, twin.variant.name) == (launcher.digest, launcher.variant.name):
                    yield twin, example, definition(*example.args, **example.kwargs)

    def _run_checked(self, launcher: Launcher, call: Example) -> R:
        """Launches, after a comparison on this very call if it needs a new pipeline."""
        try:
            return gated(self.checker.require_checked, launcher, call)
        except UncheckedPipeline:
            pass
        with plain(lazy=False), recording():
            expected = self.definition_of(launcher.variant)(*call.args, **call.kwargs)
        try:
            mx.eval(arrays_in(expected))
        except ValueError:  # inside the caller's `mx.compile`, arrays have no values to compare
            return expected
        if any(mx.isnan(array).any() for array in arrays_in(expected)):  # nothing agrees with it
            return expected
        with recording():
            if self.checker.check_call(launcher, call, expected) != verdicts.PASSED:
                _choose_again()
            return self(*call.args, **call.kwargs)


class plain:
    """A block in which every op runs by its definition, if `when`. Kernels have no gradients.

    The definitions stay `lazy`, so the caller may differentiate their graph or never evaluate it.
    Elsewhere a large one computes as it goes, which takes less memory.
    """

    def __init__(self, *, when: bool = True, lazy: bool = True) -> None:
        self._when, self.lazy = when, lazy

    def __enter__(self) -> None:
        self._token = _plain.set(self if self._when else _plain.get())

    def __exit__(self, *error: object) -> None:
        _plain.reset(self._token)


def lazily_plain() -> bool:
    """Whether this is inside a `plain` that is lazy."""
    return (inside := _plain.get()) is not None and inside.lazy


@contextmanager
def recording() -> Iterator[list[Call]]:
    """Collects every op call in order, which lets tools look inside a model from outside."""
    calls: list[Call] = []
    token = _calls.set(calls)
    try:
        yield calls
    finally:
        _calls.reset(token)


def override(overrides: Overrides) -> Overrides:
    """Replaces the process's overrides, and returns those that it had."""
    global _overrides
    before, _overrides = _overrides, overrides
    _choose_again()
    return before


@contextmanager
def forcing(**options: Hashable) -> Iterator[None]:
    """Runs the variants that have these options, in every trial that has any."""
    before = override(replace(_overrides, forced=options))
    try:
        yield
    finally:
        override(before)


def kernel_choice() -> Hashable | None:
    """A key for traced graphs, which changes whenever an op may choose another kernel.

    None if nothing may be traced: ops run by their definitions, or their calls are being recorded.
    """
    mode = kernel_mode()
    return None if mode == "off" or _calls.get() is not None else (mode, _epoch)


def kernels_in_use() -> str:
    """A digest of what decides this process's kernels, for naming what they have computed.

    It is the same in every run on one Mac, once a model is loaded, until the mode, a source, a
    winner or a verdict changes.
    """
    if (mode := kernel_mode()) == "off":
        return mode
    rejected = sorted(digest for op in OPS.values() for digest in op.checker.rejected())
    choices = sorted(_winners(mode).items()), sorted(_overrides.refused), _overrides.forced
    facts = mode, verdicts.machine(), usable_gpu(), sources_digest(), rejected, choices
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


def forget_verdicts() -> None:
    """Makes every op read the stored verdicts and winners again, as a new process would."""
    for op in OPS.values():
        op.forget()
    _choose_again()


def _winners(mode: str) -> Mapping[str, str]:
    if _overrides.winners is not None:
        return _overrides.winners
    return verdicts.winners() if mode == "auto" else {}


def _choose_again() -> None:
    global _epoch
    _epoch += 1
    for op in OPS.values():
        op._chosen.clear()
