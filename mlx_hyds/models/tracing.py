"""Builds a decode or verify step a few times, traces it, and from then on replays the trace.

Building a token's graph in Python takes several times longer than having MLX copy it. Steps share
a trace if they agree in all that the host decides: shapes, the groups that close, and rounded
lengths. Weights, buffers and all that is derived from positions are inputs of the trace. Anything
else about a module is baked in, so all traces are dropped when any of that changes.

A module's class may say whether it is `traceable`. One that must be called at every step, or that
reads values on the host other than in a `pause`, is not. That is assumed of any class from outside
`_LIBRARIES`.
"""

import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from operator import getitem, is_
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from mlx_hyds.cache.cache import TOKENS
from mlx_hyds.cache.positions import Script
from mlx_hyds.cache.step import Step, Store
from mlx_hyds.ops.runtime.agreement import arrays_in
from mlx_hyds.ops.runtime.dispatch import kernel_mode
from mlx_hyds.ops.runtime.slices import on_bulky, report_bulky
from mlx_hyds.ops.runtime.transforms import transforming

Forward = Callable[..., Any]  # (model, step, *inputs) to an array, or a list or tuple of them
Pause = tuple[Callable[..., object], tuple[mx.array, ...]]

# A trace costs about this many builds, so a kind of step must first show that it recurs. Those
# builds also check its kernels and make its buffers, neither of which a trace can do.
BUILDS_BEFORE_TRACING = 3
# Of one function: enough for the rounds of one to four requests, at the depths that they use. Each
# trace holds a few megabytes of kernel source.
MAX_KINDS = 48
MAX_CHANGES = 32  # steps in a row that find the model changed, before we say what that costs
# Of the largest output. A fused step may round differently and so choose another expert, whereas
# a broken trace gives noise.
TOLERANCE = 2**-3

_LIBRARIES = ("mlx", "mlx_lm", "mlx_hyds")

# Those of the trace that is being made, so far.
traced_pauses: ContextVar[list[Pause] | None] = ContextVar("traced_pauses", default=None)


class TracingWarning(UserWarning):
    """Steps are built in Python instead of being replayed, which slows decoding."""


def pause(action: Callable[..., object], *arrays: mx.array) -> None:
    """Calls `action(*arrays)` on the host, before anything later in the step is computed.

    A build does so at once. A replay copies the whole graph, which is lazy, and then runs its
    pauses in order. So an action may evaluate its arrays, and write to memory that the rest of the
    graph reads. It must not hold the model.
    """
    if (pauses := traced_pauses.get()) is None:
        action(*arrays)
    else:
        pauses.append((action, arrays))


def _resume(result: Any, pauses: list[Pause]) -> Any:
    """The `result` of a replay, once its pauses have run."""
    while pauses:  # letting go of each, so that its arrays' memory serves the next layers
        action, arrays = pauses.pop(0)
        action(*arrays)
    return result


@dataclass
class _Kind:
    builds: int = 0
    trace: Callable | None = None
    bulky: bool = False  # whether its last build was, which a replay must report too


@dataclass
class _Function:
    """The traces of one forward function."""

    script: Script = field(default_factory=dict)
    kinds: dict[Hashable, _Kind] = field(default_factory=dict)  # least recently used first


