"""A wrong drafter is only slow, so its logits are checked, and not just the text."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.cache import load_prompt_cache, save_prompt_cache

from devtools.drafting import DRAFTERS, draft_logits, drafting_model, prefilled
from devtools.releases import load, small_release
from devtools.tiny import CONFIGS, random_tokens, relative_error, tiny_model
from mlx_hyds.errors import InputError
from mlx_hyds.ops.runtime.dispatch import plain
from mlx_hyds.plugin.cache import HydsCache
from tests.models.drafter_references import REFERENCES
from tests.oracle import to_mlx

TEXT = random_tokens(100, seed=5)[0].tolist()
OTHER = random_tokens(100, seed=6)[0].tolist()
every_drafter = pytest.mark.parametrize(("model_type", "kind"), DRAFTERS)


def error_from_cold(model, cache, tokens):
    assert cache[0].tokens().tolist() == tokens
    warm, cold = (draft_logits(model, c, 7, [8, 9, 10]) for c in (cache, prefilled(model, tokens)))
    return relative_error(warm, cold)


@every_drafter
def test_logits_match_the_reference(model_type, kind):
    model = tiny_model(model_type, drafter=kind)
    reference = REFERENCES[model_type, kind](model, CONFIGS[model_type])
    tokens = mx.array([TEXT[:60], OTHER[:60]])
    taught = model.drafter(model.drafter.read(tokens), tokens, 5)
    # Within the first window, at its edge, past the top-k, and after the ring has wrapped.
    for done in (1, 7, 11, 45):
        drafts = TEXT[done + 1 : done + 6]
        expected = to_mlx(reference(TEXT[: done + 1], drafts))
        actual = draft_logits(model, prefilled(model, TEXT[:done]), TEXT[done], drafts)
        assert relative_error(actual, expected) < 2e-5
        for depth in range(5 if kind == "dspark" else 1):
            assert relative_error(taught[depth][0, done + depth], expected[depth]) < 2e-5


@every_drafter
def test_kernels_give_the_plain_logits(model_type, kind, monkeypatch, metal):
    model = drafting_model(model_type, kind)
    with plain():
        cache = prefilled(model, TEXT[:14])
        expected = draft_logits(model, prefilled(model, TEXT[:16]), 7, [8, 9])
    model(mx.array([TEXT[14:16]]), cache)
    before = metal.launches.total()
    assert relative_error(draft_logits(model, cache, 7, [8, 9]), expected) < 2e-5
    assert metal.launches.total() > before


def test_hy4_drafts_from_a_quantized_cache():
    model = drafting_model("hy_v4", "mtp")
    cache = prefilled(model, TEXT[:30])
    expected = draft_logits(model, cache, 7, [8, 9, 10])
    cache[0].to_quantized(32, 8)
    assert 0 < relative_error(draft_logits(model, cache, 7, [8, 9, 10]), expected) < 0.02


@every_drafter
def test_buffers_follow_chunks_rounds_and_saving(model_type, kind, tmp_path):
    model = drafting_model(model_type, kind)
    cache = prefilled(model, TEXT[:3])
    model(mx.array([TEXT[3:44]]), cache)
    for token in TEXT[44:50]:
        model(mx.array([[token]]), cache)
    assert model.drafting.stats.rounds == 4
    assert error_from_cold(model, cache, TEXT[:50]) < 2e-5
    save_prompt_cache(path := str(tmp_path / "cache.safetensors"), cache)
    assert error_from_cold(model, load_prompt_cache(path), TEXT[:50]) < 2e-5


@pytest.mark.parametrize("kind", ["mtp", "dspark"])
@pytest.mark.parametrize("kept", [97, 49, 48, 5])
def test_deepseek_buffers_follow_any_trim(kind, kept):
    model = drafting_model("deepseek_v4", kind)
    cache = prefilled(model, TEXT)
    cache[0].trim(len(TEXT) - kept)
    assert error_from_cold(model, cache, TEXT[:kept]) < 2e-5


def test_hy4_never_replays_and_a_long_trim_costs_its_drafter_one_row():
    model = drafting_model("hy_v4", "mtp")
    cache = prefilled(model, TEXT)
    cache[0].trim(20)
    assert error_from_cold(model, cache, TEXT[:80]) < 2e-5
    cache[0].trim(50)
    assert cache[0].rows[0].pending == 0
    model(mx.array([OTHER[:10]]), cache)
    warm, cold = (
        each[0].store.buffers["drafter.0.entries"].parts[0][0, 1:40]
        for each in (cache, prefilled(model, TEXT[:30] + OTHER[:10]))
    )
    errors = mx.abs(warm - cold).max(axis=1).tolist()
    assert [row for row, error in enumerate(errors, 1) if error > 1e-4] == [30]


@every_drafter
def test_buffers_follow_padded_batches(model_type, kind):
    model = drafting_model(model_type, kind)
    batch = HydsCache.merge([prefilled(model, TEXT[:21])[0], model.make_cache()[0]])
    batch.prepare(lengths=[3, 40])
    model(mx.array([TEXT[21:24] + [0] * 37, OTHER[:40]]), [batch])
    batch.finalize()
    model(mx.array([TEXT[24:25], OTHER[40:41]]), [batch])
    assert error_from_cold(model, [batch.extract(0)], TEXT[:25]) < 2e-5
    assert error_from_cold(model, [batch.extract(1)], OTHER[:41]) < 2e-5


def test_a_cache_that_went_on_without_drafts_can_be_trimmed(tmp_path):
    model = drafting_model("deepseek_v4", "mtp")
    save_prompt_cache(path := str(tmp_path / "cache.safetensors"), prefilled(model, TEXT[:20]))
    cache = load_prompt_cache(path)
    model.draft_depth = 0
    model(mx.array([TEXT[20:]]), cache)
    cache[0].trim(45)
    expected = model(mx.array([TEXT[:56]]))[:, -1:]
    assert relative_error(model(mx.array([TEXT[55:56]]), cache), expected) < 2e-5


@pytest.mark.parametrize(
    ("layout", "kind", "expected"),
    [
        ("fp4", "mtp", "DeepseekV4Mtp"),
        ("fp4", "dspark", "DSpark"),
        ("mxfp8", "mtp", "HyV4Mtp"),
        ("fp4", None, "NoneType"),
    ],
)
def test_a_release_drafts_with_what_it_holds_not_what_it_announces(
    layout, kind, expected, tmp_path
):
    model = load(small_release(tmp_path, layout, drafter=kind, num_nextn_predict_layers=1))
    assert type(model.drafter).__name__ == expected
    model.draft_depth = 3
    cache = prefilled(model, TEXT[:4])
    for token in TEXT[4:7]:
        assert mx.isfinite(model(mx.array([[token]]), cache)).all()
    assert model.drafting.stats.drafted == (3 if kind else 0)


@every_drafter
def test_gradients_reach_the_drafter(model_type, kind):
    model, tokens = tiny_model(model_type, drafter=kind), random_tokens(10)
    features = model.drafter.read(tokens)

    def loss():
        logits = model.drafter(features, tokens, 2)[1]
        return nn.losses.cross_entropy(logits[:, 2:-1], tokens[:, 3:]).mean()

    gradients = tree_flatten(nn.value_and_grad(model.train(), loss)()[1])
    unreached = [name for name, g in gradients if "mtp" in name and not mx.abs(g).sum() > 0]
    only_choose = ("correction_bias", "indexer", "confidence")
    assert all(any(word in name for word in only_choose) for name in unreached)


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("deepseek_v4", {"dspark_target_layer_ids": None}, "dspark_target_layer_ids"),
        ("deepseek_v4", {"dspark_target_layer_ids": [3, 4]}, "dspark_target_layer_ids"),
        ("deepseek_v4", {"dspark_noise_token_id": 320}, "dspark_noise_token_id"),
        ("hy_v4", {}, "no drafter"),
    ],
)
def test_an_impossible_dspark_is_refused(model_type, changes, message):
    with pytest.raises(InputError, match=message):
        tiny_model(model_type, drafter="dspark", **changes)
