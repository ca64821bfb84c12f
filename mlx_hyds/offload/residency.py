"""Decides which experts stay in memory."""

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

    def use(self, experts: np.ndarray, times: np.ndarray | float = 1.0) -> None:
        """Counts a use of one layer's distinct `experts`."""
        self._worth *= self._growth  # new uses count for more, which spares fading all the old
        if self._worth > 1e100:
            self._uses, self._worth = self._uses / self._worth, 1.0
        self._uses[experts] += times * self._worth
        held = int((self.slot_of[experts] >= 0).sum())
        self.hits, self.misses = self.hits + held, self.misses + len(experts) - held

    def admit(self, experts: np.ndarray, keep: np.ndarray) -> np.ndarray:
        """Slots for `experts`, taken from the least used but never from the slots in `keep`."""
        uses = np.where(self.expert_in >= 0, self._uses[self.expert_in], -1)
        uses[keep] = np.inf
        slots = np.argpartition(uses, len(experts) - 1)[: len(experts)]
        self.evictions += int((self.expert_in[slots] >= 0).sum())
        self.vacate(slots)
        self.expert_in[slots], self.slot_of[experts] = experts, slots
        return slots

    def vacate(self, slots: np.ndarray) -> None:
        held = self.expert_in[slots]
        self.slot_of[held[held >= 0]] = -1
        self.expert_in[slots] = -1
