from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from benchmarks.cost_model.chips import M2_ULTRA, M3_ULTRA, M5_MAX
from benchmarks.cost_model.profile import counted
from benchmarks.cost_model.projection import Projection
from benchmarks.cost_model.workload import Workload
from benchmarks.performance.counts import count_int8_indexer, count_int8_slots, count_operations
from benchmarks.performance.published import MXFP4_Q4, RELEASED, workload
from devtools.tiny import tiny_model


def speed(checkpoint, chip=M3_ULTRA):
    return Projection(workload(checkpoint), chip)


def test_a_kernel_takes_the_larger_of_its_bytes_and_its_arithmetic():
    def experts(chip):
        return speed(RELEASED, chip).decode().costs.seconds["experts_down"]

    many_cores, few_cores = replace(M3_ULTRA, cores=800), replace(M3_ULTRA, cores=8)
    assert experts(replace(many_cores, cores=1600)) == experts(many_cores)
    assert experts(replace(many_cores, bandwidth=346e9)) == pytest.approx(2 * experts(many_cores))
    assert experts(replace(few_cores, bandwidth=1e13)) == experts(few_cores)
    assert experts(replace(few_cores, cores=4)) == pytest.approx(2 * experts(few_cores))


def test_rows_share_experts_as_published_and_never_choose_more_than_there_are():
    distinct = [workload(RELEASED).distinct_experts(rows) for rows in range(1, 3000)]
    assert distinct[0] == pytest.approx(6)
    assert distinct[3] == pytest.approx(6 + 1.1 * (15.16 - 6), abs=0.01)
    assert all(fewer <= more <= 256 for fewer, more in pairwise(distinct))


def test_requests_share_the_dense_matrices_but_not_their_keys_and_few_of_their_experts():
    one, two = (speed(RELEASED).decode(requests=n).costs.nbytes for n in (1, 2))
    assert two["project"] == one["project"] and two["attend"] == 2 * one["attend"]
    assert workload(RELEASED).distinct_experts(1, requests=2) == pytest.approx(12 - 6 * 6 / 256)


def test_a_joint_round_has_no_more_rows_than_the_decoding_kernels_take():
    drafts = [speed(RELEASED).drafted([1.0] * 5, requests=n).drafts for n in (2, 4, 9)]
    assert drafts == [5, 3, 0]


def test_a_further_rows_arithmetic_never_hides_behind_the_bytes():
    passes = speed(RELEASED, replace(M3_ULTRA, bandwidth=1e9)).passes
    one, two, four = (passes.step(512, rows).seconds["project"] for rows in (1, 2, 4))
    assert one < two < four


def test_launches_cost_more_on_an_older_chip():
    old, new = (speed(RELEASED, chip).decode().costs.seconds for chip in (M2_ULTRA, M3_ULTRA))
    assert old["launches"] == pytest.approx(10 / 3.9 * new["launches"])


def test_dspark_has_three_layers():
    assert workload(RELEASED).drafter_layers == 3


def test_drafts_are_used_only_where_they_pay():
    flash = speed(MXFP4_Q4)
    assert flash.drafted([0.0] * 5).drafts == 0
    assert flash.drafted([1.0] * 5).tokens_per_second > flash.decode().tokens_per_second


@pytest.mark.parametrize("chip", [M3_ULTRA, M5_MAX])
def test_a_short_chunk_is_priced_on_our_expert_kernels_and_not_on_mlxs_padding(chip):
    ours = speed(RELEASED, chip)
    mlx = Projection(ours.workload, chip, replace(ours.profile, tiles_experts=False))
    assert ours.prefill(128).costs.total < 0.8 * mlx.prefill(128).costs.total
    assert (ours.prefill(8192) == mlx.prefill(8192)) == chip.tensor_units


def test_tensor_units_speed_up_prefill_and_not_decoding():
    with_, without = speed(RELEASED, M5_MAX), speed(RELEASED, replace(M5_MAX, tensor_units=False))
    assert with_.prefill(2048).tokens_per_second > 1.5 * without.prefill(2048).tokens_per_second
    assert with_.decode() == without.decode()


def test_int8_speeds_up_only_prompts_on_tensor_units_and_by_less_than_its_rate():
    for chip in (M3_ULTRA, M5_MAX):
        without = speed(MXFP4_Q4, chip)
        with_ = Projection(replace(without.workload, int8=True), chip)
        assert with_.decode(requests=32) == without.decode(requests=32)
        assert with_.chat() == without.chat()
        before, after = (x.prefill(8192).costs.seconds for x in (without, with_))
        for kernel in ("experts_up", "experts_down", "project", "index_scores"):
            gain = before[kernel] / after[kernel]
            assert 1.05 < gain < 2 if chip.tensor_units else gain == 1


@pytest.mark.parametrize("model_type", ["deepseek_v4", "hy_v4"])
def test_a_loaded_model_has_all_its_matrices_in_the_workload(model_type):
    model = tiny_model(model_type)
    work = Workload.of_model(model)
    assert sum(part.nbytes for part in work.head) == model.lm_head.weight.nbytes
    kernels = {"hyper_mix", "project", "project_groups", "experts_up", "experts_down"}
    assert {part.kernel for part in work.trunk} == kernels


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "form"), [("project", "affine 5"), ("experts", "trellis 3")])
def test_the_profile_has_the_operations_of_these_kernels(kernel, form):
    advice = "run: python -m benchmarks.performance --only counts"
    kept = np.array(counted()[kernel][form])
    assert kept == pytest.approx(np.array(count_operations(kernel, form)), rel=0.1), advice


@pytest.mark.slow
def test_the_profile_has_the_slots_of_the_int8_loop():
    assert counted()["int8"]["trellis 3"] == pytest.approx(count_int8_slots("trellis 3"), rel=0.1)
    assert counted()["int8 indexer"]["32"] == pytest.approx(count_int8_indexer(32), rel=0.1)
