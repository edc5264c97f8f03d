"""The stand-in runs kernels as a GPU does, and exposes the bugs that are planted here."""

import math

import pytest

from driver import CudaError

pytestmark = pytest.mark.forked

ALL = "0xffffffffu"


def run(gpu, body, threads=32, blocks=1, times=1):
    """Each run's output, for the input 0, 1, 2 and so on."""
    count = threads * blocks
    kernel, source = gpu.kernel(body), gpu.upload(range(count))
    outputs = [gpu.allocate(count) for _ in range(times)]
    for out in outputs:
        gpu.launch(kernel, (out, source, count), (threads, 1, 1), (blocks, 1, 1))
    results = [gpu.download(out, count) for out in outputs]
    return results if times > 1 else results[0]


def test_every_thread_of_a_3d_launch_runs_once(gpu):
    kernel = gpu.kernel("""
        int b = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
        int i = ((b * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y) * blockDim.x + t;
        atomicAdd(&p.out[i], i);""")
    out = gpu.upload([0] * 720)
    gpu.launch(kernel, (out, 0, 0), (5, 3, 2), (2, 3, 4))
    assert gpu.download(out, 720) == list(range(720))


def test_a_block_reduces_through_shuffles_and_shared_memory_in_either_order(gpu):
    body = f"""
        __shared__ float partial[32];
        const int i = blockIdx.x * 1024 + t;
        auto over_warp = [](float x) {{
            for (int d = 16; d; d /= 2) x += __shfl_xor_sync({ALL}, x, d);
            return x;
        }};
        const float sum = over_warp(p.in[i]);
        if (t % 32 == 0) partial[t / 32] = sum;
        __syncthreads();
        p.out[i] = over_warp(partial[t % 32]);"""
    expected = [sum(range(1024))] * 1024 + [sum(range(1024, 2048))] * 1024
    assert run(gpu, body, 1024, 2, times=2) == [expected, expected]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (f"__shfl_sync({ALL}, p.in[t], 11, 8)", lambda t: t // 8 * 8 + 3),
        (f"__shfl_down_sync({ALL}, (double)t, 3, 16)", lambda t: t + 3 if t % 16 < 13 else t),
        (f"__shfl_up_sync({ALL}, (long long)t << 40, 2) >> 40", lambda t: t - 2 if t > 1 else t),
        (f"__popc(__ballot_sync({ALL}, t % 3 == 0) >> t)", lambda t: 11 - (t + 2) // 3),
        ("__shfl_xor_sync(t < 16 ? 0xffffu : 0xffff0000u, t, 1)", lambda t: t ^ 1),
        ("__dp4a(0x80ff0201, 0x02030405, t)", lambda t: t + 5 + 8 - 3 - 256),
        ("__umulhi(1u << 31, 2 * t) + __umul64hi(1ull << 63, 4)", lambda t: t + 2),
        ("min(t, 5) + max(__int_as_float(0x7fffffff), 1.f)", lambda t: min(t, 5) + 1),
        ("erff(t / 9.f) + exp(-1. * t)", lambda t: math.erf(t / 9) + math.exp(-t)),
        (
            "[&] { float s, c; sincospif(t / 5.f - 3, &s, &c); return s + 2 * c; }()",
            lambda t: math.sin(math.pi * (t / 5 - 3)) + 2 * math.cos(math.pi * (t / 5 - 3)),
        ),
    ],
)
def test_builtins_have_their_documented_values(gpu, expression, expected):
    values = run(gpu, f"p.out[t] = {expression};")
    assert values == pytest.approx([expected(t) for t in range(32)], abs=1e-5)


def test_ptx_conversions_round_to_even(gpu):
    body = """
        unsigned short h, b; float back;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(2048.f + (t)));
        asm("cvt.f32.f16 %0, %1;" : "=f"(back) : "h"(h));
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(b) : "f"(256.f + t));
        p.out[t] = t < 4 ? back : __uint_as_float(b << 16);"""
    assert run(gpu, body, 8) == [2048, 2048, 2050, 2052, 260, 260, 262, 264]


def test_a_warp_multiplies_matrices_that_it_loads_from_shared_memory(gpu):
    body = """
        __shared__ __align__(16) unsigned short left[16][16], right[16][16];
        for (int i = t; i < 256; i += 32) {
            left[i / 16][i % 16] = __float_as_uint(i % 7) >> 16;
            right[i / 16][i % 16] = __float_as_uint(i % 11) >> 16;
        }
        __syncthreads();
        unsigned a[4], b[4];
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.b16 {%0, %1, %2, %3}, [%4];"
            : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
            : "l"(&left[t % 16][t / 16 * 8]) : "memory");
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.b16 {%0, %1, %2, %3}, [%4];"
            : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
            : "l"(&right[t % 16][t / 16 * 8]) : "memory");
        float c[4] = {};
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
        p.out[t] = c[3];"""

    def product(row, column):
        return sum((row * 16 + k) % 7 * ((k * 16 + column) % 11) for k in range(16))

    assert run(gpu, body) == [product(t // 4 + 8, t % 4 * 2 + 1) for t in range(32)]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('float r; asm("ex2.approx.f32 %0, %1;" : "=f"(r) : "f"(1.f));', "poisoned"),
        ('float r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "r"(1));', "poisoned"),
        ("__shared__ float big[12289]; big[t] = 1; p.out[t] = big[0];", "48 KB"),
        ("\nundeclared();", "kernel.cu:3"),
    ],
)
def test_what_cannot_run_does_not_compile(gpu, body, message):
    with pytest.raises(CudaError, match=message):
        gpu.kernel(body)


