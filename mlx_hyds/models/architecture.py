"""What a model tells the rest of mlx_hyds: one `Architecture`, and a `Config` per checkpoint."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

import mlx.nn as nn

from mlx_hyds.chat.formats import Family
from mlx_hyds.checkpoint.names import NameTable
from mlx_hyds.models.cache_layout import BufferShape, KeysSeen
from mlx_hyds.models.config_fields import Raw
from mlx_hyds.models.drafter import Drafter


class Config(Hashable, Protocol):
    """What code outside a model's folder may read of its config, which is a frozen dataclass.

    Members without a docstring are the keys of config.json.
    """

    model_type: ClassVar[str]

    @property
    def vocab_size(self) -> int: ...
    @property
    def hidden_size(self) -> int: ...
    @property
    def num_hidden_layers(self) -> int: ...
    @property
    def max_position_embeddings(self) -> int: ...
    @property
    def rms_norm_eps(self) -> float: ...
    @property
    def tie_word_embeddings(self) -> bool: ...
    @property
    def num_attention_heads(self) -> int: ...
    @property
    def index_n_heads(self) -> int: ...
    @property
    def index_topk(self) -> int: ...
    @property
    def n_routed_experts(self) -> int: ...
    @property
    def num_experts_per_tok(self) -> int: ...
    @property
    def moe_intermediate_size(self) -> int: ...
    @property
    def hc_mult(self) -> int: ...

    @property
    def snapshot_interval(self) -> int:
        """The positions between the cache's snapshots of its ring buffers."""

    @property
    def indexer_reach(self) -> int:
        """The first position with more keys before it than the indexer may choose."""

    @classmethod
    def read(cls, raw: Raw) -> Self:
        """The config of a parsed config.json. What is not supported raises an `InputError`."""

    def cache_layout(self, drafter: str | None) -> list[BufferShape]:
        """The buffers that the layers, and a drafter of this kind, keep in the cache."""

    def keys_seen(self, context: int) -> KeysSeen:
        """What a query reads of the cache when it has `context` tokens to look back on."""


C = TypeVar("C", bound=Config)


class HeadSlice(NamedTuple):
    """Where a per-head matrix lies in a released tensor that holds several, head after head."""

    module: str  # the released tensor's, a sibling of the matrix
    rows: int  # of one head there
    width: int
    first: int  # the matrix's first row within a head
    transposed: bool


class Licence(NamedTuple):
    """A release's own terms, which pass on to every conversion and fine-tune of it."""

    title: str
    hub_name: str  # a model card's `license_name`
    link: str


@dataclass(frozen=True)
class Architecture(Generic[C]):
    """All that the converter, the hook, the engine and the server know of one `model_type`."""

    title: str
    config: type[C]
    names: NameTable
    chat: Family

    # A block maps (streams, chosen keys, step) to (streams, chosen keys).
    blocks: Callable[[C], list[nn.Module]]
    hyper_head: Callable[[C], nn.Module]  # merges the streams after the last block
    drafters: Mapping[str, type[Drafter]]  # by kind

    # For a tensor split: the axis that runs over heads in each parameter of the attention, and the
    # number of groups of heads that cannot be parted.
    head_axes: Mapping[str, int]
    head_groups: Callable[[C], int]
    # For a pipeline: the blocks that a drafter reads, if not just the last, and how many keys per
    # query a block borrows from an earlier block's indexer.
    drafter_inputs: Callable[[C], Sequence[int]] = lambda config: ()
    borrowed_keys: Callable[[C, int], int] = lambda config, block: 0
    # For loading: the per-head matrices that the release stores together, by module name.
    head_slices: Callable[[C], Mapping[str, HeadSlice]] = lambda config: {}
    # For the plan and the model card: such a licence, and what of the release is not run.
    licence: Licence | None = None
    caveat: str | None = None
