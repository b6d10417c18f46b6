"""What the cost model decides. Each case has a twin that it decides the other way, so no constant can be 0 unseen."""

from dataclasses import replace

import pytest
import torch
from schedule.graphs import Program

import npufuse
from npufuse import Refusal, formula
from npufuse.backends.ascend.limits import COSTS, LIMITS
from npufuse.backends.cpu.backend import CpuBackend
from npufuse.ir.stage import Vendor
from npufuse.runtime import flush
from npufuse.schedule import Target, schedule

CPU, NPU = Target(CpuBackend.limits, CpuBackend.costs), Target(LIMITS, COSTS)


@pytest.mark.parametrize(("depth", "steps"), [(0, 1), (4, 2)], ids=["cheap", "dear"])
def test_a_value_that_is_read_at_two_shifts_is_computed_twice_only_if_it_is_cheap(depth, steps):
    p = Program()
    value = p.random(4096) * 2
    for _ in range(depth):
        value = formula.tanh(value)
    u = p.op(value)
    result = p.op(u.narrow(0, 0, 4095) + u.narrow(0, 1, 4095))
    assert len(schedule(p.graph(result), CPU).steps) == steps


@pytest.mark.parametrize(("depth", "left"), [(1, ()), (8, (1,))], ids=["cheap", "dear"])
def test_on_an_npu_an_op_whose_arithmetic_outlasts_the_traffic_stays_with_the_vendor(depth, left):
    p = Program()
    x = p.array((1 << 24,), p.random(1).dtype)
    p.inputs[x.view.buffer] = None
    value = doubled = p.op(x * 2)
    for _ in range(depth):
        value = formula.sin(value)
    graph = p.graph(p.op(p.op(value) + doubled))
    graph.unfused[1] = Vendor(graph.nodes[1].loads, graph.nodes[1].store, (), 1, run=print)
    assert schedule(graph, NPU).left == left


def saved_seconds(monkeypatch, program, *shape):
    outcomes, run, x = [], flush.run, torch.rand(shape)
    with monkeypatch.context() as patch, npufuse.fusion(min_numel=0):
        patch.setattr(flush, "run", lambda *args: outcomes.append(run(*args)) or outcomes[-1])
        result = program(x)
        npufuse.flush()
    torch.testing.assert_close(result, program(x))
    return sum(outcome.plan.eager_seconds - outcome.plan.seconds for outcome in outcomes)


def test_the_estimated_gain_follows_the_traffic_and_the_arithmetic_that_are_saved(monkeypatch):
    def gain(program, *shape):
        return saved_seconds(monkeypatch, program, *shape)

    assert gain(lambda x: x * 2 + 1, 64) < 0 < gain(lambda x: x * 2 + 1, 1 << 17)
    assert gain(lambda x: x * 2 + 1, 1 << 22) > 10 * gain(lambda x: x * 2 + 1, 1 << 17)
    assert gain(lambda x: ((x * 2 + 1) * 2 + 1) * 2 + 1, 64) > 0  # Six starts of PyTorch's outweigh one of ours.
    assert gain(lambda x: x.tanh() + 1, 1 << 17) > 5 * gain(lambda x: x * 2 + 1, 1 << 17)


@pytest.mark.parametrize(("op", "is_ours"), [(torch.tanh, True), (torch.neg, False)])
def test_a_lone_op_is_ours_only_where_pytorchs_kernel_is_slow(op, is_ours):
    x = torch.randn(512, 512)
    with npufuse.fusion() as report:
        result = op(x)
    torch.testing.assert_close(result, op(x))
    assert report.launches == is_ours
    assert [reason for _, reason in report.fallbacks] == [Refusal.ALONE] * (not is_ours)


def test_a_backend_says_when_short_rows_leave_the_lanes():
    def last_axis(limits):
        p = Program()
        x = p.random(77, 3)
        (step,) = schedule(p.graph(p.op(x * x.narrow(0, 0, 1))), CPU._replace(limits=limits)).steps
        return step.geometries[0].sizes[-1]

    assert (last_axis(CPU.limits), last_axis(replace(CPU.limits, short_rows=None))) == (77, 3)
