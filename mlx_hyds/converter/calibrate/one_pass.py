"""A calibrated conversion that reads its source once.

It goes stage by stage: the embedding, each layer, the head, the drafter. The calibration text runs
through a stage's source weights, which are then quantized for the inputs that they saw and written.
If experts are rounded with feedback, it also runs through the new weights, to show their drift. A
held-out passage runs through both.
"""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator

import mlx.core as mx
import numpy as np

from mlx_hyds.checkpoint.formats import Packed
from mlx_hyds.checkpoint.read_ahead import Slice, read_ahead
from mlx_hyds.checkpoint.weights import Weight
from mlx_hyds.converter import slices
from mlx_hyds.converter.calibrate import divergence
from mlx_hyds.converter.calibrate.calibrate import DRAFTER_TOKENS, Calibration
from mlx_hyds.converter.calibrate.drift import Drift
from mlx_hyds.converter.calibrate.experts import BATCH_WEIGHTS, Rounding, round_experts
from mlx_hyds.converter.calibrate.layerwise import (
    COLLAPSE_PREFIXES,
    EMBEDDING_PREFIX,
    DeferredMoE,
    Expert,
    LayerRun,
    Routed,
    Runner,
    collapse,
    defer_experts,
    embed,
    head_prefix,
    layer_prefix,
)
from mlx_hyds.converter.calibrate.progress import SavedPass
from mlx_hyds.converter.calibrate.statistics import input_of
from mlx_hyds.converter.calibrate.watch import Inputs, watching
from mlx_hyds.converter.output import STATISTICS, UNFINISHED_STATISTICS, Output, read_journal
from mlx_hyds.converter.plan.plan import Plan
from mlx_hyds.converter.quantize.moments import Moments
from mlx_hyds.converter.quantize.quantize import quantize
from mlx_hyds.converter.source import Source, require_sound
from mlx_hyds.errors import InputError
from mlx_hyds.models import architecture_of
from mlx_hyds.models.network import Network
from mlx_hyds.models.parameters import is_routed
from mlx_hyds.ops.hyper_connection import Streams
from mlx_hyds.ops.runtime.dispatch import plain

READ_AHEAD_BYTES = 2**30  # keeps the network busy while a layer's attention is quantized
SAVE_SECONDS = 300.0  # the activations are gigabytes, so they are not saved after every layer
SCORED_TOKENS = 256  # at once: each takes several copies of its logits
FOUND = "found"  # the journal's key for the result, once all weights are written


def convert_in_one_pass(
    plan: Plan, calibration: Calibration, output: Output, show: Callable[[int], None]
) -> str:
    """Writes the weights and statistics that are missing, and returns the findings in words."""
    unfinished = output.folder / UNFINISHED_STATISTICS
    if output.lost_shards():
        unfinished.unlink(missing_ok=True)
    elif isinstance(found := read_journal(output.folder).get(FOUND), str):
        unfinished.unlink(missing_ok=True)
        return found
    progress = SavedPass.load(unfinished, calibration)
    output.begin(progress.stage)
    saved_at = time.monotonic()
    with slices.small_buffer_pool():
        for _ in OnePass(plan, calibration, output, progress).run():
            show(progress.stage - 1)
            if time.monotonic() - saved_at >= SAVE_SECONDS:
                output.record(progress.stage)  # the weights must reach the disk first
                progress.save(unfinished)
                saved_at = time.monotonic()
    assert progress.scores is not None
    verdict = divergence.verdict(progress.scores, plan.source.config.vocab_size)
    progress.statistics.save(output.folder / STATISTICS)
    output.notes[FOUND] = found = f"{progress.statistics.coverage()}\n\n{verdict}"
    output.record(progress.stage)
    unfinished.unlink(missing_ok=True)
    return found


def weights_left(source: Source, output: Output) -> set[str]:
    """The names of the weights that `convert_in_one_pass` has yet to read."""
    done = 0 if output.lost_shards() else output.done
    prefixes = tuple(itertools.chain.from_iterable(_stage_prefixes(source)[done:]))
    return {name for name in source.weights if name.startswith(prefixes)}


def _stage_prefixes(source: Source) -> list[tuple[str, ...]]:
    """For each stage in order, the prefixes of the weights that it reads."""
    stages: list[tuple[str, ...]] = [
        (EMBEDDING_PREFIX,),
        *((layer_prefix(n),) for n in range(source.config.num_hidden_layers)),
        (*COLLAPSE_PREFIXES, head_prefix(source)),
    ]
    if source.drafter:
        own = architecture_of(source.config).names.drafter_prefix
        stages.append((own, EMBEDDING_PREFIX, *COLLAPSE_PREFIXES))
    return stages


