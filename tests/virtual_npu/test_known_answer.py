"""The test that each new kernel takes: sound kernels pass it, and each kind of miscompile fails it."""

import pytest
import torch
from backends.kernels import Builder
from virtual_npu.samples import row_sum, scale

from npufuse.backends.ascend.backend import AscendBackend
from npufuse.backends.ascend.device import known_answer, open_device
from npufuse.backends.ascend.simulator.runtime import SimulatedRuntime, collect_counts
from npufuse.backends.base import BuildError
from npufuse.ir.prims import BF16, BOOL, F32, I32, I64


def column_sum():
    b = Builder("rk")
    b.output(b.op("reduce_sum", b.input(BF16, "s1")), "01", BF16)
    return b.kernel()


def rows_and_totals():
    b = Builder("kr")
    x = b.input(BF16, "s1")
    share = b.op("div", x, b.op("reduce_sum", b.op("abs", x)))
    b.output(share, "s1", BF16)
    b.total(share)
    return b.kernel()


def touchy():
    """Turns last-bit differences into large ones, by cancelling and by stepping."""
    b = Builder("k")
    x = b.op("add", b.input(F32, "1"), b.op("div", b.input(F32, "1"), b.const(127)))
    b.output(b.op("sub", b.op("log", b.op("exp", x)), x), "1")
    b.output(b.op("floor", b.op("mul", b.op("tanh", x), b.const(1e5))), "1")
    b.output(b.cast(b.op("mul", b.op("log", x), b.const(1e10)), I32), "1")  # Saturates, and meets NaN.
    return b.kernel()


def masked_loss():
    """An int64 mask and a class index, as in a loss."""
    b = Builder("kk")
    labels, classes = b.input(I64, "10"), b._append("iota", I64, attr=b.operand(I64, "01"))
    b.output(b.op("where", b.op("eq", labels, classes), b.input(F32, "s1"), b.cast(labels, F32)), "s1")
    wide = b.op("add", b.op("mul", b.input(I64, "s1"), b.scalar(I64)), classes)
    b.output(wide, "s1")
    b.output(b.cast(b.op("mul", b.cast(wide, F32), b.const(1e9)), I64), "s1")  # Saturates.
    return b.kernel()


def counts():
    b = Builder("kr")
    b.output(b.op("reduce_sum", b.cast(b.input(BOOL, "s1"), I64)), "10")
    b.output(b.op("reduce_max", b.input(I64, "s1")), "10")
    return b.kernel()


def transposing():
    b = Builder("kk")
    b.output(b.op("add", b.input(BF16, "1s"), b.input(F32, "s1")), "s1")
    return b.kernel()


def rotation():
    b = Builder("k")
    angle = b.op("mul", b.input(BF16, "1"), b.op("add", b.scalar(F32), b.const(1)))
    b.output(b.op("add", b.op("sin", angle), b.op("cos", angle)), "1")
    return b.kernel()


def check_on_simulator(kernel):
    program = AscendBackend(SimulatedRuntime(vector_cores=40)).build(kernel)
    known_answer.check(kernel, program, known_answer.Bench(torch.device("cpu"), wait=lambda: None))


def test_an_ill_conditioned_kernel_passes(monkeypatch):
    assert open_device(0).backend.build(touchy())
    monkeypatch.setattr(known_answer.reference, "MARGIN", 0)
    with pytest.raises(BuildError):  # So it was the measured tolerance that let it pass.
        check_on_simulator(touchy())


@pytest.mark.parametrize("make", [rows_and_totals, masked_loss, counts, transposing, rotation])
def test_a_sound_kernel_passes(make):
    assert open_device(0).backend.build(make())


@pytest.mark.parametrize("make", [scale, row_sum, column_sum])
def test_the_trials_reach_many_cores_many_tiles_and_the_split(make):
    kernel = make()
    with collect_counts() as launches:
        check_on_simulator(kernel)
    assert max(len(counts.work) for counts in launches) >= 20
    assert max(counts.transfers / len(counts.work) for counts in launches) > 2 * len(kernel.operands)
    assert len(launches) > len(list(known_answer.trials(kernel)))  # By the split's second launch, or by the jobs.


@pytest.mark.parametrize(
    ("make", "pattern", "replacement", "cause"),
    [
        pytest.param(scale, r"\bAdd\(", "Sub(", r"operand 2 has .* and the host has", id="wrong instruction"),
        pytest.param(scale, r"axis.size - visit", "axis.size - 1 - visit", r"at \(36,\)", id="short tail"),
        pytest.param(
            scale,
            r"axis.extent, axis.size - visit",
            "axis.extent, axis.size + 1 - visit",
            "outside its results",
            id="long tail",
        ),
        pytest.param(scale, r"visits = \(", "visits = (block != 17) * (", r"sizes \(100001,\)", id="idle core"),
        pytest.param(
            row_sum, r"\(part \+ 1\) \* sweeps", "(part + 1 - (part == 2)) * sweeps", r"sizes \(2, 50001\)", id="split"
        ),
        pytest.param(rows_and_totals, r"Duplicate\(sums, 0", "Duplicate(sums, 1", "operand 2 has", id="totals"),
        pytest.param(scale, r"field\(2\) \+ index", "field(3) + index", r"sizes \(37,\)", id="a job's scalars"),
        pytest.param(
            counts, r"GatherMask\(dst, src, pattern", "GatherMask(dst, src, uint8_t(1)", "has", id="high halves"
        ),
        pytest.param(
            masked_loss, r"(CreateVecIndex\(\w+, static_cast<int32_t>\()0", "$011", "operand . has", id="iota"
        ),
        pytest.param(transposing, r"repeats, dstStride, srcStride", "repeats, dstStride, 0", "has", id="transpose"),
    ],
)
def test_a_miscompiled_kernel_is_caught(cann, empty_cache, make, pattern, replacement, cause):
    cann.set(miscompile=pattern, miscompile_as=replacement)
    with pytest.raises(BuildError, match=cause):
        open_device(0).backend.build(make())
