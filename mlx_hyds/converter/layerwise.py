"""Run text through a checkpoint one layer at a time, on a machine that could never hold it.

All passages go through a layer before the next is read, and all tokens through an expert before
the next is read. So every weight is read once, and memory holds only the activations, a layer's
dense matrices and one expert. Everything is float32, in which each stored format is exact.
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
from mlx_hyds.checkpoint.read_ahead import READ_AHEAD_BYTES, Slice, read_ahead
from mlx_hyds.converter.source import Source, require_sound
from mlx_hyds.layers.moe import MoE
from mlx_hyds.models import architecture_of, build
from mlx_hyds.models.network import Network
from mlx_hyds.ops.hyper_connection import Streams
from mlx_hyds.ops.runtime.dispatch import plain
from mlx_hyds.ops.swiglu import swiglu

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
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
    number: int
    gate: mx.array
    up: mx.array
    down: mx.array
    limit: float

    def hidden(self, x: mx.array) -> mx.array:
        return swiglu(x @ self.gate.T, x @ self.up.T, self.limit)


class DeferredMoE(nn.Module):
    """Stands in for a MoE. It notes every call until its experts have run, then answers them."""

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
        return mx.zeros_like(x)

    def latest_call(self) -> tuple[mx.array, ...]:
        return self._calls[-1]

    def take_calls(self) -> list[tuple[mx.array, ...]]:
        """For each call: its input, chosen experts, their weights and the shared one's output."""
        calls, self._calls = self._calls, []
        return calls

    def answer(self, outputs: list[mx.array]) -> None:
        self._answers = itertools.cycle(outputs)


