import contextlib
import math

import mlx.core as mx
import pytest

from devtools.metalsim import CompileError
from mlx_hyds.checkpoint.formats import MXFP4
from mlx_hyds.ops.experts import mix_experts
from mlx_hyds.ops.hyper_connection import TILE, HyperConnect, Mixing, Streams, hyper_connect
from mlx_hyds.ops.route import Route, Routing, route
from mlx_hyds.ops.runtime import verdicts
from mlx_hyds.ops.runtime.agreement import disagreement
from mlx_hyds.ops.runtime.dispatch import (
    KernelWarning,
    forget_verdicts,
    plain,
    read_kernel_mode,
    recording,
)
from mlx_hyds.ops.runtime.examples import Draw
from mlx_hyds.ops.runtime.kernel import Kernel
from tests.ops.layers import feed_forward
from tests.ops.planting import plant

RULE = Routing(2, "sigmoid", True, 1.5)
WRONG = "route.metal", "my_score * SCALE", "my_score"
UNCOMPILABLE = "route.metal", "my_score * SCALE", "no_such_name"


def choose(count=8):
    return route(Draw().normal([1, 3, count]), RULE, bias=mx.zeros(count))


def launches(record, run=choose):
    before = len(record.log)
    run()
    return len(record.log) - before


def test_an_instance_is_checked_once_per_machine(unchecked_mac, monkeypatch):
    assert launches(unchecked_mac) > 1
    assert launches(unchecked_mac) == 1
    forget_verdicts()  # as in a new process
    assert launches(unchecked_mac) == 1
    assert launches(unchecked_mac, lambda: choose(40)) > 1
    forget_verdicts()
    monkeypatch.setattr(mx, "__version__", "99.0")
    assert launches(unchecked_mac) > 1


@pytest.mark.parametrize("fault", [WRONG, UNCOMPILABLE], ids=["wrong", "uncompilable"])
def test_a_bad_kernel_gives_way_with_one_warning(unchecked_mac, monkeypatch, tmp_path, fault):
    choose()  # the verdict on the sound source must not cover the bad one
    plant(monkeypatch, tmp_path, *fault)
    with pytest.warns(KernelWarning, match="route .*mlx_hyds doctor") as warned:
        results = [choose(), choose(), choose(40)]
    assert len(warned) == 1
    with plain():
        assert mx.array_equal(results[0][1], choose()[1])
    forget_verdicts()
    with pytest.warns(KernelWarning):
        assert launches(unchecked_mac) == 0


def test_on_neither_checks_nor_falls_back(metal, monkeypatch, tmp_path):
    assert launches(metal) == 1
    plant(monkeypatch, tmp_path, *UNCOMPILABLE)
    with pytest.raises((CompileError, RuntimeError), match="no_such_name"):
        mx.eval(choose())


def test_plain_launches_nothing(metal):
    with plain(), plain(when=False):
        assert launches(metal) == 0
    with plain(when=False):
        assert launches(metal) == 1


def test_a_check_leaves_no_trace_in_recordings_or_random_numbers(unchecked_mac):
    draw = Draw()
    routed = feed_forward(draw, 64, 32, [MXFP4] * 3, 0.8, 4)
    mx.random.seed(1)
    with recording() as calls:
        mix_experts(draw.normal([1, 1, 64]), mx.array([[[3, 0]]]), mx.ones((1, 1, 2)), routed, None)
    after = mx.random.uniform().item()
    mx.random.seed(1)
    assert after == mx.random.uniform().item()
    assert [call.op for call in calls] == [mix_experts]
    assert unchecked_mac.launches["experts_down"] > 1


def test_the_setting_is_read_at_load_and_not_by_ops(unchecked_mac, monkeypatch):
    choose()
    monkeypatch.setenv("MLX_HYDS_KERNELS", "off")
    assert launches(unchecked_mac) == 1
    read_kernel_mode()
    assert launches(unchecked_mac) == 0


