"""Operands that are not plain tiles of floats: int64, index values, transposed ones, and those of many jobs."""

import pytest
import torch
from backends.ascend.test_kernels import BACKEND, SHARINGS, check
from backends.kernels import PATTERNS, Builder, Memory, check_jobs, layout, random_kernel, random_sizes

from npufuse.backends.ascend.codegen import jobs
from npufuse.backends.ascend.limits import LIMITS
from npufuse.backends.ascend.simulator.runtime import collect_counts
from npufuse.backends.base import BuildError
from npufuse.backends.interpreter import TORCH_DTYPES
from npufuse.ir.kernel import Geometry
from npufuse.ir.prims import BF16, BOOL, F32, I32, I64, REDUCTIONS


def any_bits(x, *_):
    generator, limits = torch.Generator().manual_seed(0), torch.iinfo(x.dtype)
    x.copy_(torch.randint(limits.min, limits.max, x.shape, generator=generator))
    if x.dtype is torch.int64:
        x[::2] >>= 31  # Then many have the same high half, and the low one decides.


@pytest.mark.parametrize("dtype", [I32, I64])
@pytest.mark.parametrize("axes", ["kr", "rk"])
def test_integer_reductions_are_exact_and_wrap(axes, dtype):
    builder = Builder(axes)
    x = builder.input(dtype, "s1")
    for prim in sorted(REDUCTIONS):
        builder.output(builder.op(prim, x), "10" if axes == "kr" else "01")
    kernel, shapes = builder.kernel(), [(300, 1), (9, 3), (8, 65), (3, 2100), (2, 140_001)]
    check(kernel, *(layout(kernel, shape if axes == "kr" else shape[::-1]) for shape in shapes), prepare=any_bits)


def test_a_count_of_true_values_goes_on_where_a_float_would_stop():
    builder = Builder("r")
    builder.output(builder.op("reduce_sum", builder.cast(builder.input(BOOL, "1"), I64)), "0")
    mask, count = torch.ones(2**24 + 3, dtype=torch.bool), torch.zeros((), dtype=torch.int64)
    BACKEND.build(builder.kernel()).bind(Geometry(mask.shape, ((1,), (0,))))([mask.data_ptr(), count.data_ptr()], [])
    assert count == 2**24 + 3


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("pattern", PATTERNS)
def test_random_kernel_with_index_values(pattern, seed):
    kernel = random_kernel(seed, pattern, LIMITS, indexed=True)
    check(kernel, *(layout(kernel, random_sizes(seed, kernel.rank, numel), seed) for numel in (300, 25_000)), seed=seed)


@pytest.mark.parametrize("steps", ["000", "001", "010", "ss1"])
def test_one_huge_angle_is_found_in_a_value_of_any_shape(steps):
    builder = Builder("kkk")
    builder.output(builder.op("sin", builder.input(F32, steps)), "ss1")

    def prepare(x, _):
        x[-1, -1, -1] = 1e20

    kernel = builder.kernel()
    check(kernel, *(layout(kernel, sizes) for sizes in [(2, 300, 3), (2, 3, 2100)]), prepare=prepare, atol=1e-6)


@pytest.mark.parametrize("dtype", [I32, I64])
def test_iota_along_any_axes_from_any_start(dtype):
    builder, patterns = Builder("kkk"), ("000", "001", "00s", "010", "s01", "ss0", "s1s")
    for steps in patterns:
        builder.output(builder.iota(dtype, steps), "ss1")
    kernel, start = builder.kernel(), 2**30 + 1
    program = BACKEND.build(kernel)
    for sizes in [(2, 300, 3), (3, 2, 2100)]:
        geometry = layout(kernel, sizes, seed=1)
        for sharing in SHARINGS:
            memory = Memory(kernel, geometry)
            addresses = memory.addresses
            addresses[::2] = [start * dtype.size] * len(patterns)
            program.bind(geometry, **sharing)(addresses, [])
            for strides, result in zip(geometry.strides[::2], memory.operands[1::2], strict=True):
                places = torch.arange(start, start + 100_000, dtype=TORCH_DTYPES[dtype])
                assert torch.equal(result, places.as_strided(sizes, strides))