class Runner:
    """Runs a source layer by layer: call `embed`, `run_layer` for each layer, then `collapse`."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def load(self, *prefixes: str) -> Network:
        """A network in which only the parameters under `prefixes` are real, experts excepted."""
        weights = self.source.weights.values()
        wanted = [w for w in weights if w.name.startswith(prefixes) and "switch_mlp" not in w.name]
        arrays = self._read([Slice(weight, 0, 0, weight.rows) for weight in wanted])
        loaded = [(w.name, array.reshape(w.shape)) for w, array in zip(wanted, arrays, strict=True)]
        network = build(self.source.config, self.source.drafter)
        network.load_weights(loaded, strict=False)
        return network

    def _read(self, slices: list[Slice]) -> Iterator[mx.array]:
        for each, pending in read_ahead(self.source.checkpoint, slices, READ_AHEAD_BYTES):
            stored = pending.result()
            require_sound(self.source.config, each, stored)
            integers = each.weight.lossless.dtype == mx.int32
            values = stored.values().astype(mx.int32 if integers else mx.float32)
            mx.eval(values)
            yield values

    def embed(self, passages: list[list[int]]) -> list[Passage]:
        trunk = self.load(EMBEDDING_PREFIX).model
        tokens = [mx.array([ids]) for ids in passages]
        streams = [trunk.spread(trunk.embed(ids)).values for ids in tokens]
        mx.eval(streams)
        return list(map(Passage, tokens, streams))

    def run_layer(self, index: int, passages: list[Passage]) -> None:
        prefix = f"model.layers.{index}."
        network = self.load(prefix)
        deferred = self.prepare(network, prefix)
        outputs = []
        for passage in passages:
            step = Step([0], passage.tokens.shape[1], passage.tokens)
            with plain():
                block = network.model.layers[index]
                streams, passage.chosen = block(Streams(passage.streams), passage.chosen, step)
            passage.streams = streams.values
            outputs.append(streams)
            self.evaluate(streams, passage.chosen, [moe.latest_call() for moe in deferred])
        for moe in deferred:  # it is a block's last branch, so nothing has read its output yet
            outputs = list(map(Streams.add, outputs, self.run_experts(moe)))
        for passage in passages:
            passage.streams = outputs.pop(0).merged()
            mx.eval(passage.streams)

    def collapse(self, passages: list[Passage]) -> list[mx.array]:
        """Each passage's final hidden state [1, L, D]."""
        trunk = self.load(*COLLAPSE_PREFIXES).model
        with plain():
            hidden = [trunk.collapse(Streams(passage.streams)) for passage in passages]
        for each in hidden:
            mx.eval(each)
        return hidden

    def run_drafter(self, passages: list[Passage], length: int) -> None:
        """Run the drafter over the first `length` positions, for whoever watches it."""
        prefix = architecture_of(self.source.config).names.drafter_prefix
        network = self.load(prefix, EMBEDDING_PREFIX, *COLLAPSE_PREFIXES)
        deferred, drafter = self.prepare(network, prefix), network.drafter
        assert drafter is not None
        last, inputs = self.source.config.num_hidden_layers - 1, []
        for passage in passages:
            kept = passage.kept | {last: passage.streams[:, :length]}
            outputs = {layer: Streams(values) for layer, values in kept.items()}
            with plain():
                features = drafter.features(outputs, network.model.collapse(outputs[last]))
            inputs.append((features, passage.tokens[:, :length]))
        # A stage reads the experts of the one before, so each round gets one stage further.
        for stage, moe in enumerate(deferred):
            for features, tokens in inputs:
                with plain():
                    drafter(features, tokens)
                for later in deferred[stage + 1 :]:
                    later.take_calls()
                self.evaluate(moe.latest_call(), under=f"{prefix}{stage}.")
            moe.answer(self.run_experts(moe))

    def prepare(self, network: Network, prefix: str) -> list[DeferredMoE]:
        """Replace each MoE under `prefix`, and return the stand-ins in the order they run."""
        deferred = []
        for path, parent in network.named_modules():
            for key, child in parent.children().items():
                if isinstance(child, MoE) and f"{path}.".startswith(prefix):
                    parent[key] = DeferredMoE(f"{path}.{key}.switch_mlp", child)
                    deferred.append(parent[key])
        return sorted(deferred, key=lambda moe: moe.path)

    def run_experts(self, moe: DeferredMoE) -> list[mx.array]:
        """The output of each call that `moe` has noted."""
        calls = moe.take_calls()
        ends = list(itertools.accumulate(call[0].shape[1] for call in calls))
        x, experts, weights, total = (
            mx.concatenate(list(part), axis=1)[0] for part in zip(*calls, strict=True)
        )
        del calls
        mx.eval(x, weights, total)
        choices = np.array(experts)
        for expert in self._experts(moe):
            tokens, slots = np.nonzero(choices == expert.number)
            for start in range(0, len(tokens), EXPERT_ROWS):
                rows, columns = (mx.array(a[start : start + EXPERT_ROWS]) for a in (tokens, slots))
                inputs = x[rows]
                hidden = expert.hidden(inputs)
                total = total.at[rows].add(hidden @ expert.down.T * weights[rows, columns][:, None])
                self.expert_ran(moe, expert, inputs, hidden)
                self.evaluate(total)
            self.expert_done(moe, expert, x, len(tokens))
        return [total[None, start:end] for start, end in itertools.pairwise([0, *ends])]

    def _experts(self, moe: DeferredMoE) -> Iterator[Expert]:
        weights = [self.source.weights[f"{moe.path}.{name}.weight"] for name in PROJECTIONS]
        numbers = range(weights[0].shape[0])
        matrices = self._read(
            [Slice(w, n, n * w.shape[1], (n + 1) * w.shape[1]) for n in numbers for w in weights]
        )
        for number in numbers:
            yield Expert(number, next(matrices), next(matrices), next(matrices), moe.limit)

    def evaluate(self, *arrays: object, under: str = "") -> None:
        """Evaluates `arrays`. A subclass also takes what it saw in the modules `under` a path."""
        mx.eval(arrays)

    def expert_ran(self, moe: DeferredMoE, expert: Expert, x: mx.array, hidden: mx.array) -> None:
        """Called with the rows `x` that an expert took, and its down projection's inputs."""

    def expert_done(self, moe: DeferredMoE, expert: Expert, x: mx.array, chosen_by: int) -> None:
        """Called after an expert, with all the layer's inputs `x` and how many chose it."""


@contextlib.contextmanager
def layer_bar(title: str, source: Source, quiet: bool) -> Iterator[Callable[[int], None]]:
    """A progress bar, to be given the number of layers that are done."""
    # A layer can take many minutes, and the estimate must span several.
    with Progress(console=Console(stderr=True), disable=quiet, speed_estimate_period=7200) as bar:
        task = bar.add_task(title, total=source.config.num_hidden_layers)
        yield lambda done: bar.update(task, completed=done)
