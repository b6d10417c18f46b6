"""Launches of rendered vector C, against the interpreter."""

import math
import os
import shutil
import subprocess
import sys

import pytest
import torch
from backends.kernels import (
    PATTERNS,
    Builder,
    Memory,
    check_jobs,
    check_launch,
    layout,
    random_kernel,
    random_sizes,
    running_statistic,
    softmax,
)

from npufuse.backends.cpu import hints
from npufuse.backends.cpu.backend import CpuBackend
from npufuse.backends.cpu.passes import Passes
from npufuse.backends.cpu.split import split
from npufuse.backends.cpu.staging import stage
from npufuse.ir.kernel import Geometry
from npufuse.ir.prims import BF16, BOOL, F32, F64, I32, I64, PRIMITIVES, REDUCTIONS, U8, DType

BACKEND = CpuBackend()
THREADS = (1, 2, 5)


class Threaded:
    """A program that launches on a number of threads, and leaves the interpreter on one."""

    def __init__(self, program, threads):
        self.program, self.threads = program, threads

    def bind(self, geometry):
        return self.bind_jobs([geometry])

    def bind_jobs(self, geometries):
        launch = self.program.bind_jobs(geometries)

        def threaded(addresses, scalars):
            torch.set_num_threads(self.threads)
            launches = launch(addresses, scalars)
            torch.set_num_threads(1)
            return launches

        return threaded


def check(kernel, *geometries, **options):
    program = BACKEND.build(kernel)
    for geometry in geometries:
        for threads in THREADS:
            check_launch(Threaded(program, threads), kernel, geometry, **options)


def reduction(prim, dtype, axes):
    builder = Builder(axes)
    builder.output(builder.op(prim, builder.input(dtype, "s1")), "10" if axes == "kr" else "01")
    return builder.kernel()


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("pattern", PATTERNS)
def test_random_kernel(pattern, seed):
    kernel = random_kernel(seed, pattern, BACKEND.limits)
    sizes = [random_sizes(seed, kernel.rank, numel) for numel in (1, 300, 20_000, 50_000)]
    check(kernel, *(layout(kernel, each, seed) for each in sizes), seed=seed)


@pytest.mark.parametrize("seed", range(12))
def test_random_kernel_with_column_sums(seed):
    kernel = random_kernel(seed, "totals", BACKEND.limits)
    longest = max(columns for columns in range(1 << 15) if BACKEND.limits.holds_row(kernel, columns))
    outer = (1,) * (kernel.rank - 2)
    sizes = [(*outer, 1, 1), (*outer, 3, longest), (*[7] * len(outer), 301, 77)]
    check(kernel, *(layout(kernel, each, seed) for each in sizes), seed=seed)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("pattern", PATTERNS)
def test_random_kernel_with_iota_and_take(pattern, seed):
    kernel = random_kernel(seed, pattern, BACKEND.limits, indexed=True)
    check(kernel, *(layout(kernel, random_sizes(seed, kernel.rank, numel), seed) for numel in (1, 300, 20_000)))


@pytest.mark.parametrize("pattern", [*PATTERNS, "totals"])
def test_large_and_small_jobs_run_in_one_launch(pattern):
    kernel = random_kernel(1, pattern, BACKEND.limits)
    sizes = [random_sizes(seed, kernel.rank, numel) for seed, numel in enumerate([7, 30_000, *[900] * 9, 25_000, 1])]
    jobs = [layout(kernel, each, 1) for each in sizes if BACKEND.limits.holds_row(kernel, each[-1])]
    for threads in THREADS:
        assert check_jobs(Threaded(BACKEND.build(kernel), threads), kernel, jobs) == 1


