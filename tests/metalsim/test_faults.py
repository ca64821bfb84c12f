"""Planted faults: each is caught by name, and its corrected twin passes."""

import mlx.core as mx
import pytest

from devtools.metalsim import CompileError, KernelFault, simulate
from devtools.metalsim.intercept import HAS_GPU
from devtools.metalsim.kernels import run

pytestmark = pytest.mark.skipif(HAS_GPU, reason="a GPU does not report faults")

BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
SIMD_BARRIER = "simdgroup_barrier(mem_flags::mem_threadgroup);"
DEVICE_BARRIER = "threadgroup_barrier(mem_flags::mem_device);"
CLEAR = "if (i == 0) atomic_store_explicit(&n, 0, memory_order_relaxed);"
ADD = "atomic_fetch_add_explicit(&n, 1, memory_order_relaxed);"
LOAD = "out[i] = atomic_load_explicit(&n, memory_order_relaxed);"

# name: (message, source in which BAD is true only for the faulty run)
FAULTS = {
    "read past the end": ("x: read out of bounds", "out[i] = x[i + BAD];"),
    "read before the start": ("x: read out of bounds", "out[i] = x[int(i) - BAD];"),
    "wrapped index": ("x: read out of bounds", "out[i] = x[i - BAD];"),
    "wild pointer": ("every buffer", "out[i] = x[i + (ulong(BAD) << 42)];"),
    "write past the end": ("out: write out of bounds", "out[i + BAD] = 1;"),
    "write to an input": ("x: write to an input", "out[i] = 1; if (BAD) *(device float*)x = 1;"),
    "misaligned vector": ("misaligned", "out[i] = (*(const device float4*)(x + BAD)).y;"),
    "local array": ("array index", "float a[2] = {x[0], x[1]}; out[i] = a[i % 2 + BAD];"),
    "constant table": ("array index", "out[i] = table[i % 2 + BAD];"),
    "threadgroup pointer": ("s: write out of bounds", "(s + BAD)[i] = 1; out[i] = 1;"),
    "division by zero": ("division by zero", "out[i] = 64 / (i + !BAD);"),
    "unwritten output": ("out: 1 of 64 .* first 63", "if (i + BAD < 64) out[i] = 1;"),
    "output read first": ("out: read of uninitialised", "if (!BAD) out[i] = 0; out[i] += 1;"),
    "uninitialised threadgroup memory": (
        "s: read of uninitialised",
        f"if (i >= BAD) s[i] = 1; {BARRIER} out[i] = s[0];",
    ),
    "no barrier after a write": (
        "s: missing barrier: another thread wrote",
        f"s[i] = 1; if (!BAD) {BARRIER} out[i] = s[i / 2];",
    ),
    "no barrier after a read": (
        "s: missing barrier: another thread read",
        f"s[i] = 1; {BARRIER} out[i] = s[0]; if (!BAD) {BARRIER} if (i == 63) s[0] = 1;",
    ),
    "wrong memory flag": (
        "s: missing barrier",
        f"s[i] = 1; if (BAD) {DEVICE_BARRIER} else {BARRIER} out[i] = s[63 - i];",
    ),
    "lanes assumed in lockstep": (
        "s: missing barrier",
        f"s[i] = simd_sum(1.0f); if (!BAD) {SIMD_BARRIER} out[i] = s[i & ~1];",
    ),
    "simd barrier between simdgroups": (
        "s: missing barrier",
        f"s[i] = 1; {SIMD_BARRIER} out[i] = s[BAD ? i % 32 : i ^ 1];",
    ),
    "two threads on one output": (
        "out: missing barrier",
        f"out[i] = 1; if (BAD) {BARRIER} else {DEVICE_BARRIER} out[63 - i] = 2;",
    ),
    "counter cleared late": (
        "n: missing barrier",
        f"{CLEAR} if (!BAD) {BARRIER} {ADD} out[i] = 1;",
    ),
    "counter read early": (
        "n: missing barrier",
        f"{CLEAR} {BARRIER} {ADD} if (!BAD) {BARRIER} {LOAD}",
    ),
    "skipped barrier": ("skip this barrier", f"out[i] = 1; if (BAD && i > 31) return; {BARRIER}"),
    "divergent simd sum": (
        "divergent simd operation\\b.*\n.*simd_sum",
        f"out[i] = 0; if (!BAD || i % 2) out[i] = simd_sum(1.0f);\n{BARRIER}",
    ),
    "matrix product without all lanes": (
        "all 32 lanes",
        "out[i] = 1; if (BAD && i % 2) return;"
        "simdgroup_float8x8 m(1.0f); simdgroup_multiply(m, m, m);",
    ),
}