def test_labels_match_only_their_own_class():
    builder = Builder("kk")
    builder.output(builder.op("eq", builder.input(I64, "10"), builder.iota(I64, "01")), "s1")
    labels, hits = torch.tensor([0, 4, -100, -1, 2**32 + 2, 2 - 2**32]), torch.ones(6, 5, dtype=torch.bool)
    launch = BACKEND.build(builder.kernel()).bind(Geometry((6, 5), ((1, 0), (0, 1), (5, 1))))
    launch([labels.data_ptr(), 0, hits.data_ptr()], [])
    assert torch.equal(hits, labels[:, None] == torch.arange(5))


@pytest.mark.parametrize("dtype", sorted(LIMITS.dtypes))
def test_every_dtype_is_transposed_on_its_way_in_and_out(dtype):
    builder = Builder("kkk")
    for source, target in [("s1s", "ss1"), ("01s", "ss1"), ("ss1", "s1s"), ("010", "s1s")]:
        builder.output(builder.input(dtype, source), target, dtype)
    kernel = builder.kernel()
    check(kernel, *(layout(kernel, sizes, seed=3) for sizes in [(2, 300, 3), (1, 2, 700), (2, 97, 131), (1, 1, 1)]))


@pytest.mark.parametrize(("axes", "steps"), [("kkr", "s10"), ("krk", "s01"), ("krr", "100")])
def test_a_reduction_of_a_transposed_operand(axes, steps):
    builder = Builder(axes)
    x = builder.op("add", builder.input(F32, "s1s"), builder.input(BF16, "ss1"))
    peak = builder.op("reduce_max", x)
    builder.output(peak, steps)
    builder.output(builder.op("sub", x, peak), "ss1")
    kernel = builder.kernel()
    check(kernel, *(layout(kernel, sizes, seed=2) for sizes in [(2, 49, 96), (1, 20, 1500), (2, 700, 5)]))


def test_transposed_windows_that_overlap_in_memory():
    builder = Builder("kk")
    builder.output(builder.input(F32, "1s"), "s1")
    check(builder.kernel(), Geometry((30, 50), ((1, 2), (50, 1))))


def test_a_strided_operand_with_no_dense_axis_is_refused():
    builder = Builder("kk")
    builder.output(builder.input(F32, "ss"), "s1")
    with pytest.raises(BuildError, match="no dense axis in common"):
        BACKEND.build(builder.kernel())


@pytest.mark.parametrize("seed", range(4))
def test_jobs_of_any_sizes_share_one_launch(seed):
    kernel = random_kernel(seed, "pointwise", LIMITS)
    sizes = [random_sizes(seed, kernel.rank, numel) for numel in (300, 1, 60_000, 300, 9000)]
    with collect_counts() as counts:
        assert check_jobs(BACKEND.build(kernel), kernel, [layout(kernel, each, seed) for each in sizes]) == 1
    assert len(counts) == 1


@pytest.mark.parametrize("pattern", ["row", "column"])
def test_jobs_that_reduce_share_one_launch(pattern):
    kernel = random_kernel(0, pattern, LIMITS)
    sizes = [random_sizes(0, kernel.rank, numel) for numel in (300, 1, 3000, 300)]
    assert check_jobs(BACKEND.build(kernel), kernel, [layout(kernel, each) for each in sizes]) == 1


def test_a_job_that_is_split_among_cores_has_launches_of_its_own():
    builder = Builder("r")
    builder.output(builder.op("reduce_max", builder.op("mul", builder.input(F32, "1"), builder.scalar(F32))), "0")
    kernel = builder.kernel()
    assert check_jobs(BACKEND.build(kernel), kernel, [layout(kernel, (size,)) for size in (50, 1 << 20, 70)]) == 3


def test_jobs_that_overflow_one_table_take_more_launches():
    builder = Builder("k")
    builder.output(builder.op("mul", builder.input(F32, "1"), builder.scalar(F32)), "1")
    kernel = builder.kernel()
    geometries = [layout(kernel, (size,)) for size in range(1, jobs.MAX_TABLE_BYTES // 128)]
    assert check_jobs(BACKEND.build(kernel), kernel, geometries) == 2