@pytest.mark.parametrize("dtype", [F32, F64, I32, I64, BOOL])
def test_every_prim_builds_and_agrees(dtype):
    prims = [prim for prim, dtypes in BACKEND.limits.prims.items() if dtype in dtypes and prim not in REDUCTIONS]
    for start in range(0, len(prims), BACKEND.limits.max_stores):
        builder = Builder("k")
        mask, x, y = builder.input(BOOL, "1"), builder.input(dtype, "1"), builder.input(dtype, "1")
        for prim in prims[start : start + BACKEND.limits.max_stores]:
            args = (mask, x, y) if prim == "where" else (x, y, x)[: PRIMITIVES[prim].arity]
            builder.output(builder.op(prim, *args), "1")
        kernel = builder.kernel()
        check(kernel, layout(kernel, (101,)), rtol=1.3e-6 * dtype.is_float, atol=1e-5 * dtype.is_float)


@pytest.mark.parametrize("source", DType)
def test_every_dtype_is_loaded_cast_and_stored(source):
    builder = Builder("kk")
    x = builder.input(source, "s1" if source.size % 4 else "1s")
    for index, dtype in enumerate(DType):
        builder.output(x, "s1" if index % 2 else "1s", dtype)
    kernel = builder.kernel()
    check(kernel, layout(kernel, (3, 37)), prepare=lambda x, *_: x.abs_() if source.is_float else x)


@pytest.mark.parametrize("dtype", [F32, F64, I32, I64])
@pytest.mark.parametrize("axes", ["kr", "rk"])
def test_every_reduction_ignores_dead_lanes_and_keeps_special_values(axes, dtype):
    builder = Builder(axes)
    x = builder.input(dtype, "s1")
    for prim in sorted(REDUCTIONS):
        builder.output(builder.op(prim, x), "10" if axes == "kr" else "01")
    kernel = builder.kernel()

    def prepare(x, *_):
        rows = x if axes == "kr" else x.t()
        rows.copy_(rows.abs().long() + 1)
        rows[1::2] *= -1  # A dead lane's zero would be the minimum of one row, and the maximum of the next.
        if dtype.is_float:
            rows[2, 0], rows[3, -1], rows[4, 1], rows[5, -2] = math.nan, math.nan, math.inf, -math.inf
            rows[6, 0], rows[6, -1] = math.inf, -math.inf

    shapes = [(7, 3), (7, 37), (7, 40_001)]
    check(kernel, *(layout(kernel, shape if axes == "kr" else shape[::-1]) for shape in shapes), prepare=prepare)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("axes", ["kr", "rk"])
def test_float_sums_are_within_an_ulp(axes, dtype):
    kernel = reduction("reduce_sum", dtype, axes)
    geometry = layout(kernel, (3, 100_003) if axes == "kr" else (100_003, 3))
    memory = Memory(kernel, geometry)
    x, total = (operand if axes == "kr" else operand.t() for operand in memory.operands)
    x.abs_()
    exact = torch.tensor([math.fsum(row) for row in x.tolist()], dtype=torch.float64)
    BACKEND.build(kernel).bind(geometry)(memory.addresses, [])
    torch.testing.assert_close(total[:, 0].double(), exact, rtol=torch.finfo(x.dtype).eps, atol=0)


@pytest.mark.parametrize(
    ("axes", "steps", "shapes"),
    [
        ("kr", "s1", [(50, 1), (300, 77), (1, 300_001), (3, 140_000)]),  # The long rows do not fit the scratch.
        ("krr", "ss1", [(3, 7, 2001), (1, 2, 9000), (40, 30, 5)]),
        ("krrr", "sss1", [(2, 3, 5, 17)]),
        ("krk", "ss1", [(1, 5, 9001), (1, 3000, 19), (3, 100, 100)]),
    ],
)
def test_softmax_in_place(axes, steps, shapes):
    kernel = softmax(axes, steps)
    check(kernel, *(layout(kernel, shape, seed=1) for shape in shapes), rtol=1.3e-6, atol=1e-12)


@pytest.mark.parametrize(("axes", "steps"), [("kr", "10"), ("rk", "01")])
def test_a_running_statistic_is_read_by_every_thread_before_it_is_updated(axes, steps):
    kernel = running_statistic(axes, steps)
    check(kernel, layout(kernel, (3, 90_001) if axes == "kr" else (90_001, 3)))


