"""mlx-lm's LoRA adapters, on the kernels."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.tuner.dora import DoRALinear
from mlx_lm.tuner.lora import LoRALinear, LoRASwitchLinear

from mlx_hyds.checkpoint.formats import Trellis
from mlx_hyds.layers.moe import MLP, Experts
from mlx_hyds.ops.experts import mix_experts
from mlx_hyds.ops.lora import add_lora, bases_of
from mlx_hyds.ops.project import Float32, project
from mlx_hyds.ops.runtime import verdicts
from mlx_hyds.ops.runtime.dispatch import plain
from mlx_hyds.ops.runtime.examples import Draw
from mlx_hyds.ops.runtime.linears import Layout, MlpLayout
from tests.ops.compare import assert_close, assert_variants_match_definition
from tests.ops.layers import DTYPES, assert_rows_stand_alone


def adapted(draw, base, rank, kind=LoRALinear):
    lora = kind.from_base(base, r=rank, dropout=0.5, scale=2.5)
    lora.lora_b = draw.normal(lora.lora_b.shape, scale=0.3)
    return lora.eval()


def linear(width, outputs, dtype=mx.float32):
    layer = nn.Linear(width, outputs, bias=False)
    layer.set_dtype(dtype)
    return layer


def test_project_gives_what_mlx_lm_gives_and_keeps_its_kernel(metal):
    draw, width = Draw(), 288
    a = adapted(draw, linear(width, 130).to_quantized(32, 4), 8)
    b, c, d = linear(width, 9), adapted(draw, linear(width, 40), 3), linear(width, 5)
    norm, x = draw.norm(width, mx.float32, 0.5), draw.normal([2, 2, width])

    def run(x):
        return project(x, a, Float32(b, c), d, norm=norm)

    normed = norm(x)
    expected = [a(normed), mx.concatenate([b(normed), c(normed)], axis=-1), d(normed)]
    assert_close(run(x), expected)
    assert metal.launches == {"project": 1, "lora_a": 1, "lora_b": 1}
    assert_rows_stand_alone(run, x)
    with plain():
        assert_close(run(x), expected)


def test_the_self_check_passes_in_bfloat16(unchecked_mac):
    draw, dtype = Draw(), mx.bfloat16
    linears = [adapted(draw, linear(64, 200, dtype), 4), Float32(adapted(draw, linear(64, 8), 2))]
    x = draw.normal([1, 1, 64], dtype)
    with plain():
        results = project(x, *bases_of(linears))
    assert add_lora.check(add_lora.launcher_for(x, results, *linears, norm=None)) == verdicts.PASSED
    arguments = x, mx.array([[[0, 1]]]), mx.ones((1, 1, 2)), *experts(draw, dtype, ALL, ALL)
    assert mix_experts.check(mix_experts.launcher_for(*arguments)) == verdicts.PASSED


def test_gradients_are_those_of_mlx_lm():
    draw = Draw()
    lora, x = adapted(draw, linear(64, 32), 4), draw.normal([1, 3, 64])
    ours = nn.value_and_grad(lora, lambda: project(x, lora)[0].square().sum())()[1]
    theirs = nn.value_and_grad(lora, lambda: lora(x).square().sum())()[1]
    for name in ("lora_a", "lora_b"):
        assert_close(ours[name], theirs[name])


def test_dora_beside_lora_stays_right(metal):
    draw = Draw()
    linears = [adapted(draw, linear(64, 32), 4, kind) for kind in (LoRALinear, DoRALinear)]
    x = draw.normal([1, 1, 64])
    assert_close(project(x, *linears), [each(x) for each in linears])


ALL = ("gate_proj", "up_proj", "down_proj")


def experts(draw, dtype, on_routed, on_shared):
    routed, shared = Experts(5, 64, 32, 0.8), MLP(64, 96, 0.8)
    for mlp, names, kind in (
        (routed, on_routed, LoRASwitchLinear),
        (shared, on_shared, LoRALinear),
    ):
        mlp.set_dtype(dtype)
        for rank, name in enumerate(names, 2):
            mlp[name] = adapted(draw, mlp[name], rank, kind)
    return routed, shared


@pytest.mark.parametrize(
    ("dtype", "on_routed", "on_shared", "launches"),
    [(DTYPES[1], ALL, ALL, 4), (DTYPES[0], ALL[1:2], ALL[2:], 2)],
    ids=["all", "some"],
)
@pytest.mark.slow
def test_experts_keep_their_kernels(metal, dtype, on_routed, on_shared, launches):
    draw = Draw()
    mlps = experts(draw, dtype, on_routed, on_shared)
    rows = (
        draw.normal([1, 11, 64], dtype),
        draw.integers([1, 11, 3], -1, 3),
        draw.normal([1, 11, 3]),
    )
    mix_experts(*rows, *mlps)
    assert metal.launches == {"experts_up": 1, "experts_down": 1, "lora_a": launches}
    assert_variants_match_definition(mix_experts, *rows, *mlps)
    assert_rows_stand_alone(lambda *rows: mix_experts(*rows, *mlps), *rows)


@pytest.mark.slow
def test_every_variant_passes_the_self_check_on_trellis_experts_and_an_adapter(unchecked_mac):
    draw, dtype = Draw(), mx.float16
    layout = Layout(Trellis(dtype, 3, 64), (3, 64, 64))
    routed = MlpLayout(layout, layout, layout, 0.8).example(draw, 3)
    rows = draw.normal([1, 4, 64], dtype), draw.integers([1, 4, 2], 0, 3), draw.normal([1, 4, 2])
    launchers = mix_experts.launchers_for(*rows, routed, experts(draw, dtype, (), ALL)[1])
    assert [mix_experts.check(launcher) for launcher in launchers] == [verdicts.PASSED] * 4