def test_the_compilers_message_is_shown_and_kept(unchecked_mac, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError(
            "[metal::Device] Unable to build metal library from source\n"
            "program_source:9:3: error: no such thing\n"
        )

    with monkeypatch.context() as patch, pytest.warns(KernelWarning, match="no such thing"):
        patch.setattr(Route, "__call__", refuse)
        choose()
    forget_verdicts()
    with pytest.warns(KernelWarning, match="no such thing"):
        assert launches(unchecked_mac) == 0


def connect(rows, scale=1.0):
    draw, rule = Draw(), Mixing(1e-6, 1e-6)
    streams = Streams(draw.normal([1, rows, 2, 64], scale=scale), draw.normal([1, rows, 2]))
    streams = streams.add(draw.normal([1, rows, 64]))
    return hyper_connect(streams, draw.normal([2, 128]), mx.zeros(2), mx.ones(1), rule, None)[0]


@pytest.fixture
def only_long_examples(monkeypatch):
    """They never pass `post` in the `constant` address space, as a call of one row does."""
    examples = HyperConnect.examples
    monkeypatch.setattr(HyperConnect, "examples", lambda *args: list(examples(*args))[-1:])


def test_a_pipeline_that_no_example_reaches_is_checked_once(unchecked_mac, only_long_examples):
    connect(9)
    assert [launches(unchecked_mac, lambda: connect(1)) for _ in range(2)] == [4, 2]
    forget_verdicts()
    assert launches(unchecked_mac, lambda: connect(1)) == 2


@pytest.mark.parametrize(
    ("cause", "loads"),
    [("Caused GPU Timeout Error", 2), ("source:9:3: error: no", 1), ("Insufficient Memory", None)],
)
def test_a_first_use_is_judged_as_a_sample_is(
    unchecked_mac, only_long_examples, monkeypatch, cause, loads
):
    def fail(*_, **__):
        raise RuntimeError(cause)

    for _ in range(loads or 3):
        assert launches(unchecked_mac, lambda: connect(9))
        with monkeypatch.context() as patch, pytest.warns(KernelWarning, match=cause):
            patch.setattr(Kernel, "_function", property(lambda _: fail))
            connect(1)
        forget_verdicts()
    with pytest.warns(KernelWarning, match=cause) if loads else contextlib.nullcontext():
        assert (launches(unchecked_mac, lambda: connect(1)) == 0) == bool(loads)


@pytest.mark.filterwarnings("error")
def test_a_first_use_on_nan_is_not_held_against_a_kernel(unchecked_mac, only_long_examples):
    connect(9)
    assert launches(unchecked_mac, lambda: connect(1, math.nan)) == 0
    assert [launches(unchecked_mac, lambda: connect(1)) for _ in range(2)] == [4, 2]


def test_a_fault_in_one_address_space_is_found(
    unchecked_mac, only_long_examples, monkeypatch, tmp_path
):
    fault = "const float added", "const device float* weights = post; const float added"
    plant(monkeypatch, tmp_path, "hyper_mix.metal", *fault)
    connect(9)
    assert launches(unchecked_mac, lambda: connect(9)) == 2
    with pytest.warns(KernelWarning, match="hyper_connect"):
        actual = connect(1)
    with plain():
        assert mx.array_equal(actual, connect(1))


def test_an_unchecked_pipeline_is_left_out_of_a_users_trace(unchecked_mac, only_long_examples):
    connect(9)
    fn, rule = Draw().normal([2, 128]), Mixing(1e-6, 1e-6)

    def step(values):
        streams = Streams(values, mx.ones((1, 1, 2)), None, values[:, :, 0])
        return hyper_connect(streams, fn, mx.zeros(2), mx.ones(1), rule, None)[0]

    before = len(unchecked_mac.log)
    mx.export_function(lambda _: None, step, mx.ones((1, 1, 2, 64)))
    assert len(unchecked_mac.log) == before
    assert launches(unchecked_mac, lambda: connect(9)) == 2


def test_kernels_run_without_a_writable_home(unchecked_mac, tmp_path):
    (tmp_path / "home").write_text("a file")
    choose()
    assert launches(unchecked_mac) == 1


def test_without_a_writable_home_a_new_length_is_not_checked_again(unchecked_mac, tmp_path):
    (tmp_path / "home").write_text("a file")
    draw = Draw()
    routed = feed_forward(draw, 64, 32, [MXFP4] * 3, 0.8, 4)

    def mix(rows):
        chosen = mx.zeros((1, rows, 2), mx.int32)
        mix_experts(draw.normal([1, rows, 64]), chosen, mx.ones(chosen.shape), routed, None)

    assert launches(unchecked_mac, lambda: mix(5)) > 2
    assert launches(unchecked_mac, lambda: mix(6)) == 2


def test_examples_that_miss_their_instance_prove_nothing(unchecked_mac, monkeypatch):
    other = Route(40, RULE, False)
    monkeypatch.setattr(
        Route, "examples", lambda self, draw, real=Route.examples: real(other, draw)
    )
    assert route.check(Route(8, RULE, False)) != verdicts.PASSED


@pytest.mark.parametrize(
    "fault",
    [
        ("experts_down.metal", "size_t(choices.expert)", "size_t(choices.expert % 2)"),
        ("swiglu.h", "gate > limit ? limit : gate", "gate"),
        ("experts_up.metal", "id == expert && c >= choice", "id == expert"),
    ],
    ids=["last expert", "clamp", "second tile"],
)
def test_the_examples_of_experts_are_hard_enough(unchecked_mac, monkeypatch, tmp_path, fault):
    draw = Draw()
    routed = feed_forward(draw, 64, 32, [MXFP4] * 3, 10.0, 16)
    arguments = draw.normal([1, 4, 64], mx.bfloat16), mx.zeros((1, 4, 6), mx.int32), None
    assert mix_experts.check(mix_experts.launcher_for(*arguments, routed, None)) == verdicts.PASSED
    plant(monkeypatch, tmp_path, *fault)
    assert "wrong" in mix_experts.check(mix_experts.launcher_for(*arguments, routed, None))


def test_the_examples_notice_a_missing_sinkhorn_round(unchecked_mac, monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, "hyper_collapse.metal", "done < ROUNDS", "done < 2")
    rule = Mixing(1e-6, 1e-6, sinkhorn_rounds=20)
    launcher = HyperConnect(4, 64, mx.bfloat16, 2, 3, rule, 1e-6, last_layer=None, rows=TILE)
    assert "wrong" in hyper_connect.check(launcher)


@pytest.mark.parametrize(
    ("actual", "agrees"),
    [
        ([100.1, 0.1, -math.inf], True),
        ([101.0, 0.0, -math.inf], False),
        ([100.0, math.nan, -math.inf], False),
        ([100.0, 0.0, -1e30], False),
        ([100.0, 0.0], False),
    ],
)
def test_agreement(actual, agrees):
    expected = mx.array([100.0, 0.0, -math.inf])
    assert (disagreement(mx.array(actual), expected) is None) == agrees