def test_costly_columns_of_a_pointwise_kernel_are_computed_once_for_all_rows():
    builder = Builder("kkk")
    scale = builder.op("div", builder.input(F32, "s01"), builder.input(BF16, "001"))
    builder.output(builder.op("mul", builder.input(F32, "ss1"), scale), "ss1")
    kernel = builder.kernel()
    source = BACKEND.render(kernel)
    assert source.index("div_f32") < source.index("i1 < n1")
    check(kernel, layout(kernel, (2, 3, 9001)), layout(kernel, (1, 1001, 50)))


def test_transposed_operands_are_tiled_without_gaps():
    builder = Builder("kkk")
    builder.output(builder.op("add", builder.input(F32, "s1s"), builder.input(F32, "1ss")), "ss1")
    kernel = builder.kernel()
    check(kernel, *(layout(kernel, sizes) for sizes in [(1, 301, 259), (70, 3, 130), (67, 65, 3), (2, 9000, 2)]))


@pytest.mark.parametrize("dtype", [U8, BF16, F64])
def test_operands_with_conflicting_strides_are_staged(dtype):
    builder = Builder("kkk")
    updated, only_stored = builder.operand(dtype, "s1s"), builder.operand(dtype, "1ss")
    total = builder.op("add", builder.load(updated), builder.input(dtype, "01s"))
    builder.store(updated, total)
    builder.store(only_stored, builder.op("sub", total, builder.input(dtype, "ss1")))
    kernel = builder.kernel()
    row = 512 // dtype.size * (3 if dtype.size > 2 else 1)
    for a, b, c in [(2, 130, 71), (70, 3, 19), (17, 17, 5)]:
        geometry = Geometry((a, b, c), ((row * c, 1, row), (1, row * c, row), (0, 1, row), (b * c, c, 1)))
        staged, _ = stage(Passes(kernel), geometry, split(Passes(kernel), geometry, 1).cuts)
        assert any(each.is_stored for each in staged)
        check(kernel, geometry)


@pytest.mark.parametrize("dtype", [U8, BF16, F32, F64])
def test_results_that_bypass_the_cache_are_whole_at_any_alignment(dtype, monkeypatch):
    monkeypatch.setattr(hints, "STREAMED_BYTES", 0)
    builder = Builder("kk")
    builder.output(builder.input(dtype, "s1"), "s1", dtype)
    kernel = builder.kernel()
    geometry = Geometry((600, 192), ((192, 1), (193, 1)))
    assert hints.streams(Passes(kernel), geometry)
    assert not hints.streams(Passes(kernel), Geometry((600, 191), geometry.strides))
    check(kernel, geometry)


@pytest.mark.parametrize(("sizes", "lead"), [((9, 64), 16 * 10_000), ((9, 9000), 1024)])
def test_prefetches_stay_out_of_the_gaps_between_rows(sizes, lead):
    builder = Builder("kk")
    builder.output(builder.op("add", builder.input(F32, "s1"), builder.input(F32, "01")), "s1")
    geometry = Geometry(sizes, ((10_000, 1), (0, 1), (sizes[1], 1)))
    assert hints.leads(Passes(builder.kernel()), geometry, (1, 1)) == [lead, 0, 1024]


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_a_nan_with_every_bit_set_survives_a_sum_and_its_rounding(dtype):
    builder = Builder("kr")
    builder.output(builder.op("reduce_sum", builder.input(dtype, "s1")), "10", BF16)
    kernel = builder.kernel()
    check(kernel, layout(kernel, (3, 40)), prepare=lambda x, _: x.round_()[1].view(torch.int16)[6:8].fill_(-1))


def test_every_run_gives_the_same_bits():
    kernel = softmax("kr", "s1")
    program = Threaded(BACKEND.build(kernel), 5)
    for geometry in (layout(kernel, (1, 300_001)), layout(kernel, (301, 1001))):
        runs = [Memory(kernel, geometry) for _ in range(4)]
        for memory in runs:
            program.bind(geometry)(memory.addresses, [])
        assert all(torch.equal(memory.buffers[0], runs[0].buffers[0]) for memory in runs)


