"""The trained samples keep their tasks with every expert at 3 trellis bits, on any kernels."""

from contextlib import nullcontext

import pytest

import mlx_hyds
from devtools.graphcount.scratch import rejecting
from devtools.metalsim import simulate
from devtools.releases import TRELLIS_RECIPE
from mlx_hyds.models.parameters import is_routed
from mlx_hyds.ops.runtime.dispatch import OPS, KernelWarning, forcing, recording
from mlx_hyds.tools.conversation import Engine
from mlx_hyds.tools.demo import SAMPLES, TITLES
from tests import test_samples as tasks
from training.dialogues import NAMES, STORY

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("model_type", TITLES)
def test_it_passes_its_tasks(model_type, tmp_path, monkeypatch):
    (text := tmp_path / "text").write_text(STORY.format("fox"))
    options = {"recipe": TRELLIS_RECIPE, "calibration": text, "quiet": True}
    plan = mlx_hyds.convert(SAMPLES / model_type, tmp_path / "model", **options)
    formats = {str(form) for name, form in plan.formats.items() if is_routed(name)}
    assert formats == {"3-bit trellis"}

    for name in OPS.keys() - {"mix_experts", "sorted_experts"}:  # compiling all would take long
        monkeypatch.setattr(OPS[name], "key", lambda *args, **kwargs: None)
    monkeypatch.setenv("MLX_HYDS_KERNELS", "on")
    monkeypatch.setenv("MLX_HYDS_DRAFT", "0")
    with simulate(checked=False) as metal:
        engine = Engine(tmp_path / "model")
        tasks.test_it_thinks_answers_and_stops(engine)
        tasks.test_it_answers_without_thinking(engine)
        tasks.test_it_declines_what_it_does_not_know(engine)
        tasks.test_it_calls_a_tool_and_uses_the_result(engine)
        assert tasks.recalled(engine.model, engine.tokenizer) == len(NAMES)
    halves = [metal.launches[name] for name in ("experts_up", "sorted_experts_up")]
    assert all(halves) and metal.launches["hadamard_choices"] == 2 * sum(halves)

    with simulate(checked=False), forcing(int8=True, rows=64), recording() as calls:
        (engine := Engine(tmp_path / "model")).model.int8 = True
        tasks.test_it_calls_a_tool_and_uses_the_result(engine)
        assert tasks.recalled(engine.model, engine.tokenizer) == len(NAMES)
        last = [call for call in calls if call.op.name == "sorted_experts"][-1]
        assert last.op.launcher_for(*last.args).variant.int8

    for lost in (["mix_experts"], ["sorted_experts"], OPS):
        crawling = pytest.warns(KernelWarning, match="crawl") if lost is OPS else nullcontext()
        with simulate(checked=False) as metal, rejecting(lost), crawling:
            tasks.test_it_calls_a_tool_and_uses_the_result(Engine(tmp_path / "model"))
        ran = [name in metal.launches for name in ("experts_up", "sorted_experts_up")]
        assert ran == [name not in lost for name in ("mix_experts", "sorted_experts")]
