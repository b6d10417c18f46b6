"""Launches of rendered Ascend C on the strict simulator, against the interpreter."""

import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from backends.kernels import (
    PATTERNS,
    Builder,
    Memory,
    check_launch,
    layout,
    random_kernel,
    random_sizes,
    running_statistic,
    softmax,
)

from npufuse.backends.ascend.backend import AscendBackend
from npufuse.backends.ascend.limits import LIMITS
from npufuse.backends.ascend.simulator.runtime import SimulatedRuntime, collect_counts
from npufuse.ir.kernel import Geometry
from npufuse.ir.prims import BF16, BOOL, F32, I32, REDUCTIONS

BACKEND = AscendBackend(SimulatedRuntime())
# One core visits many tiles in turn, and the last of these shares a reduction wherever that can be done.
SHARINGS = ({}, {"cores": 1}, {"cores": 7, "prefer_split": True})


def check(kernel, *geometries, **options):
    """Returns the number of launches that each geometry took under each sharing."""
    program, launches = BACKEND.build(kernel), []
    for geometry in geometries:
        for sharing in SHARINGS:
            with collect_counts() as counts:
                check_launch(SimpleNamespace(bind=partial(program.bind, **sharing)), kernel, geometry, **options)
            launches.append(len(counts))
    return launches


def counts_of(kernel, geometry):
    with collect_counts() as counts:
        check_launch(BACKEND.build(kernel), kernel, geometry, rtol=1.3e-6, atol=1e-5)
    return counts


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("pattern", PATTERNS)
def test_random_kernel(pattern, seed):
    kernel = random_kernel(seed, pattern, LIMITS)
    sizes = [random_sizes(seed, kernel.rank, numel) for numel in (1, 300, 25_000)]
    check(kernel, *(layout(kernel, each, seed) for each in sizes), seed=seed)


@pytest.mark.parametrize("seed", range(8))
def test_random_kernel_with_totals(seed):
    kernel = random_kernel(seed, "totals", LIMITS)
    sizes = [random_sizes(seed, kernel.rank, numel) for numel in (1, 300, 25_000)]
    too_long = (*(2,) * (kernel.rank - 1), 9001)
    check(kernel, *(layout(kernel, each, seed) for each in (*sizes, too_long)), seed=seed)


def shifted_totals():
    """A kernel with no store: the column totals of `x`, and of `x` less each row's minimum."""
    builder = Builder("kr")
    x = builder.input(F32, "s1")
    builder.total(x)
    builder.total(builder.op("sub", x, builder.op("reduce_min", x)))
    return builder.kernel()


def test_totals_ignore_padding_and_keep_special_values():
    def prepare(x, *_):
        x.round_()
        x[0, 0], x[-1, 1], x[1, 2], x[2, 3], x[-1, 3] = math.nan, math.inf, math.inf, math.inf, -math.inf

    kernel = shifted_totals()
    launches = check(kernel, *(layout(kernel, shape) for shape in [(3, 5), (1001, 67), (3, 20_001)]), prepare=prepare)
    assert set(launches) == {2, 3}  # The last shape's rows can be shared, with a launch for each pass.


def test_totals_of_many_equal_rows_stay_accurate():
    kernel = shifted_totals()
    geometry = layout(kernel, (333, 3001))
    memory = Memory(kernel, geometry)
    x, total, _ = memory.operands
    x.copy_(torch.rand(3001) + 1)  # Equal terms round the same way every time.
    BACKEND.build(kernel).bind(geometry, cores=1)(memory.addresses, [])
    torch.testing.assert_close(total[0], x.double().sum(0).float())


@pytest.mark.parametrize("dtype", sorted(LIMITS.dtypes))
def test_every_dtype_is_copied_through_every_broadcast(dtype):
    builder = Builder("kkk")
    for steps in ("000", "001", "010", "0s1", "100", "s01", "s10", "ss1"):
        builder.output(builder.input(dtype, steps), "ss1", dtype)
    kernel = builder.kernel()
    check(kernel, *(layout(kernel, sizes, seed=3) for sizes in [(2, 300, 3), (300, 2, 70), (2, 3, 2100), (1, 1, 1)]))


