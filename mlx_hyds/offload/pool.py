"""A bounded set of slots in MLX's memory, filled with experts straight from the shards."""

import copy
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_hyds.checkpoint.formats import format_of, raw_bytes
from mlx_hyds.checkpoint.parameters import StoredParameters
from mlx_hyds.checkpoint.reader import READS_IN_FLIGHT
from mlx_hyds.layers.moe import PROJECTIONS, Experts
from mlx_hyds.offload.residency import Residency
from mlx_hyds.offload.tables import SlotTables
from mlx_hyds.offload.uncached import ShardReader

WAVE = 16  # the experts read at a time when a step needs more of a layer than the pool holds
# For residency, a whole chunk of a prompt weighs as much as this many decoded tokens.
MAX_TOKENS_COUNTED = 32
RECENT_TOKENS = 128  # a chunk's last have half of that weight, since a reply goes on from them
# From this share of a layer's experts on, a chunk needs enough of the next layer's to guess them.
READ_AHEAD_SHARE = 1 / 3
LONG_CHUNK = 1024  # tokens; from here a chunk needs nearly all experts, and all are read ahead
TICK_SECONDS = 0.5e-3  # between two calls of what runs during a wait for the disk


class Guesses(NamedTuple):
    experts: np.ndarray  # of the next layer
    in_use: np.ndarray  # those of the layer that runs meanwhile


