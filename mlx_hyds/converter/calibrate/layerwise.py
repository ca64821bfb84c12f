"""Run text through a checkpoint one layer at a time, on a machine that could never hold it.

All passages go through a layer before the next is read, and all tokens through an expert before
the next is read. So every weight is read once, and memory holds only the activations, a layer's
non-expert matrices and one expert. Everything is float32, in which each stored format is exact.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from rich.console import Console
from rich.progress import Progress

from mlx_hyds.cache import Step
from mlx_hyds.checkpoint.formats import Packed
from mlx_hyds.checkpoint.read_ahead import READ_AHEAD_BYTES, Slice, read_ahead
from mlx_hyds.checkpoint.weights import Weight
from mlx_hyds.converter.slices import cut
from mlx_hyds.converter.source import Source, require_sound
from mlx_hyds.layers.moe import PROJECTIONS, MoE
from mlx_hyds.models import build
from mlx_hyds.models.network import Network
from mlx_hyds.models.parameters import is_routed
from mlx_hyds.ops.hyper_connection import Streams
from mlx_hyds.ops.runtime.dispatch import plain
from mlx_hyds.ops.swiglu import swiglu

EXPERT_ROWS = 8192  # per matmul: a popular expert gets most tokens
EMBEDDING_PREFIX = "model.embed_tokens."
COLLAPSE_PREFIXES = ("model.hc_head.", "model.norm.")


@dataclass
class Passage:
    """Tokens [1, L] and what the layers so far have made of them."""

    tokens: mx.array
    streams: mx.array  # [1, L, M, D]
    chosen: mx.array | None = None  # the latest indexer's choice, for the layers that share it
    kept: dict[int, mx.array] = field(default_factory=dict)  # earlier streams, for the drafter


@dataclass(frozen=True)
class Expert:
    """One routed expert in float32: `gate` and `up` are [I, D], and `down` is [D, I]."""

    number: int
    gate: mx.array
    up: mx.array
    down: mx.array
    limit: float

    def hidden(self, x: mx.array) -> mx.array:
        return swiglu(x @ self.gate.T, x @ self.up.T, self.limit)


class DeferredMoE(nn.Module):
    """Stands in for a MoE whose routed experts are not loaded, so that they can run later.

    It records each call and returns zeros. After `answer`, calls get those outputs instead.
    """

    traceable = False

    def __init__(self, path: str, moe: MoE) -> None:
        super().__init__()
        self.path, self.limit = path, moe.switch_mlp.limit
        self.gate, self.shared_experts = moe.gate, moe.shared_experts
        self._calls: list[tuple[mx.array, ...]] = []
        self._answers: Iterator[mx.array] | None = None

    def __call__(self, x: mx.array, step: Step) -> mx.array:
        if self._answers is not None:
            return next(self._answers)
        self._calls.append((x, *self.gate.choose(x, step), self.shared_experts(x, step)))
        return mx.broadcast_to(mx.zeros((), x.dtype), x.shape)  # takes no memory

    def latest_call(self) -> tuple[mx.array, ...]:
        return self._calls[-1]

    def take_calls(self) -> list[tuple[mx.array, ...]]:
        """For each call: its input, chosen experts, their weights and the shared one's output."""
        calls, self._calls = self._calls, []
        return calls

    def answer(self, outputs: list[mx.array]) -> None:
        self._answers = itertools.cycle(outputs)


class Routed:
    """The tokens of all calls to a `DeferredMoE`, to be run through one expert at a time.

    `x` [T, D] are their inputs, and `choices` [T, K] their experts. `total` [T, D] begins as the
    shared expert's output, and is the MoE's output once every routed expert has been added.
    """

    def __init__(self, calls: list[tuple[mx.array, ...]]) -> None:
        self._ends = list(itertools.accumulate(call[0].shape[1] for call in calls))
        self.x, experts, self._weights, self.total = (
            mx.concatenate(list(part), axis=1)[0] for part in zip(*calls, strict=True)
        )
        calls.clear()
        mx.eval(self.x, self._weights, self.total)
        self.choices = np.array(experts)
        self._by_expert = np.argsort(self.choices, axis=None, kind="stable")
        self._sorted = self.choices.ravel()[self._by_expert]

    def tokens_of(self, number: int) -> tuple[mx.array, mx.array]:
        """The rows of `x` that chose an expert, and their routing weights."""
        start, stop = np.searchsorted(self._sorted, [number, number + 1])
        tokens, slots = map(mx.array, np.divmod(self._by_expert[start:stop], self.choices.shape[1]))
        return tokens, self._weights[tokens, slots]

    def add(
        self, expert: Expert, watch: Callable[[mx.array, mx.array], None] | None = None
    ) -> None:
        """Runs an expert. `watch` gets the rows that chose it, and their hidden values."""
        tokens, weights = self.tokens_of(expert.number)
        for start in range(0, len(tokens), EXPERT_ROWS):
            rows = slice(start, start + EXPERT_ROWS)
            hidden = expert.hidden(x := self.x[tokens[rows]])
            output = hidden @ expert.down.T * weights[rows, None]
            self.total = self.total.at[tokens[rows]].add(output)
            if watch is not None:
                watch(x, hidden)
            mx.eval(self.total)

    def outputs(self) -> list[mx.array]:
        """`total`, split into one [1, L, D] for each call."""
        return [self.total[None, a:b] for a, b in itertools.pairwise([0, *self._ends])]


