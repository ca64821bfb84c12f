"""A conversion's calibration: what it runs on, and how it stops and goes on."""

import hashlib
import json
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_hyds.converter.calibration.default_text import default_passages
from mlx_hyds.converter.calibration.statistics import (
    VERSION,
    Arrays,
    CalibrationStatistics,
    fingerprint,
)
from mlx_hyds.converter.calibration.watch import Watcher
from mlx_hyds.converter.layerwise import Passage
from mlx_hyds.converter.output import STATISTICS, UNFINISHED_STATISTICS
from mlx_hyds.converter.plan import Plan
from mlx_hyds.converter.source import Source
from mlx_hyds.converter.text import Encoder, read_text
from mlx_hyds.errors import InputError
from mlx_hyds.models import architecture_of
from mlx_hyds.paths import user_path

CALIBRATED_BITS = 3  # and fewer
TOKENS_PER_EXPERT = 768  # on average, which sets the length of the default text
MAX_TOKENS = 65_536  # of a file: Pro's activations take about 260 kB for each
PASSAGE_TOKENS = 2048
MIN_PASSAGES = 8
DRAFTER_TOKENS = 512  # of each passage: DSpark makes five rows of every token
SAVE_SECONDS = 300.0  # the activations are gigabytes, so they are not saved after every layer


def calibration_for(plan: Plan, given: str | Path | None) -> "Calibration | None":
    """The calibration that the plan needs or the user asked for, if any."""
    targets = [plan.formats[name] for name, w in plan.weights.items() if plan.quantizes(w)]
    bits = [target.bits for target in targets if target.mode == "affine"]
    if given is not None and not bits:
        raise InputError("--calibration chooses affine scales, and this conversion makes none")
    max_bits = math.inf if plan.recipe.calibrate else CALIBRATED_BITS
    if given is None and not any(each <= max_bits for each in bits):
        return None
    return Calibration(replace(plan.source, weights=plan.weights, drafter=plan.drafter), given)


class Calibration:
    """A run that gathers statistics. `given` is a text file, saved ones, their folder, or None."""

    def __init__(self, source: Source, given: str | Path | None) -> None:
        self.source = source
        path = None if given is None else user_path(given)
        if path is not None and path.is_dir():
            if not (path / STATISTICS).is_file():
                raise InputError(f"{path} is a folder, but not that of a calibrated conversion")
            path /= STATISTICS
        self.saved = path if path is not None and path.suffix == ".npz" else None
        self._reused = None if self.saved is None else CalibrationStatistics.load(self.saved)[0]
        self._text = None if path is None or self.saved else read_text(path, MAX_TOKENS)

    def __str__(self) -> str:
        if self.saved:
            return "statistics from an earlier conversion"
        if self._text is None:
            return "the default mix of code, tool calls, English and Chinese"
        return f"a text file's first {MAX_TOKENS:,} tokens at most"

    @cached_property
    def passages(self) -> list[list[int]]:
        config, encode = self.source.config, Encoder.of(self.source)
        tokens = TOKENS_PER_EXPERT * config.n_routed_experts // config.num_experts_per_tok
        length = min(PASSAGE_TOKENS, tokens // MIN_PASSAGES, config.max_position_embeddings)
        if self._text is None:
            return default_passages(encode, config.model_type, math.ceil(tokens / length), length)
        return encode.passages(encode(self._text)[:MAX_TOKENS], length)

    def digest(self) -> str:
        """A hash of all that decides the statistics. Whatever cannot be used is refused here."""
        if self.saved and self._reused:
            self._reused.check(self.source, self.saved)
            with open(self.saved, "rb") as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest()
        return hashlib.sha256(json.dumps([VERSION, self.passages]).encode()).hexdigest()

    def run(self, folder: Path, progress: Callable[[int], None]) -> CalibrationStatistics:
        """Leave the statistics in `folder`, going on from what it has. `progress` gets layers."""
        finished = folder / STATISTICS
        if finished.exists():
            statistics = CalibrationStatistics.load(finished)[0]
        else:
            statistics = self._reused or self._gather(folder, progress)
            statistics.save(finished)
        (folder / UNFINISHED_STATISTICS).unlink(missing_ok=True)
        return statistics

    def _gather(self, folder: Path, progress: Callable[[int], None]) -> CalibrationStatistics:
        source, unfinished = self.source, folder / UNFINISHED_STATISTICS
        if unfinished.exists():
            statistics, state = CalibrationStatistics.load(unfinished)
            watcher = Watcher(source, statistics)
            done, passages = _restore(state, self.passages)
        else:
            statistics = CalibrationStatistics(
                fingerprint(source), sum(map(len, self.passages)), {}, {}
            )
            watcher = Watcher(source, statistics)
            done, passages = 0, watcher.embed(self.passages)

        targets = architecture_of(source.config).drafter_inputs(source.config)
        saved_at = time.monotonic()
        for layer in range(done, source.config.num_hidden_layers):
            progress(layer)
            watcher.run_layer(layer, passages)
            watcher.finish()
            for passage in passages if layer in targets else ():
                passage.kept[layer] = mx.array(np.array(passage.streams[:, :DRAFTER_TOKENS]))
            if time.monotonic() - saved_at >= SAVE_SECONDS:
                statistics.save(unfinished, _state(layer + 1, passages))
                saved_at = time.monotonic()

        for hidden in watcher.collapse(passages):
            watcher.see("lm_head", hidden)
        watcher.finish()
        if source.drafter:
            watcher.run_drafter(passages, DRAFTER_TOKENS)
            watcher.finish()
        progress(source.config.num_hidden_layers)
        mx.clear_cache()  # gigabytes of activations, in sizes that the conversion will not ask for
        return statistics


def _state(done: int, passages: list[Passage]) -> Arrays:
    state = {"done": np.array(done)}
    for number, passage in enumerate(passages):
        parts = {"streams": passage.streams, "chosen": passage.chosen}
        parts |= {str(layer): streams for layer, streams in passage.kept.items()}
        state |= {f"{number}.{key}": np.asarray(x) for key, x in parts.items() if x is not None}
    return state


def _restore(state: Arrays, tokens: list[list[int]]) -> tuple[int, list[Passage]]:
    passages = []
    for number, ids in enumerate(tokens):
        names = [name for name in state if name.startswith(f"{number}.")]
        parts = {name.partition(".")[2]: mx.array(state.pop(name)) for name in names}
        streams, chosen = parts.pop("streams"), parts.pop("chosen", None)
        kept = {int(layer): array for layer, array in parts.items()}
        passages.append(Passage(mx.array([ids]), streams, chosen, kept))
    return int(state["done"]), passages
