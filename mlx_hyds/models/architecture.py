"""The record in which a model's package states all that the rest of mlx_hyds must know of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.nn as nn

from mlx_hyds.checkpoint.names import NameTable
from mlx_hyds.models.drafter import Drafter


class HeadSlice(NamedTuple):
    """Where a per-head matrix lies in a released tensor that holds several, head after head."""

    module: str  # the released tensor's, a sibling of the matrix
    rows: int  # of one head there
    width: int
    first: int  # the matrix's first row within a head
    transposed: bool


@dataclass(frozen=True)
class Architecture:
    """One kind of model. Each function takes an instance of `config` first."""

    title: str
    config: Any  # a dataclass with `model_type` and `read(raw)`
    names: NameTable
    blocks: Callable[[Any], list[nn.Module]]
    hyper_head: Callable[[Any], nn.Module]
    drafters: Mapping[str, type[Drafter]]  # by kind

    # For a tensor split: the axis of each attention parameter that runs over heads, and the number
    # of groups of heads that cannot be parted.
    head_axes: Mapping[str, int]
    head_groups: Callable[[Any], int]
    # For a pipeline: the blocks that a drafter reads, if not just the last, and how many keys per
    # query a block borrows from an earlier block's indexer.
    drafter_inputs: Callable[[Any], Sequence[int]] = lambda config: ()
    borrowed_keys: Callable[[Any, int], int] = lambda config, block: 0
    # For loading: the per-head matrices that the release stores together, by module name.
    head_slices: Callable[[Any], Mapping[str, HeadSlice]] = lambda config: {}
