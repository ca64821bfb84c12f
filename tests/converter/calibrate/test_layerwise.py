import mlx.core as mx
import pytest

from devtools.releases import small_release
from devtools.tiny import random_tokens, relative_error
from mlx_hyds.converter.calibrate import layerwise
from mlx_hyds.converter.calibrate.layerwise import Runner
from mlx_hyds.converter.source import open_source
from tests.converter.calibrate.texts import whole_model


@pytest.mark.parametrize("layout", ["fp4", "base", "bf16", "mxfp8"])
def test_a_layer_at_a_time_equals_the_whole_model(layout, release, tmp_path, monkeypatch):
    monkeypatch.setattr(layerwise, "EXPERT_ROWS", 16)
    model, source = whole_model(release(layout), tmp_path / "whole"), open_source(release(layout))
    passages = [random_tokens(length, seed=length) for length in (140, 1, 37)]
    hidden = Runner(source).final_hidden([tokens[0].tolist() for tokens in passages])
    head = Runner(source).load("lm_head.")
    for tokens, each in zip(passages, hidden, strict=True):
        assert relative_error(head.logits(each), model(tokens)) < 2e-5


def test_memory_is_flat_in_experts_and_layers(tmp_path, monkeypatch):
    monkeypatch.setattr(layerwise, "READ_AHEAD_BYTES", 0)

    def peak(experts, layers):
        folder = small_release(
            tmp_path / str(experts),
            "bf16",
            n_routed_experts=experts,
            num_hidden_layers=layers,
            indexer_types=["full"] * layers,
            moe_intermediate_size=512,
        )
        source = open_source(folder)
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        Runner(source).final_hidden([list(range(8))])
        return mx.get_peak_memory() - before

    one_expert = 3 * 512 * 64 * 4
    assert peak(16, 4) < peak(4, 2) + 2 * one_expert