class Pool:
    """The slots shared by `layers`, whose experts all have one format.

    Expert e of the n-th of them is number n x experts + e. Give whatever is computed from the
    slots to `queue` or `queue_ahead`: no slot that it may read is written until it is computed.
    """

    def __init__(
        self,
        like: Experts,
        layers: Sequence[str],
        source: StoredParameters,
        slots: int,
        reader: ShardReader,
    ) -> None:
        self.per_layer, self.reader = len(like.gate_proj.weight), reader
        self.layers = layers
        self.residency = Residency(len(layers) * self.per_layer, slots, len(layers))
        self.tables = SlotTables(len(layers), self.per_layer)
        self.seconds_waited = 0.0  # for the disk
        self._weights = [
            [source.weights[f"{layer}.{projection}.weight"] for projection in PROJECTIONS]
            for layer in layers
        ]
        self._tensors = source.checkpoint.tensors
        self._threads = ThreadPoolExecutor(READS_IN_FLIGHT, "experts")
        self._filling: dict[int, list[Future]] = {}  # each slot's reads, until they are awaited
        self._in_doubt = False  # whether `residency` may name an expert that will never arrive
        self._guessed: int | None = None  # the layer that a chunk expects to run next
        self._guesses: Guesses | None = None  # for that layer, until they are started
        self._queued: list[mx.array] = []
        self._ahead: dict[int, mx.array] = {}  # by layer: outputs that read its table's slots

        # The same modules as resident experts have, so the same kernels run them.
        self.experts = copy.deepcopy(like)
        self._allocate(slots)

    @property
    def slot_bytes(self) -> int:
        return sum(array.shape[1] for arrays in self._memory for array in arrays)

    def resize(self, slots: int) -> None:
        """Empties the pool, and gives it other arrays. No trace may hold the old ones."""
        self._guessed, self._in_doubt = None, True
        self.tables.clear()
        self.drain()
        self._allocate(slots)
        self.residency.resize(slots)

    def _allocate(self, slots: int) -> None:
        linears = [self.experts[projection] for projection in PROJECTIONS]
        self._memory: list[list[np.ndarray]] = []
        for linear in linears:  # lazily, so that all the old arrays are gone before any is made
            for name in format_of(linear).ARRAYS:
                linear[name] = mx.zeros((slots, *linear[name].shape[1:]), linear[name].dtype)
        mx.clear_cache()
        self.capacity, self._memory = (
            slots,
            [
                [raw_bytes(linear[name]).reshape(slots, -1) for name in format_of(linear).ARRAYS]
                for linear in linears
            ],
        )

    def queue(self, output: mx.array) -> None:
        """Starts to compute an `output` that reads the slots, and then to read a chunk's guesses:
        handing them to the threads takes milliseconds, for which the GPU must not be idle."""
        self._queued.append(output)
        mx.async_eval(output)
        if guesses := self._guesses:
            self._guesses = None
            self._start_if_few(*guesses)

    def queue_ahead(self, layer: int, output: mx.array) -> None:
        """Starts to compute an `output` that reads whatever slots the layer's table names.

        Other layers' experts can be read into the pool meanwhile.
        """
        self._ahead[layer] = output
        mx.async_eval(output)

    def wait_for(self, layer: int) -> None:
        """Waits for what was queued ahead for a layer."""
        try:
            mx.eval(self._ahead.get(layer))
        except Exception:  # the GPU has given it up, and reads no more
            del self._ahead[layer]
            raise
        self._ahead.pop(layer, None)

    def drain(self) -> None:
        """Waits for all that may read a slot."""
        for layer in list(self._ahead):
            self.wait_for(layer)
        self._settle()

    def note_hits(self, slots: list[int]) -> None:
        """A quicker `request`, for a layer whose choices the GPU has all found, in `slots`."""
        self._settle()
        self._guesses = None  # those of an interrupted chunk would evict what this step reads
        self.residency.use_held(slots)

    def request(self, layer: int, chosen: np.ndarray) -> np.ndarray:
        """Starts to read those of a layer's `chosen` experts [tokens, k] that are absent, and
        returns the pool's numbers of all. They must fit together."""
        needed = self._need(layer, chosen)
        self._start(needed[self.residency.slot_of[needed] < 0], keep=needed)
        return needed

    def slots_of(self, layer: int, chosen: np.ndarray) -> np.ndarray:
        """Where `chosen` experts are, or will be once they are read. -1 stays -1."""
        return np.where(chosen < 0, -1, self.residency.slot_of[chosen + layer * self.per_layer])

    def receive(self, experts: np.ndarray, tick: Callable[[], None] | None = None) -> None:
        """Waits until the requested `experts` are read, and calls `tick` now and then meanwhile."""
        self._finish(self.residency.slot_of[experts].tolist(), tick)

    def collect(self, layer: int) -> bool:
        """Puts the experts that have arrived in the layer's table. Tells if more are to come."""
        if self._in_doubt:
            self._settle()
        slots = self._filling_in(layer)
        arrived = [slot for slot in slots if all(read.done() for read in self._filling[slot])]
        self._finish(arrived)
        return len(arrived) < len(slots)

    def fetch(self, layer: int, chosen: np.ndarray) -> np.ndarray:
        """The slots of a layer's `chosen` experts [tokens, k], once all are in them. -1 stays -1.

        They must fit together.
        """
        self._guess_next(layer, len(chosen), self.request(layer, chosen))
        self._finish(self._filling_in(layer))
        return self.slots_of(layer, chosen)

    def hits_then_misses(self, layer: int, chosen: np.ndarray) -> Iterator[np.ndarray]:
        """`fetch` in up to two `waves`, so that the GPU has work while absent experts are read."""
        self._guess_next(layer, len(chosen), self.request(layer, chosen))
        self.collect(layer)
        hits = self.tables.on_host[layer][chosen]
        if (hits >= 0).any():
            yield hits
        self._finish(self._filling_in(layer))
        if ((misses := np.where(hits < 0, self.slots_of(layer, chosen), -1)) >= 0).any():
            yield misses

    def waves(self, layer: int, chosen: np.ndarray) -> Iterator[np.ndarray]:
        """`fetch` for experts that do not fit together: each result has the slots of some of them,
        and -1 for the others. The next are being read meanwhile."""
        needed, slot_of = self._need(layer, chosen), self.residency.slot_of
        numbers = np.where(chosen < 0, -1, chosen + layer * self.per_layer)
        ready, missing = needed[slot_of[needed] >= 0], needed[slot_of[needed] < 0]
        self._finish(self._filling_in(layer))
        while len(ready) or len(missing):
            coming, missing = np.split(missing, [min(WAVE, self.capacity - len(ready))])
            self._settle()
            self._start(coming, keep=ready)
            if len(ready):
                self._finish(slot_of[ready].tolist())
                yield np.where(np.isin(numbers, ready), slot_of[numbers], -1)
            ready = coming

    def prefetch(self, experts: np.ndarray, keep: Sequence[int] | np.ndarray = ()) -> np.ndarray:
        """Starts to read distinct `experts`, if that leaves half of the pool as it is. Returns
        those that it reads."""
        self._settle()
        return self._start_if_few(experts, keep)

    def warm(self, uses: np.ndarray) -> None:
        """Fills an empty pool with the experts that have the most `uses`, and counts those."""
        self.residency.add_uses(uses)
        self.fill()

    def fill(self) -> None:
        """Fills an empty pool with the experts that have been used most."""
        residency = self.residency
        best = residency.most_used_first(np.flatnonzero(residency.uses))[: self.capacity]
        coming = best[:0]
        for start in range(0, len(best) + WAVE, WAVE):
            ready, coming = coming, np.sort(best[start : start + WAVE])
            self._start(coming, keep=ready)
            self.receive(ready)

    def ranges(self, expert: int, slot: int) -> Iterator[tuple[str, int, np.ndarray]]:
        """The file and offset of each of an expert's tensors, and its place in `slot`."""
        layer, index = divmod(expert, self.per_layer)
        for weight, memory in zip(self._weights[layer], self._memory, strict=True):
            piece, row = divmod(index * weight.shape[1], weight.rows // len(weight.pieces))
            stored, first = weight.pieces[piece]
            spans = stored.spans(first + row, first + row + weight.shape[1])
            for (name, start, _), slots in zip(spans, memory, strict=True):
                tensor = self._tensors[name]
                yield tensor.file, tensor.offset + start * tensor.row_bytes, slots[slot]

    def _need(self, layer: int, chosen: np.ndarray) -> np.ndarray:
        """The numbers of the distinct experts in `chosen`. Notes that they, and no others of this
        layer, are needed."""
        self._settle()
        guessed, self._guessed = self._guessed, None
        self._guesses = None
        if guessed is not None and guessed != layer:  # it may never run, as an idle drafter's
            self._cancel(set(self._filling_in(guessed)))
            self._finish(self._filling_in(guessed))
        times: np.ndarray = np.bincount(chosen.ravel() + 1)[1:]
        (distinct,) = times.nonzero()
        needed = distinct + layer * self.per_layer
        if len(chosen) > RECENT_TOKENS:
            recent = np.bincount(chosen[-RECENT_TOKENS:].ravel() + 1, minlength=len(times) + 1)[1:]
            times = (times + recent * len(chosen) / RECENT_TOKENS) / 2
        self.residency.use(needed, times[distinct] * min(MAX_TOKENS_COUNTED / len(chosen), 1))
        if guessed == layer:
            self._cancel(set(self._filling_in(layer)) - self._slots_of(needed))
        return needed

    def _guess_next(self, layer: int, tokens: int, needed: np.ndarray) -> None:
        """For a chunk of a prompt, notes the next layer's most used experts for `queue` to read.

        The disk works on those until that layer's router has run, and the rest is then dropped.
        """
        if tokens > MAX_TOKENS_COUNTED and len(needed) >= READ_AHEAD_SHARE * self.per_layer:
            self._guessed, after = layer + 1, (layer + 1) * self.per_layer
            following = np.arange(after, min(after + self.per_layer, len(self.residency.slot_of)))
            count = self.per_layer if tokens >= LONG_CHUNK else len(needed)
            self._guesses = Guesses(self.residency.most_used_first(following)[:count], needed)

    def _cancel(self, slots: set[int]) -> None:
        """Empties those of `slots` that have a read which has not yet begun."""
        self._in_doubt = True
        begun = {slot: [x for x in self._filling[slot] if not x.cancel()] for slot in slots}
        if cut := {slot for slot in slots if len(begun[slot]) < len(self._filling[slot])}:
            for slot in cut:
                wait(begun[slot])  # they are still writing to it
                del self._filling[slot]
            self.residency.vacate(cut)
        self._in_doubt = False

    def _settle(self) -> None:
        """Waits for the GPU. After an error or an interrupt, empties all slots that are not whole.

        That is done here rather than in a handler, which a second interrupt could cut short.
        """
        if queued := self._queued:
            try:
                mx.eval(queued)
            except Exception:  # the GPU has given it up, and reads no more
                queued.clear()
                raise
            queued.clear()
        if self._in_doubt:
            self._threads.shutdown(cancel_futures=True)
            self._threads, self._filling = ThreadPoolExecutor(READS_IN_FLIGHT, "experts"), {}
            self.residency.reset(self.tables.held())
            self._in_doubt = False

    def _slots_of(self, experts: Iterable[int]) -> set[int]:
        return set(map(self.residency.slot_of.item, experts)) - {-1}

    def _start_if_few(self, experts: np.ndarray, keep: Sequence[int] | np.ndarray) -> np.ndarray:
        if 2 * (len(experts) + len({*self._filling, *self._slots_of(keep)})) > self.capacity:
            return experts[:0]
        absent = experts[self.residency.slot_of[experts] < 0]
        self._start(absent, keep=[*keep, *experts])
        return absent

    def _start(self, experts: np.ndarray, keep: Iterable[int]) -> None:
        """Starts to read absent `experts`, without evicting those in `keep`. What was given to
        `queue` since the last `_settle` must read no others."""
        if not len(experts):
            return
        kept = self._slots_of(keep)
        in_use = (self.tables.on_host[layer].tolist() for layer in self._ahead)
        spared = kept.union(self._filling, *in_use) - {-1}
        if len(spared) + len(experts) > self.capacity:  # what runs or is read ahead must make room
            self.drain()
            self._finish(list(self._filling))
            spared = kept
        self._in_doubt = True
        slots = self.residency.admit(experts, spared)
        for expert, slot in zip(experts.tolist(), slots, strict=True):
            self.tables.remove(slot)
            self._filling[slot] = [
                self._threads.submit(self.reader.read, *each) for each in self.ranges(expert, slot)
            ]
        self._in_doubt = False

    def _filling_in(self, layer: int) -> list[int]:
        expert_in = self.residency.expert_in.item
        return [slot for slot in self._filling if expert_in(slot) // self.per_layer == layer]

    def _finish(self, slots: list[int], tick: Callable[[], None] | None = None) -> None:
        for slot in filter(self._filling.__contains__, slots):
            start = time.perf_counter()
            while tick and wait(self._filling[slot], TICK_SECONDS).not_done:
                tick()
            for read in self._filling[slot]:
                if error := read.exception():
                    self._in_doubt = True
                    # Not an `InputError`, which a server would blame on the request.
                    raise OSError(f"cannot read an expert from the disk: {error}")
            self.seconds_waited += time.perf_counter() - start
            self.tables.enter(self.residency.expert_in.item(slot), slot)
            del self._filling[slot]
