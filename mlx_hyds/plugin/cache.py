"""mlx-lm's cache protocol."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import mlx.core as mx

from mlx_hyds.cache import Cache, saving
from mlx_hyds.cache.buffers import packing_for
from mlx_hyds.cache.cache import SNAPSHOT_INTERVAL
from mlx_hyds.draft.sampler import KeyedSampler
from mlx_hyds.errors import GarbageError, InputError
from mlx_hyds.models.budget import cache_size
from mlx_hyds.models.garbage import is_garbage, queue_extremes
from mlx_hyds.plugin import server
from mlx_hyds.plugin.late_check import LateCheck
from mlx_hyds.runtime.identity import Signer, version_1_identity
from mlx_hyds.runtime.model import LoadedModel


class ForeignCache(InputError):
    """A cache that other weights, or another `kv_bits`, have filled."""


class HydsCache(Cache):
    """A `Cache` with the methods that mlx-lm calls. Saved caches name it, so its name must stay."""

    unchecked: mx.array | None = None  # the last step's ids, if it was a decoding step
    # In a pipeline, the bytes of a row of so many tokens on all stages. mlx-lm's server evicts by
    # size, and ranks that kept different prompts would fall out of step.
    whole_row_bytes: Callable[[int], int] | None = None
    signer: Signer | None = None  # the weights that last ran on it
    sampler: KeyedSampler | None = None  # of its reply, when that runs alone in a batch

    def __init__(self, snapshot_interval: int = SNAPSHOT_INTERVAL) -> None:
        super().__init__(snapshot_interval)
        self.check_logits: LateCheck | None = LateCheck()

    def size(self) -> int:
        return self.offset

    def empty(self) -> bool:
        return self.offset == 0

    @property
    def nbytes(self) -> int:
        if self.whole_row_bytes is not None and not self.empty():
            return len(self.rows) * self.whole_row_bytes(self.offset)
        return sum(array.nbytes for array in self.arrays())

    @property
    def state(self) -> list[Any]:
        return saving.flatten(self)

    @state.setter
    def state(self, state: list[Any]) -> None:
        saving.restore(self, state)

    @classmethod
    def from_state(cls, state: list[Any]) -> Self:
        cache = cls()
        cache.state = state
        return cache

    def claim(self, model: LoadedModel) -> None:
        """Marks it as this model's, or refuses it if other weights have filled it."""
        signer = model.signer()
        if not self.empty() and (difference := self._difference(model, signer)):
            raise ForeignCache(f"the cache is from another model or adapter ({difference})")
        self.owner, self.signatures, self.signer = signer.identity, (signer.unhashed,), signer
        if model.stage is not None:
            self.whole_row_bytes = cache_size(model.config)

    def _difference(self, model: LoadedModel, signer: Signer) -> str | None:
        """What shows that other weights have filled it, if anything."""
        foreign = self.owner not in (None, signer.identity)
        if foreign and self.owner != version_1_identity(model, model.own_layers):
            return f"{self.owner}, where this is {signer.identity}"
        if self.signatures != (signer.unhashed,):
            self._complete_signatures()  # a loaded model may have filled it, from a copy
            if not all(map(signer.accepts, self.signatures)):
                return "some weights differ"
        return None

    def holds_garbage(self) -> bool:
        """It waits for the answer, so this is for a cache that is being put away."""
        return bool(is_garbage(queue_extremes(self)))

    def sign(self) -> None:
        """Vouches, for saving, that it is what its weights compute. Raises if it is garbage."""
        if self.holds_garbage():
            raise GarbageError
        self._complete_signatures()

    def _complete_signatures(self) -> None:
        """The first time, this reads the whole checkpoint."""
        if (signer := self.signer) is not None:
            self.signatures = tuple(
                signer.sign() if each == signer.unhashed else each for each in self.signatures
            )

    def to_quantized(self, group_size: int = 64, bits: int = 4) -> Self:
        self.pack(packing_for(bits, group_size))
        return self

    def empty_copy(self) -> Self:
        empty = super().empty_copy()
        empty.unchecked, empty.sampler, empty.check_logits = None, None, LateCheck()
        return empty

    @classmethod
    def merge(cls, caches: Sequence[Self]) -> Self:
        batch = cls.joined(caches)
        if server.is_generating():  # each reply is checked where it is read
            batch.check_logits = None
        return batch

    def become(self, other: Cache) -> None:
        super().become(other)
        self.sampler = None  # its rows may be other replies now

    def extend(self, other: Self) -> None:
        self.become(self.joined([self, other]))

    def filter(self, batch_indices: Sequence[int] | mx.array) -> None:
        self.become(self.select([int(index) for index in batch_indices]))

    def extract(self, idx: int) -> Self:
        single = self.select([idx])
        mx.async_eval(single.arrays())  # or it would keep the whole batch alive
        return single

    def prepare(
        self,
        *,
        lengths: Sequence[int] | None = None,
        right_padding: Sequence[int] | None = None,
        left_padding: Sequence[int] | None = None,
    ) -> None:
        if left_padding is not None and any(left_padding):
            raise InputError("batches must be padded on the right")
        self.unpadded = None if lengths is None else list(lengths)

    def finalize(self) -> None:
        self.unpadded = None
