"""Where a loaded model's weights go: all in memory, partly on the SSD, or on several ranks."""

import atexit
import sys
from decimal import ROUND_CEILING, Context
from functools import partial

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.generate import generation_stream

from mlx_hyds import settings
from mlx_hyds.checkpoint.parameters import StoredParameters
from mlx_hyds.draft.ranked import ranked_lookahead
from mlx_hyds.errors import InputError
from mlx_hyds.mac import Mac, wired_limit_command
from mlx_hyds.models import budget
from mlx_hyds.models.parameters import is_routed
from mlx_hyds.offload.hot import HotExperts
from mlx_hyds.offload.streaming import kinds_of, stream_experts
from mlx_hyds.parallel.pipeline import Stage, divide_layers, layer_bytes
from mlx_hyds.parallel.ranks import Group, from_all_ranks
from mlx_hyds.parallel.tensor import Split, split_tensors
from mlx_hyds.runtime.model import LoadedModel
from mlx_hyds.runtime.neighbours import reserve_memory
from mlx_hyds.settings import GIB
from mlx_hyds.tuning.self_check import agree_on_kernels
from mlx_hyds.tuning.trellis import warn_if_crawling


def stream_if_too_large(model: LoadedModel, source: StoredParameters) -> None:
    """Leaves the routed experts on the SSD if the model does not fit in the usable memory."""
    config, sizes, usable = model.config, source.sizes, model.usable_bytes
    total = sum(sizes.values())
    _require_installed(min(total, usable))
    whole = budget.least_bytes(config, total)
    reserve_memory(model, min(whole, usable))
    if whole <= usable:
        return
    room = budget.pool_bytes(config, sizes, usable)
    if (missing := sum(kind.slot_bytes for kind in kinds_of(source.weights)) - room) > 0:
        needs = _needs(usable + missing, model.memory_limit)
        raise InputError(f"even with its experts on the SSD this model {needs}")
    model.pools = stream_experts(model, source, room)
    # By default MLX keeps freed buffers up to all of memory.
    mx.set_cache_limit(budget.streaming_reserve(config, total, usable) // 8)
    _keep_wired(model.memory_limit)
    experts = sum(size for name, size in sizes.items() if is_routed(name))
    comfortable = whole + budget.cache_bytes(config, budget.SHORT_CONTEXT)
    print(
        f"mlx_hyds: experts stream from the SSD through a pool of {_gib(min(room, experts))}, "
        f"because this model {_needs(whole, model.memory_limit, comfortable)}",
        file=sys.stderr,
    )
    model.hot_experts = HotExperts(model.pools, source.folder, config.num_experts_per_tok)


def _keep_wired(limit: int) -> None:
    """Wires memory for good. mlx-lm does so for one reply, after which macOS may swap the pool."""
    if working_set := mx.device_info().get("max_recommended_working_set_size"):
        mx.set_wired_limit(min(int(working_set), limit))


def split_by_tensor(model: LoadedModel, group: Group, whole_experts: bool | None) -> None:
    """Keeps this rank's share of each tensor, and reads no more than that."""
    if (source := model.source) is None:
        raise InputError("only a model that mlx-lm has loaded with lazy=True can be split")
    model.require_loaded()
    split = Split(model.config, source.weights, group.rank(), group.size(), whole_experts)
    _require_room(model, split.nbytes, group)
    if group.size() > 1:
        split_tensors(model, source, split, group)
        _agree(model, group)
        _join(model, group, pipeline=False)


def split_by_layer(model: LoadedModel, group: Group) -> None:
    """Keeps this rank's layers. mlx-lm calls it twice, first to learn which shards to download."""
    sizes = None
    if model.source and not model.unloaded:
        sizes = layer_bytes(model.config, model.source.sizes)
    mine = [model.memory_limit, sum(sizes or ())]
    memories, totals = zip(*from_all_ranks(mine, group), strict=True)
    if len(set(totals)) > 1:  # a rank that downloads only its own shards cannot know the sizes
        sizes = None
    layers = divide_layers(model.config, memories, sizes)[group.rank()]
    model.model.start_idx, model.model.end_idx = layers.start, layers.stop
    model.stage, model.replays = Stage(layers, group), None
    model.stage.drop_the_rest(model)
    own = dict(tree_flatten(model.parameters()))
    model.unloaded = [name for name in model.unloaded if name in own]
    # mlx-lm evaluates them before `require_loaded` can object, and random ones are huge.
    model.update(tree_unflatten([(name, mx.zeros(0)) for name in model.unloaded]))
    if not model.unloaded:
        _require_room(model, sum(array.nbytes for array in own.values()), group)
    _agree(model, group)
    model.stage.connect(model)
    _join(model, group, pipeline=True)


def _require_room(model: LoadedModel, weight_bytes: int, group: Group) -> None:
    needed, usable = budget.least_bytes(model.config, weight_bytes), model.usable_bytes
    _require_installed(min(weight_bytes, usable))
    if needed > usable:
        rank, needs = f"rank {group.rank()} of {group.size()}", _needs(needed, model.memory_limit)
        raise InputError(f"for its share of this model, {rank} {needs}")
    reserve_memory(model.model, needed)  # `model` may be a weak proxy


def _require_installed(held: int) -> None:
    """Refuses weights beyond the machine's memory, which would swap it to a halt."""
    if held > (installed := settings.installed_memory()):
        raise InputError(
            f"MLX_HYDS_MEMORY_GB would put {_gib(held)} of weights into this machine's "
            f"{_gib(installed)}: lower it, or unset it"
        )


def _agree(model: LoadedModel, group: Group) -> None:
    """Makes all ranks run the same kernels, and refuses ranks that differ in their draft depth."""
    if len(set(from_all_ranks(model.draft_depth, group))) > 1:
        raise InputError("MLX_HYDS_DRAFT must be the same on every rank")
    model.int8, *_ = from_all_ranks(model.int8, group)  # approved with rank 0's winners
    agree_on_kernels(None if model.unloaded else model, partial(from_all_ranks, group=group))
    if not model.unloaded:
        warn_if_crawling(model)


def _join(model: LoadedModel, group: Group, *, pipeline: bool) -> None:
    """Makes this rank draft, sample and exit in step with the others."""
    model.drafting = ranked_lookahead(group, pipeline=pipeline)
    # All must sample alike. A common seed is not enough: building a layer draws from it, and
    # which layers are built depends on the shards that a rank has downloaded.
    seed, *_ = from_all_ranks(int(mx.random.randint(0, 2**31 - 1)), group)
    mx.random.seed(seed)
    # Generation runs a step ahead. A rank that left before finishing it would break the others'.
    atexit.register(mx.synchronize, generation_stream)


def _gib(size: int) -> str:
    """A size in words, rounded up so that the figure said to be needed is enough."""
    return f"{Context(3, ROUND_CEILING).create_decimal(size / GIB).normalize():f} GiB"


def _needs(needed: int, limit: int, wanted: int = 0) -> str:
    """Says what `needed` bytes take beside the present `limit`, and how to raise it if one can.

    The command makes room for `wanted` bytes too, as far as it can.
    """
    mac = Mac.this()
    text = f"needs {_gib(budget.limit_for(needed, 1))}, and may use {_gib(limit)}"
    if needed <= budget.usable_bytes(mac.max_limit):
        raised = min(budget.limit_for(max(needed, wanted)), mac.max_limit)
        text += f"; it would fit after `{wired_limit_command(raised)}`"
    return text