class OnePass(Runner):
    """The stages of a conversion. Weights that get no new codes are written as they are read."""

    def __init__(
        self, plan: Plan, calibration: Calibration, output: Output, progress: SavedPass
    ) -> None:
        super().__init__(calibration.source)
        self.plan, self.calibration, self.output = plan, calibration, output
        self.progress, self.statistics = progress, progress.statistics
        self.architecture = architecture_of(self.source.config)

    def run(self) -> Iterator[None]:
        """Runs the stages that `progress` has not done, and yields after each."""
        layers = range(self.source.config.num_hidden_layers)
        runs: list[Callable[[Network], None]] = [
            self._embedding,
            *(functools.partial(self._layer, n) for n in layers),
            self._head,
            *([self._drafter] if self.source.drafter else []),
        ]
        stages = list(zip(_stage_prefixes(self.source), runs, strict=True))[self.progress.stage :]
        schedule = (each for prefixes, _ in stages for each in self._slices(prefixes))
        self._reads = read_ahead(self.source.checkpoint, schedule, READ_AHEAD_BYTES)
        for prefixes, run in stages:
            run(self.load(*prefixes))
            self.progress.stage += 1
            yield

    def _slices(self, prefixes: tuple[str, ...]) -> Iterator[Slice]:
        """What a stage reads, in order."""
        for weight in self.non_expert(*prefixes):
            yield from slices.cut(weight)
        routed = (n for n in self.source.weights if n.startswith(prefixes) and is_routed(n))
        for path in sorted({name.rsplit(".", 2)[0] for name in routed}):
            yield from self.expert_slices(path)

    def read(self, wanted: list[Slice]) -> Iterator[Packed]:
        """The next slices of the one read-ahead. Those that keep their codes are written now."""
        for each in wanted:
            scheduled, pending = next(self._reads)
            assert scheduled == each
            require_sound(self.source.config, each, stored := pending.result())
            if not self.plan.quantizes(each.weight):
                target = self.plan.formats[each.weight.name]
                self.output.write(each.weight, each.start, slices.kept(each, stored, target))
            yield stored

    def _embedding(self, network: Network) -> None:
        progress, held_out = self.progress, [self.calibration.held_out]
        progress.calibration = embed(network, self.calibration.passages)
        progress.source = embed(network, held_out)
        self._quantize_non_expert(network, EMBEDDING_PREFIX, {})
        progress.converted = embed(network, held_out)
        if self.calibration.corrects_drift:
            progress.drifting = embed(network, self.calibration.passages)

    def _layer(self, index: int, network: Network) -> None:
        progress, prefix = self.progress, layer_prefix(index)
        moe = next(iter(defer_experts(network, prefix)), None)
        run = functools.partial(LayerRun, network.model.layers[index], moe)
        inputs: dict[str, Inputs] = {}
        with self._watching(network, prefix, inputs) as evaluate:
            calibration = run(progress.calibration, evaluate)
        source = run(progress.source)
        self._quantize_non_expert(network, prefix, inputs)
        converted = run(progress.converted)
        drifting = run(progress.drifting) if progress.drifting else None
        if moe is not None:
            drift = Drift(calibration, drifting, self.calibration.validation) if drifting else None
            for expert, rounded in self._experts(moe, calibration.routed, drift):
                source.routed.add(expert)
                converted.routed.add(rounded)
            del drift
        for each in filter(None, (calibration, source, converted, drifting)):
            each.finish()
        if index == self.source.config.num_hidden_layers - 1:
            progress.drifting = []  # the head needs the memory
        if self.source.drafter and index in self.architecture.drafter_inputs(self.source.config):
            for passage in progress.calibration:  # a copy: a slice would keep all of it alive
                passage.kept[index] = mx.array(np.array(passage.streams[:, :DRAFTER_TOKENS]))

    def _head(self, network: Network) -> None:
        progress, prefix = self.progress, head_prefix(self.source)
        inputs = {"lm_head.weight": self._inputs("lm_head.weight")}
        for passage in progress.calibration:
            inputs["lm_head.weight"].add(collapse(network, passage))
            mx.eval(inputs["lm_head.weight"].sums)
        (source,), (converted,) = progress.source, progress.converted
        targets = source.tokens[0, 1:]
        with plain():
            mx.eval(expected := network.logits(collapse(network, source))[0, :-1])
            self._quantize_non_expert(network, prefix, inputs)
            hidden = collapse(network, converted)[:, :-1]
            scores = []
            for start in range(0, len(targets), SCORED_TOKENS):
                part = slice(start, start + SCORED_TOKENS)
                logits = network.logits(hidden[:, part])[0]
                scores.append(divergence.token_scores(expected[part], logits, targets[part]))
        progress.scores = np.concatenate(scores, axis=1)

    def _drafter(self, network: Network) -> None:
        prefix, drafter = self.architecture.names.drafter_prefix, network.drafter
        assert drafter is not None
        last, calls = self.source.config.num_hidden_layers - 1, []
        for passage in self.progress.calibration:
            kept = passage.kept | {last: passage.streams[:, :DRAFTER_TOKENS]}
            outputs = {layer: Streams(values) for layer, values in kept.items()}
            with plain():
                features = drafter.features(outputs, network.model.collapse(outputs[last]))
            calls.append((features, passage.tokens[:, :DRAFTER_TOKENS]))
        # A block reads the experts of the one before, so each repetition gets one block further.
        deferred = defer_experts(network, prefix)
        inputs: dict[str, Inputs] = {}
        for block, moe in enumerate(deferred):
            with self._watching(network, f"{prefix}{block}.", inputs) as evaluate, plain():
                for features, tokens in calls:
                    drafter(features, tokens)
                    for later in deferred[block + 1 :]:
                        later.take_calls()
                    evaluate(moe.latest_call())
            for _ in self._experts(moe, routed := Routed(moe.take_calls()), None):
                pass
            moe.answer(routed.outputs())
        self._quantize_non_expert(network, prefix, inputs)

    def _inputs(self, name: str) -> Inputs:
        if (weight := self.source.weights.get(name)) is None:  # a tied head
            return Inputs()
        return Inputs(weight.rows // weight.shape[-2], self.plan.feeds_back(weight))

    @contextlib.contextmanager
    def _watching(
        self, network: Network, prefix: str, inputs: dict[str, Inputs]
    ) -> Iterator[Callable[..., None]]:
        """Within the block, each matrix under `prefix` sums what it reads into `inputs`.

        Yields a function like `mx.eval` that evaluates those sums too.
        """
        new = {w.name: self._inputs(w.name) for w in self.non_expert(prefix) if w.quantizable}
        inputs |= new
        with watching(network, new):
            yield lambda *arrays: mx.eval(arrays, [each.sums for each in new.values()])

    def _keep_statistics(self, name: str, mean_squares: mx.array | np.ndarray) -> None:
        values = self.statistics.mean_squares[input_of(name)] = np.array(mean_squares)
        if not np.isfinite(values).all():
            raise InputError(f"the inputs of {input_of(name)!r} overflow in calibration")

    def _quantize_non_expert(
        self, network: Network, prefix: str, inputs: dict[str, Inputs]
    ) -> None:
        """Writes the new codes under `prefix`, and puts their values into `network`."""
        for name, seen in inputs.items():
            if seen.rows:
                self._keep_statistics(name, seen.mean_squares)
        modules = dict(network.named_modules())
        for weight in filter(self.plan.quantizes, self.non_expert(prefix)):
            module = modules[weight.name.removesuffix(".weight")]
            seen = inputs.pop(weight.name, Inputs())
            moments = seen.moments() if seen.rows else None  # a table is only looked up
            stack = module.pop("weight").reshape(-1, *weight.shape[-2:])
            step = BATCH_WEIGHTS // weight.shape[-1] if len(stack) == 1 else weight.rows
            parts = [
                self._quantize(weight, start, stack[:, start : start + step], moments)
                for start in range(0, weight.rows, step)
            ]
            del stack  # the head is gigabytes
            module.weight = mx.concatenate([part.values() for part in parts]).reshape(weight.shape)
            mx.eval(module.weight)

    def _quantize(
        self, weight: Weight, start: int, values: mx.array, moments: Moments | None
    ) -> Packed:
        """Writes the codes for `values` [matrices, rows, width], from row `start` of a weight."""
        rows = quantize(values, self.plan.formats[weight.name], moments)
        self.output.write(weight, start, slices.finite(weight, start, rows))
        return rows

    def _experts(
        self, moe: DeferredMoE, routed: Routed, drift: Drift | None
    ) -> Iterator[tuple[Expert, Expert]]:
        """`round_experts` for a layer, with its new codes written and its statistics kept."""
        gate, up, down = self.projections(moe.path)
        count = gate.shape[0]
        chosen_by = np.bincount(routed.choices.ravel(), minlength=count).astype(np.int64)
        self.statistics.choices[moe.path] = chosen_by
        seen = {weight.name: [Inputs() for _ in range(count)] for weight in (gate, down)}

        def watch(number: int, *rows: mx.array) -> None:
            for inputs, x in zip(seen.values(), rows, strict=True):
                inputs[number].add(x)
                mx.eval(inputs[number].sums)

        roundings = self._rounding(gate), self._rounding(up), self._rounding(down)
        yield from round_experts(self.experts(moe), roundings, routed, drift, watch)
        for name, inputs in seen.items():
            self._keep_statistics(name, mx.concatenate([each.mean_squares for each in inputs]))

    def _rounding(self, weight: Weight) -> Rounding:
        def written(first: int, matrices: mx.array, moments: Moments) -> mx.array:
            if not self.plan.quantizes(weight):
                return matrices
            rows = self._quantize(weight, first * weight.shape[1], matrices, moments)
            return rows.values().reshape(matrices.shape)

        return Rounding(written, self.plan.feeds_back(weight))
