"""A run that measures the mean square of every input of every matrix."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_hyds.converter.calibration.statistics import MIN_TOKENS, CalibrationStatistics
from mlx_hyds.converter.layerwise import DeferredMoE, Expert, Runner
from mlx_hyds.converter.source import Source
from mlx_hyds.errors import InputError
from mlx_hyds.models.network import Network

SAMPLE_TOKENS = 256  # of its layer's, to run through an expert that few chose


class Watched(nn.Module):
    """A linear layer that shows each of its inputs to `see`."""

    traceable = False

    def __init__(self, linear: nn.Module, see: Callable[[mx.array], None]) -> None:
        super().__init__()
        self.linear, self.see = linear, see

    def __call__(self, x: mx.array) -> mx.array:
        self.see(x)
        return self.linear(x)


class Watcher(Runner):
    """Adds what it has seen to `statistics` at each `finish`."""

    def __init__(self, source: Source, statistics: CalibrationStatistics) -> None:
        super().__init__(source)
        self.statistics = statistics
        # Both are by matrix: its module's path, and its number in a stack of experts or heads.
        self._sums: dict[tuple[str, int], Any] = defaultdict(float)
        self._rows: dict[tuple[str, int], int] = defaultdict(int)
        self._unevaluated: list[tuple[str, int, int, mx.array]] = []

    def see(self, path: str, x: mx.array, first: int = 0, matrices: int = 1) -> None:
        """The inputs `x` of the matrices from number `first` on, whose axis leads."""
        x = x.reshape(matrices, -1, x.shape[-1])
        self._unevaluated.append((path, first, x.shape[1], mx.square(x).sum(axis=1)))

    def evaluate(self, *arrays: object, under: str = "") -> None:
        seen = [each for each in self._unevaluated if each[0].startswith(under)]
        self._unevaluated = []
        mx.eval(arrays, [sums for *_, sums in seen])
        for path, first, rows, sums in seen:
            for number, each in enumerate(np.array(sums, np.float64), first):
                self._sums[path, number] += each
                self._rows[path, number] += rows

    def finish(self) -> None:
        self.evaluate()
        means = defaultdict(list)
        for key in sorted(self._sums):
            means[key[0]].append(self._sums.pop(key) / self._rows.pop(key))
        self.statistics.mean_squares |= {k: np.array(v, np.float32) for k, v in means.items()}
        if path := self.statistics.unsound():
            raise InputError(f"the inputs of {path!r} overflow in calibration")

    def prepare(self, network: Network, prefix: str) -> list[DeferredMoE]:
        for path, parent in network.named_modules():
            for key, child in parent.children().items():
                weight = self.source.weights.get(name := f"{path}.{key}.weight")
                if weight and weight.quantizable and name.startswith(prefix):
                    heads = weight.rows // weight.shape[-2]
                    parent[key] = self._watched(f"{path}.{key}", child, heads)
        return super().prepare(network, prefix)

    def _watched(self, path: str, module: nn.Module, heads: int) -> nn.Module:
        if isinstance(module, nn.Embedding):
            return module
        return Watched(module, lambda x: self.see(path, x, matrices=heads))

    def expert_ran(self, moe: DeferredMoE, expert: Expert, x: mx.array, hidden: mx.array) -> None:
        self.see(f"{moe.path}.gate_proj", x, expert.number)
        self.see(f"{moe.path}.down_proj", hidden, expert.number)

    def expert_done(self, moe: DeferredMoE, expert: Expert, x: mx.array, chosen_by: int) -> None:
        counts = np.zeros(self.source.config.n_routed_experts, np.int64)
        self.statistics.choices.setdefault(moe.path, counts)[expert.number] = chosen_by
        if chosen_by < MIN_TOKENS:
            # No two experts share hidden channels, so the layer's mean would say nothing about
            # this one's `down_proj`. It runs on tokens from all over the text instead.
            for projection in ("gate_proj", "down_proj"):
                key = f"{moe.path}.{projection}", expert.number
                self._sums[key] = self._rows[key] = 0
            sample = x[mx.array(np.linspace(0, len(x) - 1, min(len(x), SAMPLE_TOKENS), dtype=int))]
            self.expert_ran(moe, expert, sample, expert.hidden(sample))
            self.evaluate()