# One kernel holds every case, which spares the suite a compilation for each.
ALL_FAULTS = (
    "threadgroup float s[64]; threadgroup atomic_uint n;\nswitch (fault) {\n"
    + "".join(f"case {n}: {{ {code} }} break;\n" for n, (_, code) in enumerate(FAULTS.values()))
    + "}"
)


def run_fault(name, bad, **options):
    inputs = {"x": mx.ones(64), "fault": mx.array(list(FAULTS).index(name)), "BAD": mx.array(bad)}
    with simulate(**options):
        return run(ALL_FAULTS, header="constant float table[2] = {1, 2};", **inputs)


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_caught_and_its_fix_passes(name):
    with pytest.raises(KernelFault, match=FAULTS[name][0]):
        run_fault(name, 1)
    assert mx.isfinite(run_fault(name, 0)).all()


@pytest.mark.parametrize("name", FAULTS)
def test_order_does_not_decide_what_is_a_fault(name):
    with pytest.raises(KernelFault):
        run_fault(name, 1, reverse=True)
    assert mx.isfinite(run_fault(name, 0, reverse=True)).all()


@pytest.mark.parametrize(
    ("message", "source", "launch"),
    [
        ("out: two threadgroups", "if (i % 64 == 0) out[0] = 1;", {"threads": 128, "size": 1}),
        (
            "s: read of uninitialised",
            "threadgroup float s[64]; if (i < 64) s[i] = x[i];"
            "out[i] = s[(i + uint(x[0]) - 1) % 64];",
            {"threads": 128, "size": 128},
        ),
        ("over 32 KB", "threadgroup float a[8000], b[193]; out[i] = 1;", {}),
        ("over 1024 threads", "out[i] = 1;", {"group": 1056}),
    ],
)
def test_fault_of_a_whole_launch(message, source, launch):
    with simulate(), pytest.raises(KernelFault, match=message):
        run(source, x=mx.ones(64), **launch)


@pytest.mark.parametrize(
    "name", ["read past the end", "misaligned vector", "no barrier after a read"]
)
def test_fault_quotes_its_line(name):
    with pytest.raises(KernelFault) as fault:
        run_fault(name, 1)
    assert FAULTS[name][1] in str(fault.value)


def test_uninitialised_local_shows_as_nan():
    with simulate():
        assert mx.isnan(run("float sum; sum += x[i]; out[i] = sum;", x=mx.ones(64))).all()


@pytest.mark.parametrize(
    ("message", "source", "header"),
    [
        ("conversion from .*float.* to .*bfloat", "bfloat b = x[i];", ""),
        ("conversion from .*half.* to .*bfloat", "half h = 1; bfloat b = h;", ""),
        ("conversion from", "half4 h = 1; float4 f = h;", ""),
        ("error", "simdgroup_float8x8 m(1); float2 pair = m.thread_elements();", ""),
        ("double", "double d = x[i];", ""),
        ("long long", "long long n = i;", ""),
        ("ambiguous", "out[i] = min(i, 3);", ""),
        ("64-bit", "out[i] = simd_sum(ulong(i));", ""),
        ("lambdas", "auto f = [&](int n) { return n; };", ""),
        ("'std'", "out[i] = std::exp(x[i]);", ""),
        ("error", "int fragment = 1;", ""),
        ("error", "float half = 1;", ""),
        ("__global.*__local", "threadgroup float s[4]; device float* p = s;", ""),
        ("address space", "auto p = (const threadgroup float*)x;", ""),
        ("__global.*__constant", "const device float* p = few;", ""),
        ("must name its address space", "const float* p = x;", ""),
        ("must name its address space", "", "template <typename U> void clear(U& u) { u = 0; }"),
        ("must name its address space", "", "void clear(float (&a)[2]) { a[0] = 0; }"),
        ("constant address space", "", "constexpr int n = 3;"),
        ("must name its address space", "float2 v = 0; auto& first = v[0];", ""),
        ("binding reference", "float2 v = 0; thread float& first = v.x;", ""),
        ("no matching", "float2 v = 0; clear(v.y);", "void clear(thread float& f) { f = 0; }"),
        ("address of", "float2 v = 0; thread float* first = &v.x;", ""),
        ("too few template arguments", "simdgroup_matrix<float> m;", ""),
        ("before C..17", "if constexpr (true) out[i] = 1;", ""),
        ("before C..17", "auto [a, b] = Pair{1, 2};", "struct Pair { int a, b; };"),
        ("redefinition", "", "template <typename U> struct Limits {};"),
    ],
)
def test_invalid_metal_does_not_compile(message, source, header):
    with simulate(), pytest.raises(CompileError, match=message):
        run(source, header=header, x=mx.ones(64), few=mx.ones(7))


