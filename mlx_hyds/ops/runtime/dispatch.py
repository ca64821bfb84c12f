"""Chooses between an op's plain definition and its Metal kernel."""

import functools
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import mlx.core as mx

from mlx_hyds import settings
from mlx_hyds.ops.runtime import verdicts
from mlx_hyds.ops.runtime.agreement import disagreement
from mlx_hyds.ops.runtime.launcher import PLAIN, Launcher, Variant
from mlx_hyds.ops.runtime.samples import Draw

P = ParamSpec("P")
R = TypeVar("R")
L = TypeVar("L", bound=type[Launcher])
Key = tuple[Hashable, ...]


class Call(NamedTuple):
    op: "Op"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class KernelWarning(UserWarning):
    """A kernel failed its self-check, and its definition runs instead."""


OPS: dict[str, "Op"] = {}  # those that have kernels

_mode: ContextVar[str | None] = ContextVar("mode", default=None)
_calls: ContextVar[list[Call] | None] = ContextVar("calls", default=None)
_preferred: ContextVar[frozenset[str] | None] = ContextVar("preferred", default=None)
_forced: dict[str, Hashable] = {}
_epoch = 0


def kernel_mode() -> str:
    """MLX_HYDS_KERNELS, or `off` inside `plain`, without Metal, or with MLX moved to the CPU."""
    if fixed := _mode.get():
        return fixed
    mode = settings.kernel_mode()
    moved = mx.is_available(mx.gpu) and mx.default_device() != mx.gpu
    return mode if mx.metal.is_available() and not moved else "off"


class Op(Generic[P, R]):
    """Decorates a plain definition, which is the specification, the CPU and the training path."""

    def __init__(self, definition: Callable[P, R]) -> None:
        self.definition, self.name = definition, definition.__name__
        functools.update_wrapper(self, definition)
        self._kind: type[Launcher] | None = None
        self._launchers: dict[tuple[Key, str], Launcher] = {}
        self._chosen: dict[tuple[Key, str], Launcher | None] = {}
        self._checked: dict[str, str] = {}  # by digest, since not every verdict gets stored
        self._warned = False

    def launcher(self, kind: L) -> L:
        """Decorates the class that runs this op on Metal."""
        self._kind = kind
        OPS[self.name] = self
        return kind

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        run: Callable[..., R] = self.definition
        mode = _mode.get() or kernel_mode()
        if mode != "off" and self._kind and (key := self._kind.key(*args, **kwargs)) is not None:
            try:
                run = self._chosen[key, mode] or run
            except KeyError:
                run = self._chosen.setdefault((key, mode), self._choose(key, mode)) or run
        result = run(*args, **kwargs)
        if (calls := _calls.get()) is not None:
            calls.append(Call(self, args, kwargs, result))
        return result

    def launcher_for(self, *args: P.args, **kwargs: P.kwargs) -> Launcher | None:
        """The launcher that serves this call when nothing is checked, as in the mode `on`."""
        key = self._kind.key(*args, **kwargs) if self._kind else None
        return None if key is None else self._choose(key, "on")

    def launchers_for(self, *args: P.args, **kwargs: P.kwargs) -> list[Launcher]:
        """A launcher for each variant that can serve this call."""
        if self._kind is None or (key := self._kind.key(*args, **kwargs)) is None:
            return []
        variants = self._kind.race(*key).variants
        return [self._plan(key, variant) for variant in variants if variant is not PLAIN]

    def check(self, launcher: Launcher) -> str:
        """Compares a launcher with the definition, and returns the verdict.

        It is stored unless it is an error, which may say no more than that memory was short.
        """
        try:
            verdict = lasting = self._first_fault(launcher) or verdicts.PASSED
        except Exception as error:  # whatever Apple's compiler or the GPU objects to
            verdict, lasting = f"it does not run: {error}", ""
        verdicts.write(f"{self.name}-{launcher.digest}", lasting)
        self._checked[launcher.digest] = verdict
        return verdict

    def trusts(self, launcher: Launcher) -> bool:
        """Whether `auto` runs this launcher. Checks it first, if this Mac never has."""
        preferred = _preferred.get()
        if self.name in (verdicts.slower_ops() if preferred is None else preferred):
            return False
        known = self._checked.get(launcher.digest)
        verdict = known or verdicts.read(f"{self.name}-{launcher.digest}") or self.check(launcher)
        if verdict != verdicts.PASSED and not self._warned and not launcher.variant.optional:
            self._warned = True
            warnings.warn(
                f"mlx_hyds runs {self.name} in plain MLX, which is slower, because its Metal "
                f"kernel failed the self-check ({verdict.splitlines()[0]}). See `mlx_hyds doctor`.",
                KernelWarning,
                stacklevel=2,
            )
        return verdict == verdicts.PASSED

    def withdraw(self) -> None:
        """Runs the definition from now on in this process, whatever the verdicts say."""
        self._kind = None
        forget_verdicts()

    def forget(self) -> None:
        """Makes the next calls consult the stored verdicts again."""
        self._chosen.clear()
        self._checked.clear()
        self._warned = False

    def _plan(self, key: Key, variant: Variant) -> Launcher:
        if (key, variant.name) not in self._launchers:
            assert self._kind is not None
            launcher = self._launchers[key, variant.name] = self._kind(*key, **variant.options)
            launcher.variant = variant
        return self._launchers[key, variant.name]

    def _choose(self, key: Key, mode: str) -> Launcher | None:
        assert self._kind is not None
        variants = self._kind.race(*key).variants
        forced = [v for v in variants if _forced and _forced.items() <= v.options.items()]
        for variant in forced or variants:
            if variant is PLAIN:
                break
            if mode == "on" and (forced or not variant.optional):
                return self._plan(key, variant)
            if mode == "auto" and self.trusts(launcher := self._plan(key, variant)):
                return launcher
        return None

    def _first_fault(self, launcher: Launcher) -> str | None:
        compared = False
        with plain(), recording():  # the samples are no part of anyone's recording
            for sample in launcher.samples(Draw()):
                twins = self.launchers_for(*sample.args, **sample.kwargs)
                named = (twin for twin in twins if twin.variant.name == launcher.variant.name)
                if (twin := next(named, None)) is None or twin.digest != launcher.digest:
                    continue  # it would test some other instance
                actual = twin(*sample.args, **sample.kwargs)
                if fault := disagreement(actual, self.definition(*sample.args, **sample.kwargs)):
                    return fault
                compared = True
        return None if compared else "none of its samples reaches it"