class LayerRun:
    """Runs passages through a block, except for its routed experts, which are added to `routed`.

    `evaluate` is called with each passage's results, so that one is computed at a time.
    """

    def __init__(
        self,
        block: nn.Module,
        moe: DeferredMoE | None,
        passages: list[Passage],
        evaluate: Callable[..., None] = mx.eval,
    ) -> None:
        self._passages, self.streams, self._has_experts = passages, [], moe is not None
        for passage in passages:
            step = Step([0], passage.tokens.shape[1], passage.tokens)
            with plain():
                streams, passage.chosen = block(Streams(passage.streams), passage.chosen, step)
            passage.streams = streams.values
            self.streams.append(streams)
            evaluate(streams, passage.chosen, None if moe is None else moe.latest_call())
        if moe is not None:
            self.routed = Routed(moe.take_calls())

    def finish(self) -> None:
        """Once all experts are added to `routed`, leaves the block's output in the passages."""
        if self._has_experts:
            self.streams = list(map(Streams.add, self.streams, self.routed.outputs()))
            del self.routed
        for passage in self._passages:
            passage.streams = self.streams.pop(0).merged()
            mx.eval(passage.streams)


def defer_experts(network: Network, prefix: str) -> list[DeferredMoE]:
    """Replaces each MoE under `prefix`, and returns the stand-ins in the order they run."""
    deferred = []
    for path, parent in network.named_modules():
        for key, child in parent.children().items():
            if isinstance(child, MoE) and f"{path}.".startswith(prefix):
                parent[key] = DeferredMoE(f"{path}.{key}.switch_mlp", child)
                deferred.append(parent[key])
    return sorted(deferred, key=lambda moe: moe.path)


def embed(network: Network, passages: list[list[int]]) -> list[Passage]:
    trunk, tokens = network.model, [mx.array([ids]) for ids in passages]
    streams = [trunk.spread(trunk.embed(ids)).values for ids in tokens]
    mx.eval(streams)
    return list(map(Passage, tokens, streams))


def collapse(network: Network, passage: Passage) -> mx.array:
    """The final hidden state [1, L, D]."""
    with plain():
        hidden = network.model.collapse(Streams(passage.streams))
    mx.eval(hidden)
    return hidden


def layer_prefix(index: int) -> str:
    return f"model.layers.{index}."


def head_prefix(source: Source) -> str:
    return EMBEDDING_PREFIX if source.config.tie_word_embeddings else "lm_head."


class Runner:
    """Runs text through a source, reading one layer's or one expert's weights at a time."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def final_hidden(
        self, passages: list[list[int]], progress: Callable[[int], None] = lambda layers: None
    ) -> list[mx.array]:
        """Each passage's final hidden state [1, L, D]."""
        running = embed(self.load(EMBEDDING_PREFIX), passages)
        for index in range(self.source.config.num_hidden_layers):
            self._run_layer(index, running)
            progress(index + 1)
        network = self.load(*COLLAPSE_PREFIXES)
        return [collapse(network, passage) for passage in running]

    def _run_layer(self, index: int, passages: list[Passage]) -> None:
        network = self.load(prefix := layer_prefix(index))
        moe = next(iter(defer_experts(network, prefix)), None)
        run = LayerRun(network.model.layers[index], moe, passages)
        for expert in () if moe is None else self.experts(moe):
            run.routed.add(expert)
        run.finish()

    def non_expert(self, *prefixes: str) -> list[Weight]:
        """The weights under `prefixes`, routed experts excepted."""
        weights = self.source.weights.items()
        return [w for name, w in weights if name.startswith(prefixes) and not is_routed(name)]

    def load(self, *prefixes: str) -> Network:
        """A network in which only the `non_expert` weights under `prefixes` are loaded."""
        network, weights = (
            build(self.source.config, self.source.drafter),
            self.non_expert(*prefixes),
        )
        parts = self._values([each for weight in weights for each in cut(weight)])
        for weight in weights:
            values = mx.concatenate([next(parts) for _ in cut(weight)]).reshape(weight.shape)
            mx.eval(values)
            network.load_weights([(weight.name, values)], strict=False)
        return network

    def projections(self, path: str) -> list[Weight]:
        """The gate, up and down projections of the routed experts at `path`."""
        return [self.source.weights[f"{path}.{name}.weight"] for name in PROJECTIONS]

    def expert_slices(self, path: str) -> list[Slice]:
        """Each projection of the first expert, then of the second, and so on."""
        weights = self.projections(path)
        numbers = range(weights[0].shape[0])
        return [Slice(w, n, n * w.shape[1], (n + 1) * w.shape[1]) for n in numbers for w in weights]

    def experts(self, moe: DeferredMoE) -> Iterator[Expert]:
        matrices = self._values(self.expert_slices(moe.path))
        for number in range(self.source.config.n_routed_experts):
            yield Expert(number, next(matrices), next(matrices), next(matrices), moe.limit)

    def read(self, wanted: list[Slice]) -> Iterator[Packed]:
        for each, pending in read_ahead(self.source.checkpoint, wanted, READ_AHEAD_BYTES):
            require_sound(self.source.config, each, stored := pending.result())
            yield stored

    def _values(self, slices: list[Slice]) -> Iterator[mx.array]:
        for each, stored in zip(slices, self.read(slices), strict=True):
            integers = each.weight.lossless.dtype == mx.int32
            values = stored.values().astype(mx.int32 if integers else mx.float32)
            mx.eval(values)
            yield values


@contextlib.contextmanager
def layer_bar(title: str, source: Source, quiet: bool) -> Iterator[Callable[[int], None]]:
    """A progress bar, to be given the number of layers that are done."""
    # A layer can take many minutes, and the estimate must span several.
    with Progress(console=Console(stderr=True), disable=quiet, speed_estimate_period=7200) as bar:
        task = bar.add_task(title, total=source.config.num_hidden_layers)
        yield lambda done: bar.update(task, completed=done)