TENSOR_HEADER = """
#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>
using namespace mpp::tensor_ops;
"""
# Every element of the sums becomes 16 x x[0], unless `fault` says otherwise.
TENSOR_PRODUCT = """
constexpr auto shape = matmul2d_descriptor(
    16, 32, 16, false, false, true, matmul2d_descriptor::mode::multiply_accumulate);
matmul2d<shape, execution_simdgroup> product;
auto a = product.get_left_input_cooperative_tensor<float, float, float>();
auto b = product.get_right_input_cooperative_tensor<float, float, float>();
auto c = product.get_destination_cooperative_tensor<decltype(a), decltype(b), float>();
for (int n = 0; n < 8 + (fault == 1); n++) a[n] = x[0];
for (int n = 0; n < 16; n++) b[n] = 1;
for (int n = 0; n < 16 && fault != 2; n++) c[n] = 0;
out[i] = 0;
if (fault == 3 && i % 2) return;
if (fault != 4 || i % 2) product.run(a, b, c);
out[i] = simd_max(c[i % 16]);
"""


def run_tensor_product(fault=0, x=1.0, source=TENSOR_PRODUCT, header=TENSOR_HEADER):
    with simulate():
        return run(source, header=header, x=mx.full(8, x), fault=mx.array(fault))


@pytest.mark.parametrize(
    ("fault", "message"), [(1, "array index"), (3, "all 32 lanes"), (4, "divergent simd operation")]
)
def test_fault_of_a_tensor_product(fault, message):
    with pytest.raises(KernelFault, match=message):
        run_tensor_product(fault)
    assert run_tensor_product().tolist() == [16] * 64


def test_a_tensor_starts_uninitialised():
    assert mx.isnan(run_tensor_product(2)).all()


def test_tensor_units_keep_ten_bits_of_a_float():
    assert run_tensor_product(x=1 + 2**-10 + 2**-11).tolist() == [16 + 2**-6] * 64


@pytest.mark.parametrize(
    ("message", "right", "wrong"),
    [
        ("only known layout", "16, 32, 16", "16, 16, 16"),
        ("only known layout", "false, true", "false, false"),
        ("no matching member", "run(a, b, c)", "run(b, a, c)"),
        ("undeclared", "#include", "//"),
        ("int8 into int", "<float, float, float>", "<int8_t, int8_t, float>"),
    ],
)
def test_invalid_tensor_product_does_not_compile(message, right, wrong):
    source, header = (text.replace(right, wrong) for text in (TENSOR_PRODUCT, TENSOR_HEADER))
    with pytest.raises(CompileError, match=message):
        run_tensor_product(source=source, header=header)


def test_only_the_precise_logarithm_resolves_values_near_one():
    source = "float a = x[0]; out[i] = i == 0 ? precise::log(a) : i == 1 ? fast::log(a) : log(a);"
    with simulate():
        out = run(source, x=mx.full(8, 1 + 2**-22), threads=3, size=3)
    assert out.tolist() == [pytest.approx(2**-22, rel=1e-6), 0, 0]


def test_too_many_buffers():
    with simulate(), pytest.raises(CompileError, match="limit of 31"):
        run("out[i] = 1;", **{f"x{n}": mx.ones(8) for n in range(31)})