class plain:
    """Runs every op by its definition. Kernels have no gradients, so training needs this.

    With `wanted` false it only fixes the mode, which spares each op a look at the environment.
    """

    def __init__(self, wanted: bool = True) -> None:
        self._wanted = wanted

    def __enter__(self) -> None:
        self._token = _mode.set("off" if self._wanted else kernel_mode())

    def __exit__(self, *error: object) -> None:
        _mode.reset(self._token)


@contextmanager
def recording() -> Iterator[list[Call]]:
    """Collects every op call in order, which lets tools look inside a model from outside."""
    calls: list[Call] = []
    token = _calls.set(calls)
    try:
        yield calls
    finally:
        _calls.reset(token)


@contextmanager
def forcing(**options: Hashable) -> Iterator[None]:
    """Runs the variants that have these options, in every race that has any."""
    global _forced
    outer, _forced = _forced, options
    forget_verdicts()
    try:
        yield
    finally:
        _forced = outer
        forget_verdicts()


@contextmanager
def preferring_definitions(names: Iterable[str]) -> Iterator[None]:
    """In `auto`, runs these ops by their definitions, instead of those that are stored."""
    token = _preferred.set(frozenset(names))
    forget_verdicts()
    try:
        yield
    finally:
        _preferred.reset(token)
        forget_verdicts()


def prefer_definitions(names: Iterable[str]) -> None:
    """Stores, for this Mac, the ops that `auto` is to run by their definitions."""
    verdicts.store_slower_ops(names)
    forget_verdicts()


def kernel_choice() -> Hashable | None:
    """Equal whenever ops choose alike, so that a traced graph can stand for their calls.

    None if it must not: they run plainly, or someone is recording them.
    """
    mode = kernel_mode()
    return None if mode == "off" or _calls.get() is not None else (mode, _epoch)


def forget_verdicts() -> None:
    global _epoch
    _epoch += 1
    for op in OPS.values():
        op.forget()
