"""Decides which experts stay in memory."""

from collections.abc import Container, Mapping
from heapq import heapify, heappop, heappush

import numpy as np

HALF_LIFE = 64  # tokens after which a use counts half


class Residency:
    """Which expert is in which slot: least-frequently-used eviction, with decay.

    LRU would fail: a token walks through all layers in order, so a cache smaller than a
    token's experts would drop each just before its next use.
    """

    def __init__(self, experts: int, slots: int, layers: int) -> None:
        self.slot_of = np.full(experts, -1)
        self.expert_in = np.full(slots, -1)
        self.hits = self.misses = self.evictions = 0
        # Evicted experts keep their counts, so that a popular one is not evicted again at once.
        self._uses = np.zeros(experts)
        self._worth, self._growth = 1.0, 2 ** (1 / (HALF_LIFE * layers))
        self._heap: list[tuple[float, int]] = []
        self._rank_slots()

    def use(self, experts: np.ndarray, times: np.ndarray | float = 1.0) -> None:
        """Counts a use of one layer's distinct `experts`."""
        self._age()
        self._uses[experts] += times * self._worth
        held = int(np.count_nonzero(self.slot_of[experts] >= 0))
        self.hits, self.misses = self.hits + held, self.misses + len(experts) - held

    def use_held(self, slots: list[int]) -> None:
        """`use`, for a layer whose choices were all found, in these `slots`. It is much quicker."""
        self._age()
        for slot in slots:
            self._uses[self.expert_in.item(slot)] += self._worth
        self.hits += len(set(slots))

    @property
    def uses(self) -> np.ndarray:
        """Of each expert, as far as they have not faded."""
        return self._uses / self._worth

    def add_uses(self, uses: np.ndarray) -> None:
        """Counts an earlier run's `uses` of each expert."""
        self._uses += uses * self._worth

    def admit(self, experts: np.ndarray, keep: Container[int]) -> list[int]:
        """Slots for `experts`, taken from the least used but never from the slots in `keep`."""
        slots: list[int] = []
        kept = []
        while len(slots) < len(experts):
            uses, slot = heappop(self._heap)
            if slot in keep:
                kept.append(slot)
            elif uses < self._uses_of(slot):
                heappush(self._heap, (self._uses_of(slot), slot))
            else:
                slots.append(slot)
        for expert, slot in zip(experts.tolist(), slots, strict=True):
            if (evicted := self.expert_in[slot]) >= 0:
                self.slot_of[evicted] = -1
                self.evictions += 1
            self.expert_in[slot], self.slot_of[expert] = expert, slot
        for slot in kept + slots:
            heappush(self._heap, (self._uses_of(slot), slot))
        return slots

    def vacate(self, slots: set[int]) -> None:
        for slot in slots:
            self.slot_of[self.expert_in[slot]], self.expert_in[slot] = -1, -1
        self._heap = [(-1.0, entry[1]) if entry[1] in slots else entry for entry in self._heap]
        heapify(self._heap)

    def most_used_first(self, experts: np.ndarray) -> np.ndarray:
        return experts[np.argsort(-self._uses[experts], kind="stable")]

    def reset(self, held: Mapping[int, int]) -> None:
        """Empties all slots but those in `held`, which gives the expert of each."""
        self.slot_of[:], self.expert_in[:] = -1, -1
        for slot, expert in held.items():
            self.expert_in[slot], self.slot_of[expert] = expert, slot
        self._rank_slots()

    def resize(self, slots: int) -> None:
        """Makes so many empty slots. The experts' uses stay."""
        self.expert_in = np.full(slots, -1)
        self.reset({})

    def _age(self) -> None:
        self._worth *= self._growth  # new uses count for more, which spares fading all the old
        if self._worth > 1e100:
            self._uses, self._worth = self._uses / self._worth, 1.0
            self._rank_slots()

    def _rank_slots(self) -> None:
        """Makes a heap of the slots by their uses. Those only grow, so a use need not touch it:
        an entry that is out of date is put right when it comes to the top."""
        self._heap = [(self._uses_of(slot), slot) for slot in range(len(self.expert_in))]
        heapify(self._heap)

    def _uses_of(self, slot: int) -> float:
        expert = self.expert_in.item(slot)
        return self._uses.item(expert) if expert >= 0 else -1.0
