"""A network with all that loading has settled about it."""

from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_hyds import settings
from mlx_hyds.cache import Step
from mlx_hyds.checkpoint.parameters import StoredParameters
from mlx_hyds.draft import Lookahead
from mlx_hyds.errors import InputError
from mlx_hyds.models import Config, budget
from mlx_hyds.models.network import Network
from mlx_hyds.models.parameters import is_routed
from mlx_hyds.models.tracing import Replays
from mlx_hyds.offload.blocks import walk_ahead
from mlx_hyds.offload.hot import HotExperts
from mlx_hyds.offload.pool import Pool
from mlx_hyds.offload.variants import Tuner
from mlx_hyds.parallel.pipeline import Stage
from mlx_hyds.parallel.ranks import from_first_rank
from mlx_hyds.runtime.identity import Identity, Signer


class LoadedModel(Network):
    """A network, where its weights came from, where they live, and what it has learned of drafts.

    This is all that the engine knows of a model. `placement` sets `pools` and `stage`.
    """

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.drafting = Lookahead()
        self.identity = Identity()
        self.memory_limit = settings.memory_limit()  # read once, so that all its budgets agree
        self.folder: Path | None = None  # of its checkpoint
        self.allows_int8 = False  # as the checkpoint has it. `int8` also needs this Mac's approval
        self.source: StoredParameters | None = None  # until the weights are read
        self.unloaded: list[str] = []  # parameters that a load that is not strict did not find
        self.pools: Sequence[Pool] = []  # if the experts stream from the disk
        self.disk_tuner = Tuner()  # of what their steps do while they wait for it
        self.hot_experts: HotExperts | None = None
        self.stage: Stage | None = None  # in a pipeline

    @property
    def usable_bytes(self) -> int:
        """What its weights, caches and scratch may take together."""
        return budget.usable_bytes(self.memory_limit)

    @property
    def own_layers(self) -> range:
        """The layers that this rank runs."""
        return self.stage.layers if self.stage else range(self.config.num_hidden_layers)

    def require_loaded(self) -> None:
        """Raises if a tensor was not found: mlx-lm's `sharded_load` would run on random weights."""
        if self.unloaded and self.source:
            raise InputError(
                f"tensor {self.unloaded[0]!r} is missing or misshapen in {self.source.folder}"
            )

    def require_in_memory(self, names: Iterable[str]) -> None:
        """Refuses new weights under these `names`, if any is for experts that stay on the disk."""
        if self.pools and any(map(is_routed, names)):
            raise InputError(
                "experts that stream from the disk cannot take an adapter: "
                "merge it with mlx_lm.fuse, on a Mac whose memory holds the model"
            )

    def signer(self) -> Signer:
        """The weights and adapters as they are now, by which a cache names its model."""
        return self.identity.signer(self, self.own_layers)

    def forward(self, step: Step, *args: Any, **options: Any) -> mx.array:
        return self.on_every_rank(super().forward(step, *args, **options))

    def _replay(self, replays: Replays, step: Step, choice: Hashable) -> mx.array:
        if not self.pools:
            return super()._replay(replays, step, choice)
        if self.hot_experts:
            self.hot_experts.count_step()
        walk = partial(walk_ahead, self.model, replays, choice, self.disk_tuner)
        return self._pass(step, walk=walk)

    def on_every_rank(self, logits: mx.array) -> mx.array:
        """Gives all stages of a pipeline the `logits` of the last, which alone has the head."""
        return logits if self.stage is None else from_first_rank(logits, self.stage.group)
