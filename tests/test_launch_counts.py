"""Limits on launches, copies and scratch, on the real-size graph that Metal would run."""

from functools import cache

import pytest
from mlx.utils import tree_flatten

from benchmarks.cost_model.chips import M3_ULTRA
from benchmarks.cost_model.profile import counted
from benchmarks.cost_model.projection import Projection
from benchmarks.cost_model.workload import Workload
from benchmarks.performance.counts import count_drafter_bytes, count_profile
from devtools.graphcount import as_on_a_gpu
from devtools.graphcount.buffers import DEFAULT_LIMITS, MAX_IN_FLIGHT, count_command_buffers
from devtools.graphcount.ours import ENVIRONMENT, LONGEST, Ours, hollow_conversion
from devtools.graphcount.rounds import drafting_at
from devtools.graphcount.session import TOKENS
from devtools.graphcount.sizes import UPDATES, measure_sizes
from devtools.releases import TRELLIS_RECIPE, sparse_release
from mlx_hyds.draft.policy import DraftSource
from mlx_hyds.models.budget import bytes_per_token, scratch_bytes
from mlx_hyds.runtime.command_buffers import LIMITS

pytestmark = pytest.mark.slow

MAX_LAUNCHES = {"flash": 620, "hy4-fp8": 1270}
# More rows fuse less, since the work that a fusion repeats grows with them.
MAX_LAUNCHES_FOR_MORE = {"flash": 760, "hy4-fp8": 1370}
MAX_COMMAND_BUFFERS = {"flash": 15, "hy4-fp8": 28}


class Counted:
    def __init__(self, name, folder, recipe="lossless"):
        hollow_conversion(sparse_release(folder / "release", name), recipe, folder / "mlx")
        self.name, self.ours = name, Ours(folder / "mlx")
        self.at = self.ours.at
        self.launches = cache(lambda n, batch: self.at(n, batch).launches_per_token(batch).total)


@pytest.fixture(scope="module", params=MAX_LAUNCHES)
def model(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, as_on_a_gpu():
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        yield Counted(request.param, tmp_path_factory.mktemp(request.param))


def test_launches_per_token(model):
    assert model.launches(8192, 1) <= MAX_LAUNCHES[model.name]


def test_trellis_experts_keep_flash_within_its_launches_and_its_scratch(tmp_path, monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with as_on_a_gpu():
        flash = Counted("flash", tmp_path, TRELLIS_RECIPE)
        session = flash.at(8192)
        assert session.launches_per_token(1).total <= MAX_LAUNCHES["flash"] + 2 * 43  # Hadamards
        sizes = measure_sizes(session.tape(1))
        assert not sizes.copies and not sizes.relaid
        chunk = measure_sizes(session.tape(1, 2048))
    assert chunk.peak_scratch <= scratch_bytes(flash.ours.model.config, 2048)


@pytest.mark.parametrize(("context", "batch"), [(8192, 8), (LONGEST, 1)])
def test_launches_hardly_grow_with_batch_or_context(model, context, batch):
    assert model.launches(context, batch) <= MAX_LAUNCHES_FOR_MORE[model.name]


def test_verifying_four_rows_takes_about_the_launches_of_one(model):
    with drafting_at(model.at(8192), 3, DraftSource.LONG_MATCH) as session:
        verify = session.launches_per_token(1).total
    assert verify <= MAX_LAUNCHES_FOR_MORE[model.name]


def test_a_round_of_four_requests_stays_on_the_decoding_kernels_and_copies_no_cache(model):
    def verify(batch, depth):
        with drafting_at(model.at(8192, batch), depth, DraftSource.LONG_MATCH) as session:
            return session.launches(batch)

    joint, alone = verify(4, 3), verify(1, 15)
    # Four requests' rings are too large for `compress_kv` to copy, so each has a write of its own.
    assert joint.total <= 1.02 * alone.total + joint.by_name["compress_kv"]
    for kernel in ("project", "project_groups", "attend_merge", "experts_up"):
        assert joint.by_name[kernel] == alone.by_name[kernel] > 40
    with drafting_at(model.at(8192, 4), 3) as session:
        assert not measure_sizes(session.tape(4)).copies


@pytest.mark.parametrize("batch", [1, 8])
def test_decoding_copies_no_weight_or_cache_buffer(model, batch):
    session = model.at(8192, batch)
    for _ in range(TOKENS):
        sizes = measure_sizes(session.tape(batch))
        assert not sizes.copies
        assert not sizes.relaid


def test_drafts_neither_copy_the_cache_nor_write_to_it(model):
    """A write would be a copy too: on a GPU, the draft before is still reading that buffer."""

    def writes(source):
        with drafting_at(model.at(8192), 3, source) as session:
            sizes = measure_sizes(tape := session.tape(1))
        assert not sizes.copies
        assert not sizes.relaid
        return sum(node.name in UPDATES for node in tape)

    assert writes(DraftSource.DRAFTER) == writes(DraftSource.LONG_MATCH)


def test_a_chunk_at_a_million_tokens_stays_small(model):
    sizes = measure_sizes(model.at(LONGEST).tape(1, 2048))
    assert sizes.largest_array < 2**31
    assert sizes.peak_scratch <= scratch_bytes(model.ours.model.config, 2048)


def test_a_token_takes_few_command_buffers_but_more_than_can_be_in_flight(model):
    """Or the buffer that read a cache would still hold it at the next token's write."""
    tape = model.at(8192).tape(1)
    buffers = count_command_buffers(tape, *LIMITS.values())
    assert MAX_IN_FLIGHT + 2 < buffers <= MAX_COMMAND_BUFFERS[model.name]
    assert count_command_buffers(tape, *DEFAULT_LIMITS) > 80


def test_the_projection_has_the_counts_of_these_kernels(model):
    kept = counted()["models"][model.ours.model.config.model_type]
    advice = "run: python -m benchmarks.performance --only counts"
    assert kept == pytest.approx(count_profile(model.ours), rel=0.1), advice


def test_the_projection_reads_the_bytes_that_the_model_does(model):
    network = model.ours.model
    projection = Projection(Workload.of_model(network), M3_ULTRA)
    read, config = projection.decode(8192).costs.nbytes, network.config
    assert read.pop("attend") + read.pop("index_scores") == 2 * config.keys_seen(8192).total
    sizes = {name: array.nbytes for name, array in tree_flatten(network.parameters())}
    assert read.total() == pytest.approx(bytes_per_token(config, sizes), rel=1e-3)
    drafter = count_drafter_bytes(model.ours, 3)
    assert projection.drafting(3).nbytes.total() == pytest.approx(drafter, rel=0.05)


def test_a_short_chunk_takes_few_launches(model):
    assert model.at(8192).launches(1, 200).total <= {"flash": 1250, "hy4-fp8": 2400}[model.name]
