"""A bounded set of slots in MLX's memory, filled with experts straight from the shards."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import mlx.core as mx
import numpy as np

from mlx_hyds.checkpoint.formats import format_of, raw_bytes
from mlx_hyds.checkpoint.parameters import StoredParameters
from mlx_hyds.checkpoint.reader import READS_IN_FLIGHT
from mlx_hyds.errors import InputError
from mlx_hyds.layers.moe import PROJECTIONS, Experts
from mlx_hyds.offload.residency import Residency
from mlx_hyds.offload.uncached import read_uncached

# Prefill needs nearly every expert once. Reading a few at a time keeps it from emptying the pool.
WAVE = 16
# For residency, a whole chunk of a prompt weighs as much as this many decoded tokens.
MAX_TOKENS_COUNTED = 32


class Pool:
    """The slots shared by `layers`, whose experts all have one format.

    Expert e of the n-th of them is number n x experts + e.
    """

    def __init__(
        self, like: Experts, layers: Sequence[str], source: StoredParameters, slots: int
    ) -> None:
        self.per_layer = len(like.gate_proj.weight)
        self.residency = Residency(len(layers) * self.per_layer, slots, len(layers))
        self._weights = [
            [source.weights[f"{layer}.{projection}.weight"] for projection in PROJECTIONS]
            for layer in layers
        ]
        self._folder, self._tensors = source.folder.absolute(), source.checkpoint.tensors
        self._as_loaded = {file: (self._folder / file).stat() for file in source.checkpoint.shards}
        self._readers = ThreadPoolExecutor(READS_IN_FLIGHT, "experts")
        self._filling: dict[int, list[Future]] = {}
        self.in_use: list[mx.array] = []  # outputs whose computation reads the slots

        # The same modules as resident experts have, so the same kernels run them.
        self.experts = copy.deepcopy(like)
        self._memory = []
        for projection in PROJECTIONS:
            linear = self.experts[projection]
            names = format_of(linear).ARRAYS
            for name in names:
                linear[name] = mx.zeros((slots, *linear[name].shape[1:]), linear[name].dtype)
            self._memory.append([raw_bytes(linear[name]).reshape(slots, -1) for name in names])

    def prefetch(self, experts: np.ndarray) -> None:
        """Starts to read distinct `experts`, if they leave room for those needed before them."""
        slots = self.residency.slot_of[experts]
        if 2 * (len(experts) + len(self._filling)) <= len(self.residency.expert_in):
            self._start(experts[slots < 0], keep=slots[slots >= 0])

    def waves(self, chosen: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the experts in `chosen` [tokens, k], each once, in groups that are in their slots.

        The next group is being read meanwhile. Put what is computed from a group into `in_use`.
        """
        needed, times = np.unique(chosen, return_counts=True)
        self.residency.use(needed, times * min(MAX_TOKENS_COUNTED / len(chosen), 1))
        slot_of, capacity = self.residency.slot_of, len(self.residency.expert_in)
        ready, missing = needed[slot_of[needed] >= 0], needed[slot_of[needed] < 0]
        while len(ready) or len(missing):
            coming, missing = np.split(missing, [min(WAVE, capacity - len(ready))])
            self._start(coming, keep=slot_of[ready])
            if len(ready):
                self._finish(slot_of[ready])
                yield ready
            ready = coming

    def _start(self, experts: np.ndarray, keep: np.ndarray) -> None:
        mx.eval(self.in_use)
        self.in_use = []
        if not len(experts):
            return
        with_prefetched = np.union1d(keep, list(self._filling)).astype(int)
        if len(with_prefetched) + len(experts) <= len(self.residency.expert_in):
            keep = with_prefetched
        try:
            slots = self.residency.admit(experts, keep)
            for expert, slot in zip(experts.tolist(), slots.tolist(), strict=True):
                wait(self._filling.get(slot, []))
                reads = self._filling[slot] = []
                for file, offset, memory in self.ranges(expert, slot):
                    reads.append(self._readers.submit(self._read, file, offset, memory))
        except BaseException:  # an interrupt must not leave slots that claim what they lack
            self._abandon_reads(self.residency.slot_of[experts])
            raise

    def _read(self, file: str, offset: int, memory: memoryview) -> None:
        """Refuses a shard that was edited or replaced: its experts would join another model's."""
        path, then = self._folder / file, self._as_loaded[file]
        now = read_uncached(path, offset, memory)
        if (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            raise InputError(f"{path} has changed since it was loaded: load the model again")

    def _abandon_reads(self, also: Iterable[int] = ()) -> None:
        slots = [*self._filling, *(slot for slot in also if slot >= 0)]
        self.residency.vacate(np.array(slots, int))
        wait([read for reads in self._filling.values() for read in reads])
        self._filling.clear()

    def ranges(self, expert: int, slot: int) -> Iterator[tuple[str, int, memoryview]]:
        """The file and offset of each of an expert's tensors, and its place in `slot`."""
        layer, index = divmod(expert, self.per_layer)
        for weight, memory in zip(self._weights[layer], self._memory, strict=True):
            piece, row = divmod(index * weight.shape[1], weight.rows // len(weight.pieces))
            stored, first = weight.pieces[piece]
            spans = stored.spans(first + row, first + row + weight.shape[1])
            for (name, start, _), slots in zip(spans, memory, strict=True):
                tensor = self._tensors[name]
                yield tensor.file, tensor.offset + start * tensor.row_bytes, slots[slot].data

    def _finish(self, slots: np.ndarray) -> None:
        for slot in slots.tolist():
            for read in self._filling.get(slot, []):
                if error := read.exception():
                    self._abandon_reads()
                    raise InputError(f"cannot read an expert from the disk: {error}")
            self._filling.pop(slot, None)
