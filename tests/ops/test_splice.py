import mlx.core as mx
import pytest

from mlx_hyds.cache.step import Step, Store
from mlx_hyds.ops.norm_rope import draw_rotation
from mlx_hyds.ops.runtime.examples import Draw
from mlx_hyds.ops.splice import NewRows, splice
from tests.ops.compare import assert_matches_definition


@pytest.mark.parametrize(
    ("width", "dtype", "normed"),
    [(512, mx.bfloat16, True), (70, mx.float32, True), (2561, mx.float32, False)],
)
def test_matches_the_definition_and_has_the_bits_of_norm_rope(metal, width, dtype, normed):
    draw = Draw()
    ring, new = draw.normal([2, 7, width], dtype), NewRows(draw.normal([2, 3, width], dtype))
    if normed:
        new = NewRows(new.x, draw_rotation(draw, 2, 3, 32), draw.norm(width, dtype, 1e-2))
    sources = draw.integers([2, 30], 0, 10)
    spliced = assert_matches_definition(splice, ring, new, sources)
    assert metal.launches == {"splice": 1}
    assert mx.array_equal(spliced, splice.definition(ring, new, sources))
    assert splice.check(splice.launcher_for(ring, new, sources)) == "passed"


def test_a_window_that_is_made_anew_equals_one_written_in_place(metal, monkeypatch):
    def windows():
        draw, store, offsets = Draw(), Store(2**20), [0, 0]
        norm = draw.norm(70, mx.float32, 1e-2)
        for length in (1, 45, 4, 32, 1, 7):  # it wraps, and the rows drift apart
            step = Step(offsets, length, store=store)
            kv, rotation = draw.normal([2, length, 70]), draw_rotation(draw, 2, length, 32)
            yield step.window("window", NewRows(kv, rotation, norm), 7).tolist()
            offsets = [offsets[0] + length, offsets[1] + (length + 1) // 2]

    anew = list(windows())
    assert "norm_rope" not in metal.launches
    monkeypatch.setattr("mlx_hyds.cache.step.MAX_SPLICED_BYTES", 0)
    assert list(windows()) == anew
    assert metal.launches["norm_rope"] == 5