class Replays:
    """The traces of one model. Set `model.replays = None` to build every step."""

    def __init__(self, script: Script | None = None) -> None:
        new = _Function if script is None else partial(_Function, script)
        self._functions: dict[Forward, _Function] = defaultdict(new)
        # For a step that is traced in pieces. With one script, its positions are derived once.
        self.pieces: dict[Hashable, Replays] = defaultdict(partial(Replays, {}))
        self._modules: _Modules | None = None
        self._changes = 0
        self.verdicts: dict[Forward, bool] = {}  # whether a replay has agreed with a build

    def __reduce__(self) -> tuple:
        return Replays, ()  # a copy of a model starts afresh

    def __call__(
        self,
        model: nn.Module,
        forward: Forward,
        step: Step,
        setting: Hashable,
        *inputs: mx.array,
        **constants: Hashable,
    ) -> Any:
        """`forward(model, step, *inputs, **constants)`, for a `step.replayable`.

        `forward` is the same function at every call, and `setting` holds whatever else its graph
        depends on. It may be called twice for one step, so it writes only through the step.
        """
        build = partial(forward, **constants)
        modules, weights = self._watch(model)
        if not modules.traceable or self.verdicts.get(forward) is False:
            return build(model, step, *inputs)
        store, function = step.store, self._functions[forward]
        assert store is not None
        arrays, facts = step.prepare(function.script)
        buffers = {name: buffer for name, buffer in store.buffers.items() if name != TOKENS}
        parts = [buffer.parts for buffer in buffers.values()]
        sizes = (*[group[0].size for group in parts], *[x.shape for x in inputs])
        key = setting, (*constants.values(),), facts, (*buffers,), sizes, store.packing
        # It goes back only after a step that ends well: MLX keeps an interrupted trace, half made.
        kind = function.kinds.pop(key, None) or _Kind()
        if kind.bulky:
            report_bulky()

        if (trace := kind.trace) is None:
            del parts  # a build may evaluate, and could not write in place to what is held here
            count = len(store.buffers)
            kind.bulky = False  # an earlier build may have run definitions for the self-check
            with on_bulky(partial(setattr, kind, "bulky", True)):
                result = build(model, step, *inputs)
            if step.note(function.script) or len(store.buffers) > count:
                return result  # it needed more than the key says
            kind.builds += 1
            if kind.builds == BUILDS_BEFORE_TRACING:
                own = replace(store, buffers=buffers)
                kind.trace = _trace(model, modules, build, type(step), own, function.script, facts)
        elif forward not in self.verdicts and kernel_mode() == "auto":
            result, self.verdicts[forward] = _check(
                lambda: _resume(*trace(weights, parts, arrays, step.tokens, inputs)[:2]),
                lambda: build(model, step, *inputs),
            )
        else:
            result, pauses, written = trace(weights, parts, arrays, step.tokens, inputs)
            for buffer, group in zip(buffers.values(), written, strict=True):
                buffer.parts = group
            parts.clear()  # as for a build: a pause evaluates
            result = _resume(result, pauses)
            if step.has_writes:
                result = tree_map(step.after_writes, result)

        function.kinds[key] = kind
        if len(function.kinds) > MAX_KINDS:
            del function.kinds[next(iter(function.kinds))]
        return result

    def _watch(self, model: nn.Module) -> tuple["_Modules", list]:
        """The model's modules and their leaves.

        Drops every trace if a module has been changed, added or replaced since the last step.
        """
        with suppress(LookupError, ValueError):  # an item is gone, or a NumPy array was replaced
            if self._modules is not None and self._modules.unchanged(model):
                leaves, self._changes = self._modules.leaves(model), 0
                return self._modules, leaves
        self._functions.clear()
        self._modules = _Modules(model)
        self._changes += 1
        if self._changes == MAX_CHANGES:
            _warn("an attribute of one of its modules changes at every step")
        return self._modules, self._modules.leaves(model)


class _Modules:
    """A snapshot of what a trace bakes in: a model's modules, their classes and attributes.

    It is compared at every step, so all its loops run in C. It holds no reference to the model.
    """

    def __init__(self, model: nn.Module) -> None:
        self._top = list(_children(model))
        links = [link for _, child in self._top for link in _links(child)]
        self._parents, self._keys, self._nodes = ([link[n] for link in links] for n in range(3))
        self._containers = self._nodes + [child for _, child in self._top]
        self._lengths = [len(model), *map(len, self._containers)]
        self._modules = [node for node in self._containers if isinstance(node, nn.Module)]
        self._classes = [type(model), *map(type, self._modules)]
        self._own, self._live = _own_attributes(model), [*map(vars, self._modules)]
        self._attributes = [*map(dict, self._live)]
        self._top_leaves = _leaf_keys(model)
        places = [(node, key) for node in self._containers for key in _leaf_keys(node)]
        self._holders, self._leaf_keys = ([place[n] for place in places] for n in range(2))
        self.traceable = all(map(_traceable, dict.fromkeys(self._classes)))

    def unchanged(self, model: nn.Module) -> bool:
        return (
            all(model[key] is child for key, child in self._top)
            and all(map(is_, map(getitem, self._parents, self._keys), self._nodes))
            and self._lengths == [len(model), *map(len, self._containers)]
            and self._classes == [type(model), *map(type, self._modules)]
            and self._attributes == self._live
            and self._own == _own_attributes(model)
        )

    def leaves(self, model: nn.Module) -> list:
        """The weights and other items. MLX reads a flat list faster, since it hashes no names."""
        top = (model[key] for key in self._top_leaves)
        return [*top, *map(getitem, self._holders, self._leaf_keys)]

    def put(self, model: nn.Module, leaves: list) -> None:
        """Sets the arrays that `leaves` lists."""
        holders = [model] * len(self._top_leaves) + self._holders
        for node, key, leaf in zip(
            holders, self._top_leaves + self._leaf_keys, leaves, strict=True
        ):
            _put_arrays(node, {key: leaf})


