from types import SimpleNamespace

import pytest

from devtools.releases import RELEASES
from mlx_hyds.engine.chunks import ChunkSizes
from mlx_hyds.models import budget, read_config

PLENTY = 2**40


def chunks_of(release, fixed=None, stage=None):
    return ChunkSizes(SimpleNamespace(config=read_config(RELEASES[release][0]), stage=stage), fixed)


@pytest.mark.parametrize(
    ("release", "sizes"),
    [
        ("flash-0731", [8192, 8192, 4096, 2048]),
        ("pro", [8192, 8192, 4096, 1024]),
        ("hy4", [8192, 4096, 2048, 1024]),
    ],
)
def test_chunks_shrink_as_the_context_grows(release, sizes):
    chunks, contexts = chunks_of(release), (0, 2**17, 2**18, 2**20 - 2**13)
    assert [chunks.largest(context, 2**13, PLENTY) for context in contexts] == sizes


def test_a_chunk_keeps_to_the_spare_memory_and_to_the_prompt():
    chunks = chunks_of("flash-0731")
    assert chunks.largest(0, 2**15, -1) == budget.BASE_CHUNK
    assert chunks.largest(0, 2**15, chunks.extra_bytes(4096)) == 4096
    assert [chunks.largest(0, left, PLENTY) for left in (1, 5000)] == [1, 5000]


def test_a_fixed_size_and_a_pipeline_s_hold_at_any_context():
    assert chunks_of("hy4", fixed=5000).largest(2**19, 2**15, 0) == 5000
    assert chunks_of("hy4", stage=object()).largest(0, 2**15, PLENTY) == 1024
