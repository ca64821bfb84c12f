"""Memory that a streamed model's pools lend to a long prompt, for larger chunks.

Every chunk reads nearly all absent experts, so larger ones read less for each token. But part of
an array cannot be freed, so the pools are emptied to lend, and have to be filled again afterwards.
"""

import gc

import mlx.core as mx

from mlx_hyds.engine.chunks import ChunkSizes
from mlx_hyds.models.budget import BASE_CHUNK
from mlx_hyds.models.tracing import Replays
from mlx_hyds.runtime.model import LoadedModel

# While a prompt's token is multiplied by this many of its experts' weights, and by their share of
# the rest, an SSD reads a byte. By the cost model it is 290 to 380 for an M5 Pro and an M4 Max.
WEIGHTS_PER_BYTE_READ = 300
# However fast the disk, each chunk loses the time of this share of its reads: to wrong guesses, to
# the host, and to tiles that its experts' rows do not fill. Fitted to `benchmarks.large_models`.
NEVER_HIDDEN = 0.2


class Loan:
    """At most one prompt borrows at a time, and only if that saves more reading than it costs."""

    def __init__(self, model: LoadedModel, chunks: ChunkSizes) -> None:
        self._model, self._chunks = model, chunks
        self._slots = [pool.capacity for pool in model.pools]  # when nothing is lent
        self.nbytes = 0
        self.borrower: object | None = None

    def chunk_size(self, prompt: object, context: int, left: int, spare_bytes: int) -> int:
        """`ChunkSizes.largest`, with a loan if that pays."""
        largest = self._chunks.largest
        if prompt is self.borrower and (size := largest(context, left, self.nbytes)) > BASE_CHUNK:
            return size
        self.release(prompt)
        self.collect()
        own = largest(context, left, spare_bytes)
        if self.borrower is not None or not self._slots:
            return own
        size = largest(context, left, self._most_bytes())
        if size <= max(own, BASE_CHUNK) or not self._pays(left, own, size):
            return own
        self.borrower, self.nbytes = prompt, self._chunks.extra_bytes(size)
        share = self.nbytes / self._most_bytes()
        pairs = zip(self._slots, self._least_slots(), strict=True)
        self._resize([int(whole - share * (whole - least)) for whole, least in pairs])
        return size

    def release(self, prompt: object) -> None:
        """Notes that a prompt needs no loan. It cannot fail, and leaves the work to `collect`."""
        if prompt is self.borrower:
            self.borrower = None

    def collect(self, refill: bool = True) -> None:
        """Takes back what no prompt uses any more. A `refill` reads the most used experts."""
        if self.nbytes and self.borrower is None:
            self._resize(self._slots)
            self.nbytes = 0
            for pool in self._model.pools if refill else ():
                pool.fill()

    def _least_slots(self) -> list[int]:
        """A pool keeps half of its slots, and a whole layer's if it has them."""
        pairs = zip(self._slots, self._model.pools, strict=True)
        return [min(max(whole // 2, pool.per_layer), whole) for whole, pool in pairs]

    def _most_bytes(self) -> int:
        return self._bytes(self._slots) - self._bytes(self._least_slots())

    def _bytes(self, slots: list[int]) -> int:
        return sum(n * pool.slot_bytes for n, pool in zip(slots, self._model.pools, strict=True))

    def _pays(self, tokens: int, small: int, large: int) -> bool:
        """Whether `large` chunks leave the GPU waiting for fewer bytes, with the refill counted."""
        config, pools = self._model.config, self._model.pools
        held = self._bytes(self._slots)
        total = self._bytes([len(pool.layers) * pool.per_layer for pool in pools])
        choices = config.num_experts_per_tok * sum(len(pool.layers) for pool in pools)
        weights = choices * 3 * config.hidden_size * config.moe_intermediate_size

        def waited_for(absent: int, chunk: int) -> float:
            hidden = chunk * weights / WEIGHTS_PER_BYTE_READ
            return tokens / chunk * max(absent - hidden, NEVER_HIDDEN * absent)

        lent = self._chunks.extra_bytes(large)
        return waited_for(total - held + lent, large) + held < waited_for(total - held, small)

    def _resize(self, slots: list[int]) -> None:
        model = self._model
        if model.replays is not None:
            model.replays = Replays()  # traces hold the pools' arrays
        gc.collect()
        mx.synchronize()  # an abandoned chunk may still hold its scratch
        for pool, count in zip(model.pools, slots, strict=True):
            pool.resize(count)
