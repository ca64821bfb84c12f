"""Where the experts that are ready to run lie, in memory that the host writes and the GPU reads."""

import mlx.core as mx
import numpy as np

from mlx_hyds.checkpoint.formats import raw_bytes


class SlotTables:
    """For each layer, the slot of each expert whose reads have all ended well, or else -1.

    A table has one more entry, so that an expert of -1 has that slot too. Each change is one
    store, so no interrupt leaves a table half written.
    """

    def __init__(self, layers: int, per_layer: int) -> None:
        self.on_gpu = [mx.array(np.full(per_layer + 1, -1, np.int32)) for _ in range(layers)]
        self.on_host = [raw_bytes(table).view(np.int32) for table in self.on_gpu]
        self._per_layer = per_layer
        self._entry_of: dict[int, tuple[int, int]] = {}  # the last that named each slot

    def enter(self, expert: int, slot: int) -> None:
        layer, index = self._entry_of[slot] = divmod(expert, self._per_layer)
        self.on_host[layer][index] = slot

    def remove(self, slot: int) -> None:
        """Forgets what a slot holds, before it is written."""
        layer, index = self._entry_of.get(slot, (0, -1))
        if self.on_host[layer][index] == slot:
            self.on_host[layer][index] = -1

    def clear(self) -> None:
        for table in self.on_host:
            table[:] = -1

    def held(self) -> dict[int, int]:
        """The expert in each slot that has one."""
        slots = np.concatenate([table[:-1] for table in self.on_host]).tolist()
        return {slot: expert for expert, slot in enumerate(slots) if slot >= 0}