@pytest.mark.parametrize("dtype", sorted(LIMITS.dtypes))
def test_every_dtype_is_updated_once_for_each_row_whatever_its_stride(dtype):
    builder = Builder("kr")
    running = builder.operand(dtype, "s0")
    x, old = builder.input(F32, "s1"), builder.cast(builder.load(running), F32)
    builder.store(running, builder.op("sub", builder.op("trunc", builder.op("reduce_max", x)), old))
    kernel = builder.kernel()
    check(kernel, *(Geometry((601, 5), ((stride, 0), (5, 1))) for stride in (1, 2, 40)))


@pytest.mark.parametrize("axes", ["kr", "rk"])
def test_every_reduction_ignores_padding_and_keeps_special_values(axes):
    builder = Builder(axes)
    x = builder.input(F32, "s1")
    for prim in sorted(REDUCTIONS):
        builder.output(builder.op(prim, x), "10" if axes == "kr" else "01")
    builder.output(builder.op("div", builder.const(1), builder.op("reduce_sum", x)), "10" if axes == "kr" else "01")
    kernel = builder.kernel()

    def prepare(x, *_):
        rows = x if axes == "kr" else x.t()
        rows.copy_(rows.abs().long() + 1)
        rows[1::2] *= -1  # A padding lane's zero would be the minimum of one row, and the maximum of the next.
        rows[2, 0], rows[3, -1], rows[4, 1], rows[5, -2] = math.nan, math.nan, math.inf, -math.inf
        rows[6, 0], rows[6, -1], rows[7] = math.inf, -math.inf, -0.0

    shapes = [(8, 3), (8, 65), (90, 200), (8, 2100), (8, 40_001)]
    check(kernel, *(layout(kernel, shape if axes == "kr" else shape[::-1]) for shape in shapes), prepare=prepare)


@pytest.mark.parametrize(("axes", "shape"), [("kr", (2, 1_000_003)), ("rk", (300_007, 3)), ("rk", (20_000, 256))])
def test_long_sums_of_one_sign_stay_accurate(axes, shape):
    builder = Builder(axes)
    builder.output(builder.op("reduce_sum", builder.input(F32, "s1")), "10" if axes == "kr" else "01")
    kernel = builder.kernel()
    geometry, program = layout(kernel, shape), BACKEND.build(kernel)
    memory = Memory(kernel, geometry)
    x, total = (operand if axes == "kr" else operand.t() for operand in memory.operands)
    for fill in (x.abs_, partial(x.fill_, 0.1)):  # Equal terms round the same way every time.
        fill()
        for sharing in SHARINGS:
            program.bind(geometry, **sharing)(memory.addresses, [])
            torch.testing.assert_close(total[:, 0], x.double().sum(1).float())


@pytest.mark.parametrize(
    ("axes", "steps", "shapes"),
    [
        ("kr", "s1", [(50, 1), (300, 77), (1, 100_001), (3, 30_000)]),
        ("krr", "ss1", [(3, 7, 2001), (1, 2, 19_000), (40, 30, 5), (2, 3000, 5)]),
        ("krk", "ss1", [(1, 5, 9001), (1, 3000, 19), (3, 100, 100), (700, 2, 8)]),
    ],
)
def test_softmax_in_place(axes, steps, shapes):
    kernel = softmax(axes, steps)
    launches = check(kernel, *(layout(kernel, shape, seed=1) for shape in shapes), rtol=1.3e-6, atol=1e-6)
    assert set(launches) == {1, 3}


@pytest.mark.parametrize(("axes", "steps"), [("kr", "10"), ("rk", "01")])
def test_a_running_statistic_is_read_by_every_core_before_it_is_updated(axes, steps):
    kernel = running_statistic(axes, steps)
    assert check(kernel, layout(kernel, (3, 30_001) if axes == "kr" else (30_001, 3)))[-1] == 3