def _own_attributes(model: nn.Module) -> dict[str, Any]:
    """All but its traces: a cycle of references would keep a dropped model's weights alive."""
    return {name: value for name, value in vars(model).items() if not isinstance(value, Replays)}


def _children(node: dict | list) -> Iterator[tuple[Any, Any]]:
    """The modules and containers in one. MLX itself notices a change in any other item."""
    return ((key, child) for key, child in _items(node) if isinstance(child, dict | list))


def _leaf_keys(node: dict | list) -> list:
    return [key for key, item in _items(node) if not isinstance(item, dict | list)]


def _items(node: dict | list) -> Iterable[tuple[Any, Any]]:
    return node.items() if isinstance(node, dict) else enumerate(node)


def _links(node: dict | list) -> Iterator[tuple[Any, Any, Any]]:
    """Parent, key and child, for all modules and containers below `node`."""
    for key, child in _children(node):
        yield node, key, child
        yield from _links(child)


def _traceable(kind: type) -> bool:
    if kind.__module__.partition(".")[0] in _LIBRARIES:
        return getattr(kind, "traceable", True)
    if "traceable" not in vars(kind):
        _warn(f"{kind.__name__} is a class of your own; set its `traceable` to True or False")
    return vars(kind).get("traceable", False)


def _warn(reason: str) -> None:
    message = f"mlx_hyds cannot trace this model's steps, so it decodes more slowly: {reason}"
    warnings.warn(message, TracingWarning, stacklevel=2)


def _check(replay: Callable[[], Any], build: Callable[[], Any]) -> tuple[Any, bool]:
    """The self-check of a trace: the result of `build`, and whether `replay` agrees with it.

    The replay's writes are dropped, and it finishes first, so that the build can write in place.
    """
    try:
        replayed = replay()
        mx.eval(replayed)
    except Exception as error:  # whatever MLX or the GPU objects to
        _warn(f"a traced step failed the self-check: {error}")
        return build(), False
    built = build()
    for got, wanted in zip(arrays_in(replayed), arrays_in(built), strict=True):
        if mx.issubdtype(wanted.dtype, mx.floating):  # a near tie may change a token
            bound = TOLERANCE * float(mx.where(mx.isfinite(wanted), mx.abs(wanted), 0).max())
            if not mx.allclose(got, wanted, rtol=0, atol=bound, equal_nan=True):
                _warn("a traced step failed the self-check: it differs from an untraced one")
                return built, False
    return built, True


def _trace(
    model: nn.Module,
    modules: _Modules,
    forward: Forward,
    kind: type[Step],
    store: Store,
    script: Script,
    facts: tuple,
) -> Callable:
    """Compiles `forward`, holding neither the model nor its cache, which are gigabytes."""
    owner, put = weakref.ref(model), weakref.WeakMethod(modules.put)
    empty = _refilled(store, [[]] * len(store.buffers))

    def run(weights: list, parts: list, arrays: list, tokens: mx.array, inputs: tuple) -> tuple:
        model: Any = owner()
        # Not `parameters()`, which leaves out the arrays whose names begin with an underscore.
        store, real = _refilled(empty, parts), tree_map(lambda leaf: leaf, model)
        pauses: list[Pause] = []
        # After `mx.disable_compile` this is a build, in which anything may evaluate.
        outer = traced_pauses.set(pauses if transforming() else None)
        try:
            put()(model, weights)  # type: ignore[misc]
            result = forward(model, kind.traced(script, facts, arrays, tokens, store), *inputs)
        finally:
            traced_pauses.reset(outer)
            _put_arrays(model, real)
        return result, pauses, [buffer.parts for buffer in store.buffers.values()]

    return mx.compile(run)


def _put_arrays(node: Any, tree: dict | list) -> None:
    """`node.update(tree)`, which would refuse a module that holds a list of numbers."""
    for key, value in _items(tree):
        if isinstance(value, dict | list):
            _put_arrays(node[key], value)
        elif any(isinstance(x, mx.array) for x in (value if isinstance(value, tuple) else [value])):
            node[key] = value


def _refilled(store: Store, parts: list[list[mx.array]]) -> Store:
    pairs = zip(store.buffers.items(), parts, strict=True)
    buffers = {name: replace(buffer, parts=list(group)) for (name, buffer), group in pairs}
    return replace(store, buffers=buffers)
