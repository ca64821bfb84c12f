from collections import defaultdict

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_hyds
from mlx_hyds.converter.calibrate import calibrate, one_pass
from mlx_hyds.converter.calibrate.calibrate import Calibration
from mlx_hyds.converter.calibrate.statistics import MIN_TOKENS, CalibrationStatistics, input_of
from mlx_hyds.converter.output import STATISTICS
from mlx_hyds.converter.source import open_source
from mlx_hyds.ops.runtime.dispatch import plain
from tests.converter.calibrate.texts import literate_release, whole_model

HEAD_ONLY = 'version = 1\nrule = [{tensors = ["head"], bits = 6}]'


class Spy(nn.Module):
    """Keeps every input row under the number of the expert or head that it went to."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        object.__setattr__(self, "rows", defaultdict(list))

    def __call__(self, x, *experts, **options):
        rows = np.array(x)
        if experts:
            numbers = np.array(experts[0])
            rows = np.broadcast_to(rows[..., 0, :], (*numbers.shape, rows.shape[-1]))
            for number in np.unique(numbers):
                self.rows[number].append(rows[numbers == number])
        else:
            for number, part in enumerate(rows if self.inner.weight.ndim == 3 else [rows]):
                self.rows[number].append(part.reshape(-1, x.shape[-1]))
        return self.inner(x, *experts, **options)


def gathered(source, text, folder):
    (recipe := folder.with_name("head.toml")).write_text(HEAD_ONLY)
    mlx_hyds.convert(source, folder, recipe=recipe, calibration=text, quiet=True)
    return CalibrationStatistics.load(folder / STATISTICS)[0]


def spy_on(model, wanted):
    spies = {}
    for path, parent in model.named_modules():
        for key, child in parent.children().items():
            name = f"{path}.{key}".lstrip(".")
            if hasattr(child, "to_quantized") and not hasattr(child, "as_linear") and wanted(name):
                parent[key] = spies[name] = Spy(child)
    return spies


@pytest.mark.parametrize(
    ("layout", "drafter"), [("fp4", "mtp"), ("base", "dspark"), ("bf16", "mtp")]
)
def test_they_are_what_each_matrix_of_the_whole_model_sees(
    layout, drafter, text, tmp_path, monkeypatch
):
    monkeypatch.setattr(calibrate, "PASSAGE_TOKENS", 132)
    monkeypatch.setattr(one_pass, "DRAFTER_TOKENS", 40)
    monkeypatch.setattr("mlx_hyds.converter.calibrate.experts.MIN_TOKENS", 1)
    folder = literate_release(tmp_path / "source", layout, drafter=drafter)
    calibration = Calibration(open_source(folder), text)
    statistics = gathered(folder, text, tmp_path / "out")
    passages = [mx.array([ids]) for ids in calibration.passages]
    assert [tokens.size for tokens in passages] == [132, 71]

    model = whole_model(folder, tmp_path / "whole")
    features = [model.drafter.read(tokens)[:, :40] for tokens in passages]
    spies = spy_on(model, lambda name: "mtp" in name)
    with plain():
        for each, tokens in zip(features, passages, strict=True):
            model.drafter(each, tokens[:, :40])
        spies |= spy_on(model, lambda name: "mtp" not in name)
        for tokens in passages:
            model(tokens)

    used = {name: spy for name, spy in spies.items() if spy.rows}
    assert all("confidence_head" in name for name in spies.keys() - used.keys())
    assert statistics.mean_squares.keys() == set(map(input_of, used))
    for name, spy in used.items():
        for number, parts in spy.rows.items():
            rows = np.concatenate(parts)
            found = statistics.importance(calibration.source.weights[f"{name}.weight"], number)
            np.testing.assert_allclose(found, np.square(rows).mean(axis=0), rtol=1e-3, atol=1e-6)
            if ".switch_mlp." in name:
                assert statistics.choices[name.rpartition(".")[0]][number] == len(rows)


def test_a_rarely_chosen_expert_takes_its_layers_tokens(text, tmp_path):
    folder = literate_release(tmp_path / "source", "bf16", n_routed_experts=16)
    statistics = gathered(folder, text, tmp_path / "out")
    path = "model.layers.1.mlp"
    counts = statistics.choices[f"{path}.switch_mlp"]
    (layer,) = statistics.mean_squares[f"{path}.shared_experts.gate_proj"]
    assert counts.min() < MIN_TOKENS < counts.max()
    inputs = statistics.mean_squares[f"{path}.switch_mlp.gate_proj"]
    for count, own in zip(counts, inputs, strict=True):
        assert np.allclose(own, layer, rtol=1e-4) == (count < MIN_TOKENS)
    assert (statistics.mean_squares[f"{path}.switch_mlp.down_proj"] > 0).all()

    rare = sum(np.count_nonzero(each < MIN_TOKENS) for each in statistics.choices.values())
    assert f"{32 - rare} of 32 experts" in statistics.coverage()
    assert f"other {rare} were measured on" in statistics.coverage()