@pytest.mark.skipif(not shutil.which("clang"), reason="clang is not installed")
def test_clang_builds_threaded_kernels_without_an_openmp_library_of_its_own(monkeypatch):
    monkeypatch.setenv("CC", "clang")
    kernel = softmax("kr", "s1")
    check_launch(Threaded(CpuBackend().build(kernel), 2), kernel, layout(kernel, (1, 100_001)), rtol=1.3e-6, atol=1e-12)


def test_extreme_constants_and_scalars_arrive_unchanged():
    builder = Builder("k")
    for number, dtype in [(-(2**63), I64), (-(2**31), I32), (1, BOOL), (-math.inf, F32), (math.nan, F64), (0.1, F32)]:
        builder.output(builder.const(number, dtype), "1")
    builder.output(builder.op("div", builder.const(1), builder.const(-0.0)), "1")
    for dtype in (I64, I32, F32, F64):
        builder.output(builder.scalar(dtype), "1")
    kernel = builder.kernel()
    check(kernel, layout(kernel, (5,)), scalars=[2**63 - 1, True, 7, 1e-310])


def test_offsets_beyond_32_bits():
    builder = Builder("kk")
    builder.output(builder.input(U8, "ss"), "s1", U8)
    far = 2**31 + 5
    source = torch.empty(2 * far + 1, dtype=torch.uint8)  # Only the pages that are touched take memory.
    source[::far] = torch.tensor([1, 2, 3])
    target = torch.zeros(2, 2, dtype=torch.uint8)
    launch = BACKEND.build(builder.kernel()).bind(Geometry((2, 2), ((far, far), (2, 1))))
    launch([source.data_ptr(), target.data_ptr()], [])
    assert target.tolist() == [[1, 2], [2, 3]]


def test_openmp_may_grant_fewer_threads_than_asked():
    script = """if True:
        import torch
        from backends.kernels import Builder, Memory, layout
        from npufuse.backends.cpu.backend import CpuBackend
        from npufuse.ir.prims import I32

        builder = Builder("kr")
        builder.output(builder.op("reduce_sum", builder.input(I32, "s1")), "10")
        kernel = builder.kernel()
        for sizes in [(1, 500_000), (500, 1000)]:
            geometry = layout(kernel, sizes)
            memory = Memory(kernel, geometry)
            torch.set_num_threads(5)
            CpuBackend().build(kernel).bind(geometry)(memory.addresses, [])
            torch.set_num_threads(1)
            x, total = memory.operands
            print(x.sum(1).tolist() == total[:, 0].tolist())
    """
    environment = {**os.environ, "OMP_THREAD_LIMIT": "2", "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["True", "True"], result.stderr


@pytest.mark.parametrize("loads", ["before", "after"])
def test_a_forked_child_does_not_wait_for_its_parents_threads(loads):
    script = f"""if True:
        import os, signal, torch, npufuse

        def fused():
            x = torch.linspace(0, 1, 30_000)
            with npufuse.fusion(min_numel=0) as report:
                y = ((x * 2 + 1) / 3 - x).abs() * x + 5
            return report.launches == 1 and torch.equal(y, ((x * 2 + 1) / 3 - x).abs() * x + 5)

        torch.set_num_threads(2)
        torch.ones(1 << 20).add_(1)
        assert {loads == "after"} or fused()
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(not fused())
        raise SystemExit(os.wait()[1] != 0)
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_forked_worker_runs_large_kernels_on_torchs_own_team():
    """A second team would compete with the first one's spinning threads."""
    script = """if True:
        import os, torch, npufuse

        def threads_after(work):
            work()
            return set(os.listdir("/proc/self/task"))

        def fused(threads):
            torch.set_num_threads(threads)
            with npufuse.fusion() as report:
                y = x * 2 + 1
            assert report.launches == 1 and y[-1] == 3

        if os.fork() == 0:
            x = torch.ones(1 << 20)
            alone = threads_after(lambda: (fused(1), torch.set_num_threads(2)))
            os._exit(len(threads_after(lambda: fused(2)) - alone) != 1)
        raise SystemExit(os.wait()[1] != 0)
    """
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"OMP_NUM_THREADS": "1", "NPUFUSE_POISON": "0"}
    )