def test_a_kernel_at_every_limit_fits_on_chip():
    builder = Builder("k" * (LIMITS.max_rank - 2) + "rr")
    every_axis = "s" * (LIMITS.max_rank - 1) + "1"
    inputs = [builder.input(F32, every_axis) for _ in range(LIMITS.max_loads - 1)]
    weight = builder.input(F32, "0" * (LIMITS.max_rank - 1) + "1")
    factors = [builder.scalar(F32) for _ in range(LIMITS.max_scalars)]
    factors += [builder.const(number) for number in range(LIMITS.max_cost // 2 - LIMITS.max_scalars - 1)]
    held = [builder.op("mul", weight, factor) for factor in factors]
    total = builder.op("reduce_max", inputs[0])
    for pair in zip(held[: len(inputs)], inputs, strict=True):
        total = builder.op("max", total, builder.op("min", *pair))
    for value in held[len(inputs) : -len(inputs)]:
        total = builder.op("add", total, value)
    for _ in range(LIMITS.max_stores):
        builder.output(total, every_axis)
    kernel = builder.kernel()
    check(kernel, layout(kernel, (2, 1, 3, 2, 2, 300), seed=0))


def test_rows_that_overlap_in_memory():
    builder = Builder("kk")
    builder.output(builder.input(F32, "s1"), "s1")
    check(builder.kernel(), Geometry((30, 50), ((3, 1), (50, 1))))


def test_offsets_and_gaps_beyond_32_bits():
    builder = Builder("kk")
    builder.output(builder.input(BOOL, "s1"), "s1", I32)
    program = BACKEND.build(builder.kernel())
    source = torch.empty(2**32 + 12, dtype=torch.bool)  # Only the pages that are touched take memory.
    for rows, far in [(3, 2**31 + 5), (2, 2**32 + 10)]:
        window, target = source.as_strided((rows, 2), (far, 1)), torch.zeros(rows, 2, dtype=torch.int32)
        window.copy_(torch.tensor([[1, 0], [0, 1], [1, 1]])[:rows])
        program.bind(Geometry((rows, 2), ((far, 1), (2, 1))))([source.data_ptr(), target.data_ptr()], [])
        assert target.tolist() == [[1, 0], [0, 1], [1, 1]][:rows]


@pytest.mark.parametrize("shape", [(1, 1), (1, 4096), (2, 50_257), (7, 33), (300, 4096)])
def test_ordinary_shapes_take_one_launch(shape):
    kernel = softmax("kr", "s1")
    assert len(counts_of(kernel, layout(kernel, shape))) == 1


def test_short_rows_are_batched_and_read_once():
    kernel = softmax("kr", "s1")
    (counts,) = counts_of(kernel, layout(kernel, (40_000, 16)))
    assert counts.bytes_read == counts.bytes_written == 40_000 * 16 * 4
    assert counts.bytes_read + counts.bytes_written >= counts.transfers * 8192
    assert counts.vector_instructions < 40_000 / 8
    assert counts.scalar_accesses == 0


def test_one_long_row_is_shared_by_all_cores():
    builder = Builder("r")
    builder.output(builder.op("reduce_max", builder.input(F32, "1")), "0")
    kernel = builder.kernel()
    sweep, merge = counts_of(kernel, layout(kernel, (2_000_000,)))
    assert max(sweep.work) <= 1.15 * 2_000_000 * 4 / 40
    assert len(merge.work) == 1


def test_a_broadcast_operand_is_read_once_for_many_tiles():
    builder = Builder("kkk")
    builder.output(builder.op("mul", builder.input(F32, "ss1"), builder.input(BF16, "0s1")), "ss1")
    kernel = builder.kernel()
    (counts,) = counts_of(kernel, layout(kernel, (40, 256, 128)))
    assert counts.bytes_read + counts.bytes_written <= 1.1 * 256 * 128 * (40 * 8 + 2)


def test_a_runtime_needs_a_core():
    with pytest.raises(ValueError, match="vector_cores must be at least 1, not 0"):
        SimulatedRuntime(0)