def test_all_of_shared_memory_can_be_used(gpu):
    body = "__shared__ float a[6144], b[6144]; a[t] = b[t] = t; p.out[t] = a[t] + b[t];"
    assert run(gpu, body) == list(range(0, 64, 2))


@pytest.mark.parametrize("neighbour", ["min(t + 1, 63)", "max(t - 1, 0)"])
def test_a_missing_barrier_gives_nan_in_one_order(gpu, neighbour):
    body = f"__shared__ float s[64]; s[t] = p.in[t]; p.out[t] = s[{neighbour}];"
    first, second = run(gpu, body, 64, times=2)
    assert math.isnan(sum(first)) != math.isnan(sum(second))


def test_a_block_does_not_inherit_shared_memory(gpu):
    body = "__shared__ float s; if (blockIdx.x == 0) s = 1; p.out[blockIdx.x] = s;"
    first, second = run(gpu, body, 1, 2)
    assert first == 1
    assert math.isnan(second)


def test_a_shuffle_from_a_lane_that_returned_gives_nan(gpu):
    values = run(gpu, f"if (t >= 16) return; p.out[t] = __shfl_down_sync({ALL}, p.in[t], 1);")
    assert values[:15] == list(range(1, 16))
    assert math.isnan(values[15])


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("p.out[t + 64] = 1;", "ILLEGAL_ADDRESS", "illegal address"),
        ("p.out[t] = p.in[t - 2000];", "ILLEGAL_ADDRESS", "illegal address"),
        ("p.out[t + 1] = 1;", "ILLEGAL_ADDRESS", "just outside"),
        ("p.out[t - 1] = 1;", "ILLEGAL_ADDRESS", "just outside"),
        ("__shared__ float s[31]; s[t] = 1; p.out[t] = s[0];", "ILLEGAL_ADDRESS", "index 31"),
        ("*(float4*)p.out = *(const float4*)(p.in + 1);", "MISALIGNED_ADDRESS", "line 2"),
        ("*(float4*)(p.out + 2) = float4{};", "MISALIGNED_ADDRESS", "line 2"),
        ("p.out[t] = p.n / t;", "LAUNCH_FAILED", "division"),
        ("if (t == 3) return; __syncthreads();", "LAUNCH_FAILED", "1 returned"),
        ("if (t % 2) __syncthreads();\nelse __syncthreads();", "LAUNCH_FAILED", "lines 3 and 2"),
        ("if (t) __syncwarp(); __syncthreads();", "LAUNCH_FAILED", "31 wait in a warp"),
        ("__syncwarp(1);", "LAUNCH_FAILED", "not in its mask"),
    ],
)
def test_a_kernels_fault_is_named_and_sticky(gpu, capfd, body, error, message):
    with pytest.raises(CudaError, match=error):
        run(gpu, body)
    report = capfd.readouterr().err
    assert "kernel planted" in report
    assert message in report
    with pytest.raises(CudaError, match=error):
        gpu.allocate(1)


def test_launch_limits_are_enforced(gpu):
    free, bounded = gpu.kernel(""), gpu.kernel("", "__launch_bounds__(64)")
    gpu.launch(bounded, (0, 0, 0), (64, 1, 1))
    for kernel, block, grid in [
        (bounded, (65, 1, 1), (1, 1, 1)),
        (free, (33, 32, 1), (1, 1, 1)),
        (free, (1, 1, 65), (1, 1, 1)),
        (free, (1, 1, 1), (0, 1, 1)),
        (free, (1, 1, 1), (1, 65536, 1)),
    ]:
        with pytest.raises(CudaError, match="INVALID_VALUE"):
            gpu.launch(kernel, (0, 0, 0), block, grid)
    gpu.wait()


def test_an_image_loads_only_if_whole_and_for_this_device(gpu):
    source = gpu.source("p.out[t] = 7;")
    cubin = gpu.nvrtc.compile(source, ["-arch=sm_90"])
    with pytest.raises(CudaError, match="INVALID_IMAGE"):
        gpu.load(cubin[:500] + bytes([cubin[500] ^ 1]) + cubin[501:])
    with pytest.raises(CudaError, match="NO_BINARY_FOR_GPU"):
        gpu.load(gpu.nvrtc.compile(source, ["-arch=sm_80"]))

    out = gpu.allocate(32)
    gpu.launch(gpu.load(gpu.nvrtc.compile(source, ["-arch=compute_80"], "PTX")), (out, 0, 0))
    assert gpu.download(out, 32) == [7] * 32


def test_sources_are_kept_and_objects_are_cached(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("STANDIN_SOURCES", str(tmp_path / "sources"))
    monkeypatch.setenv("STANDIN_CACHE", str(tmp_path / "cache"))
    source, options = gpu.source(""), ["-arch=sm_90", "--std=c++17"]
    cubin = gpu.nvrtc.compile(source, options)
    kept = {path.suffix: path.read_text() for path in (tmp_path / "sources").iterdir()}
    assert kept == {".cu": source, ".options": "--std=c++17\n"}

    monkeypatch.setenv("PATH", str(tmp_path))
    assert gpu.nvrtc.compile(source, options) == cubin
