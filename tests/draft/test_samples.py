import mlx_lm
import pytest

from devtools.drafting import sample_replies
from mlx_hyds.tools.demo import TITLES, convert_sample


@pytest.mark.parametrize("model_type", TITLES)
def test_trained_drafters_pay_through_stock_mlx_lm(model_type, tmp_path, monkeypatch):
    model, tokenizer = mlx_lm.load(str(convert_sample(model_type, tmp_path)))
    model.draft_depth = 0
    plain = sample_replies(model, tokenizer, 3)
    model.draft_depth = 3
    monkeypatch.setattr("mlx_hyds.draft.lookup.History.match", lambda *_: None)
    assert sample_replies(model, tokenizer, 3) == plain
    assert model.drafting.stats.tokens_per_pass >= 1.8
