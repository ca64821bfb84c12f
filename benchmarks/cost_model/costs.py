"""The cost of a pass: for each kernel the larger of its bytes and arithmetic, plus fixed time.

Every rate here is a published measurement of a kernel, taken as a share of what the chip can do.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean

from benchmarks.cost_model.chips import KnownChip
from benchmarks.cost_model.profile import Profile
from benchmarks.cost_model.workload import Matrices, Workload
from mlx_hyds.models.cache_layout import KeysSeen
from mlx_hyds.ops.attend import MAX_DECODE_QUERIES
from mlx_hyds.ops.attend_project import MAX_GROUP
from mlx_hyds.ops.runtime.kernel import ceil_div
from mlx_hyds.ops.runtime.linears import MAX_ROWS
from mlx_hyds.ops.runtime.slices import MAX_SCRATCH_ELEMENTS
from mlx_hyds.ops.runtime.tensor_units import TILE
from mlx_hyds.ops.sorted_experts import LONG_ROWS_PER_EXPERT

MATVEC_SHARE = 650 / 692  # of the bandwidth (omlx#2238)
ISSUE_SHARE = 0.8  # of the lanes' operations; an estimate
MATMUL_SHARE = 0.725  # of the peak FLOPS: 20.5 TFLOPS on an M3 Ultra (mlx#4246)
# Of int8's peak: 42 TOP/s on an M5 Pro with 16 cores (omlx#3548). That kernel decodes and rescales
# within its figure, and ours is charged for both on top.
INT8_SHARE = 0.79
TENSOR_ATTENTION_SHARE = 0.38  # of the tensor units' peak: 25 TFLOPS on an M5 Max (gmlx)
# A core can get 32 bytes a cycle from the L2 cache (metal-benchmarks). ds4's attention gets half.
CACHE_BYTES_PER_CYCLE = 16
COMMAND_BUFFER_SECONDS = 20e-6  # mlx#4521
SINKHORN_SECONDS = 5e-6  # what ds4's 39 µs a layer leave for each, after launches and bytes
# An estimate, for each token, layer and hidden channel: norms, streams, and rows sorted by expert.
ELEMENTWISE_BYTES = 370

MATMUL_TILE, INT8_TILE = 32, 64
ROUNDING_BYTES = 3  # for each input: it is read, and its code is written
CODE_BYTES = 1  # where attention rounds it. That takes longer than the counted arithmetic
SORTED_FROM_ROWS = 4  # for each expert; with fewer, MLX does not share its weights between them
KEY_BYTES = 2  # of one channel


@dataclass
class Costs:
    """By kernel, or by kind of fixed cost."""

    seconds: Counter[str] = field(default_factory=Counter)
    nbytes: Counter[str] = field(default_factory=Counter)  # of weights and cache, each read once

    def add(self, name: str, *bounds: float, nbytes: float = 0) -> None:
        """Work that takes as long as the largest of its `bounds`."""
        self.seconds.update({name: max(bounds)})
        self.nbytes.update({name: nbytes})

    def __add__(self, other: "Costs") -> "Costs":
        return Costs(self.seconds + other.seconds, self.nbytes + other.nbytes)

    @property
    def total(self) -> float:
        return self.seconds.total()


@dataclass(frozen=True)
class Passes:
    """Prices the passes of one model, by one engine, on one chip."""

    workload: Workload
    chip: KnownChip
    profile: Profile

    @property
    def launch_seconds(self) -> float:
        return self.profile.launch_seconds * self.chip.launch_factor

    def step(self, context: int, rows: int = 1, requests: int = 1) -> Costs:
        """Decoding a token for each request, or with more `rows` verifying its drafts."""
        work, layers = self.workload, self.workload.config.num_hidden_layers
        costs = self.products([*work.trunk, *work.head], rows, requests)
        costs += self.attention(work.config.keys_seen(context), rows, requests)
        return costs + self.fixed(layers, rows * requests)

    def chunk(self, start: int, tokens: int) -> Costs:
        """Prefilling `tokens` after `start` cached ones."""
        work, config = self.workload, self.workload.config
        layers = config.num_hidden_layers
        along = [config.keys_seen(start + 1 + tokens * (2 * n + 1) // 16) for n in range(8)]
        keys = KeysSeen(*(round(fmean(counts)) for counts in zip(*along, strict=True)))
        costs = self.products(work.trunk, tokens) + self.attention(keys, tokens)
        moved = tokens * layers * config.hidden_size * ELEMENTWISE_BYTES
        costs.add("elementwise", moved / (MATVEC_SHARE * self.chip.bandwidth))
        costs.add("launches", layers * self.profile.prefill_launches * self.launch_seconds)
        return costs

    def products(self, matrices: Iterable[Matrices], tokens: int, requests: int = 1) -> Costs:
        """Multiplying so many consecutive `tokens` of each request by `matrices`.

        A matvec's first row may hide behind its bytes. Further rows are charged in full: they
        take registers, which leaves fewer threads to hide the loads.
        """
        costs, rows = Costs(), tokens * requests
        for part in matrices:
            copies, arithmetic = (
                self._experts(part, tokens, requests) if part.routed else self._dense(part, rows)
            )
            if tokens > MAX_ROWS:  # the tuner keeps the faster
                arithmetic = min(arithmetic, self._int8(part, rows, copies))
            further = self._further_rows(part, rows)
            share = self.profile.expert_share if part.routed else MATVEC_SHARE
            nbytes = copies * part.nbytes
            memory = nbytes / (share * self.chip.bandwidth)
            costs.add(part.kernel, memory + further, copies * arithmetic, nbytes=nbytes)
            if part.format.hadamard and part.kernel == "experts_down":
                layers = part.outputs / self.workload.config.hidden_size
                launches = 2 + (1 < rows <= self.profile.matvec_rows)  # a verify must sort first
                costs.add("hadamard_choices", launches * layers * self.launch_seconds)
        return costs

    def attention(self, keys: KeysSeen, queries: int, requests: int = 1) -> Costs:
        """Scoring, choosing and attending, for so many `queries` a request that each see `keys`."""
        config, chip, profile, costs = self.workload.config, self.chip, self.profile, Costs()
        decoding, rows = queries <= MAX_DECODE_QUERIES, queries * requests

        def add(name: str, channels: int, flops: float, share: float, loads: float) -> None:
            tensor = chip.tensor_units and profile.attends_on_tensor_units and not decoding
            rate = chip.peak_flops(tensor) * (TENSOR_ATTENTION_SHARE if tensor else share)
            each = channels * KEY_BYTES
            nbytes = requests * each
            loading = rows * each * loads / (chip.cores * chip.clock * CACHE_BYTES_PER_CYCLE)
            costs.add(name, nbytes / chip.bandwidth, loading, rows * flops / rate, nbytes=nbytes)

        flops = 2 * config.num_attention_heads * (keys.attended + keys.values)
        loads = profile.key_loads if decoding else config.num_attention_heads / TILE
        add("attend", keys.attended, flops, profile.attention_share, loads)
        flops = 2 * config.index_n_heads * keys.scored
        add("index_scores", keys.scored, flops, profile.indexer_share, decoding)
        if not decoding:  # the tuner keeps the faster
            whole = costs.seconds["index_scores"]
            costs.seconds["index_scores"] = min(whole, self._int8_indexer(whole, keys, rows))
        costs.add("top_k", keys.selections * profile.top_k_seconds * ceil_div(rows, chip.cores))
        return costs

    def fixed(self, layers: float, rows: int = 1) -> Costs:
        """What decoding costs in that many layers however little they read."""
        profile, chip, costs = self.profile, self.chip, Costs()
        launches = profile.dependent_launches + (profile.fused_launches if rows > 1 else 0)
        costs.add("launches", layers * launches * self.launch_seconds)
        if rows == 1:
            cache_rate = chip.cores * chip.clock * CACHE_BYTES_PER_CYCLE
            costs.add("hyper_collapse", layers * profile.repeated_bytes / cache_rate)
        costs.add("command buffers", layers * profile.command_buffers * COMMAND_BUFFER_SECONDS)
        if self.workload.config.mixing.sinkhorn_rounds:
            costs.add("hyper_collapse", 2 * layers * SINKHORN_SECONDS)
        return costs

    def _dense(self, part: Matrices, rows: int) -> tuple[float, float]:
        """How many times the matrices are read, and the seconds of arithmetic each time."""
        if rows <= self.profile.matvec_rows:
            return 1, self._matvec(part, rows)
        return 1, self._matmul(part, ceil_div(rows, MATMUL_TILE) * MATMUL_TILE)

    def _experts(self, part: Matrices, tokens: int, requests: int) -> tuple[float, float]:
        """As `_dense`, for an expert in each layer."""
        config, profile, rows = self.workload.config, self.profile, tokens * requests
        choices = rows * config.num_experts_per_tok
        copies = self.workload.distinct_experts(tokens, requests)
        if profile.matvec_choices is None:
            matvec = choices < SORTED_FROM_ROWS * config.n_routed_experts
            if matvec and rows > (tile := profile.matvec_rows):
                copies = self.workload.distinct_experts(tile) * rows / tile
        else:
            matvec = choices + rows <= profile.matvec_choices
        if matvec or rows <= profile.matvec_rows:
            return copies, self._matvec(part, choices / copies)
        long = choices >= LONG_ROWS_PER_EXPERT * config.n_routed_experts
        left_to_mlx = long and self.chip.tensor_units and part.format.portable
        if profile.tiles_experts and not left_to_mlx:
            return copies, self._tiles(part, choices / copies)
        padding = profile.expert_padding[self.chip.tensor_units]
        return copies, self._matmul(part, choices / copies + padding)

    def _tiles(self, part: Matrices, rows: float) -> float:
        """Our `sorted_experts` kernels, for experts that have so many `rows` on average.

        Each tile of rows decodes the weights, which takes about the operations of a matvec. MLX's
        rate for the products has paid for its own decoding already, so this errs on the slow side.
        """
        products = _padded(rows, TILE if self.chip.tensor_units else TILE // 2)
        tiles = _padded(rows, MATMUL_TILE) / MATMUL_TILE
        return self._matmul(part, products) + tiles * self._matvec(part, 1)

    def _int8(self, part: Matrices, tokens: int, copies: float) -> float:
        """The seconds of int8 products for each of `copies`, with the rounding of their inputs."""
        slots, chip = self.profile.int8_slots, self.chip
        if not (slots and part.int8_inputs and self.workload.int8 and chip.tensor_units):
            return math.inf
        if part.routed:
            rows = tokens * self.workload.config.num_experts_per_tok / copies
            padded, tiles = _padded(rows, TILE), _padded(rows, INT8_TILE) / INT8_TILE
        else:
            rows, tiles = tokens, ceil_div(tokens, INT8_TILE)
            padded = ceil_div(tokens, TILE) * TILE
        per_tile, per_row = slots(part.format)
        issued = part.weights * (tiles * per_tile + padded * per_row)
        # Gate and up share a token's input. The Hadamard transform rounds as it writes.
        rounded = tokens / copies / 2 if part.kernel == "experts_up" else rows
        by_attend = part.kernel == "project_groups" and part.format.int8_group <= MAX_GROUP
        each = 0 if part.format.hadamard else CODE_BYTES if by_attend else ROUNDING_BYTES
        moved = rounded * part.int8_inputs * each
        rounding = moved / (MATVEC_SHARE * chip.bandwidth)
        return issued / (INT8_SHARE * chip.lane_operations) + rounding

    def _int8_indexer(self, seconds: float, keys: KeysSeen, queries: int) -> float:
        """The time of indexers on int8, for those that take so many `seconds` in 16 bits.

        Its loop issues slots at the rate of that one. Each launch rounds all the keys again.
        """
        config, counts, chip = self.workload.config, self.profile.int8_indexer, self.chip
        if not (counts and self.workload.int8 and chip.tensor_units and keys.selections):
            return math.inf
        share, rounding = counts
        candidates = keys.scored // (keys.selections * config.index_head_dim)
        launches = ceil_div(queries * candidates, MAX_SCRATCH_ELEMENTS)
        vectors = keys.selections * (queries * config.index_n_heads + launches * candidates)
        return share * seconds + vectors * rounding / (ISSUE_SHARE * chip.lane_operations)

    def _further_rows(self, part: Matrices, rows: int) -> float:
        """The seconds of arithmetic that the rows after the first add to a matvec."""
        if not 1 < rows <= self.profile.matvec_rows:
            return 0
        each = self.workload.config.num_experts_per_tok if part.routed else 1
        return (rows - 1) * each * (self._matvec(part, 2) - self._matvec(part, 1))

    def _matvec(self, part: Matrices, rows: float) -> float:
        per_weight, per_output = self.profile.operations(part.format, rows, part.routed)
        operations = part.weights * per_weight + part.outputs * per_output
        return operations / (ISSUE_SHARE * self.chip.lane_operations)

    def _matmul(self, part: Matrices, rows: float) -> float:
        rate = MATMUL_SHARE * self.chip.peak_flops(self.chip.tensor_units)
        return 2 * rows * part.weights / rate


def _padded(mean: float, multiple: int) -> float:
    """The mean of counts that vary, once each is rounded up to a `multiple`."""
    return max(multiple, mean + (multiple - 1) / 2)
