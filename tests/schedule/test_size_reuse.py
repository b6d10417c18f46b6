"""A structure that was met at other sizes is not scheduled again, and gets the schedule that it would have got."""

import dataclasses

import pytest
import torch
from ops.test_launches import rms_norm, rotary
from torch.nn import functional

import npufuse
from npufuse.ir.symbols import Tape, decide
from npufuse.runtime import flush, planning


def plain(item):
    """Nodes compare by identity, so schedules are compared as nested lists."""
    if isinstance(item, tuple | list):
        return list(map(plain, item))
    return plain(dataclasses.astuple(item)) if type(item).__name__ == "Vendor" else item


@pytest.fixture
def runs(monkeypatch):
    """Whether the scheduler ran, for each new plan. Every plan is also checked against one that is made afresh."""
    ran, calls = [], []
    schedule, schedule_calls = planning.schedule, planning.schedule_calls

    def checked(*args):
        calls.clear()
        reused = schedule_calls(*args)
        ran.append(bool(calls))
        with monkeypatch.context() as patch:
            patch.setattr(planning, "_known", lambda _: planning._Known())
            patch.setattr(planning, "_schedule_chunk", planning._schedule_chunk.__wrapped__)
            assert plain(reused) == plain(schedule_calls(*args))
        return reused

    flush.plans.clear()
    monkeypatch.setattr(planning, "schedule", lambda *args: calls.append(1) or schedule(*args))
    monkeypatch.setattr(flush, "schedule_calls", checked)
    return ran


def norm_and_its_backward(n):
    x, weight = torch.randn(2, n, 24, requires_grad=True), torch.randn(24, requires_grad=True)
    return lambda: torch.autograd.grad(rms_norm(x, weight).square().mean(), (x, weight))


def rotary_on_a_projection(n):
    x, weight, angles = torch.randn(2, n, 16), torch.randn(16, 48), torch.randn(2, 200, 16)
    return lambda: rotary((x @ weight + 1).view(2, n, 3, 16).transpose(1, 2), *angles[:, 5 : 5 + n])


def shifted_loss(n):
    x, table, ids = torch.randn(n, 12), torch.randn(10, 12), torch.randint(10, (n,))
    return lambda: functional.cross_entropy((x + table[ids]).tril()[:-1], ids[1:], reduction="none")


def rows_written_one_by_one(n):
    x = torch.randn(12, n)
    return lambda: torch.stack([row * 2 for row in x], 1).relu()


@pytest.mark.parametrize("make", [norm_and_its_backward, rotary_on_a_projection, shifted_loss, rows_written_one_by_one])
def test_later_sizes_are_not_scheduled(runs, make):
    for n in (53, 59, 61, 67, 70, 101):
        program = make(n)
        if n == 61:
            assert runs and all(runs)
            runs.clear()
        with npufuse.fusion(min_numel=0) as report:
            result = program()
        assert report.launches
        torch.testing.assert_close(result, program())
    assert runs and not any(runs)


def test_sizes_that_overlap_differently_get_their_own_schedule(runs):
    """The two slices are apart, then overlap in part, then are the same."""
    for start, n in [(20, 7), (21, 9), (23, 11), (5, 12), (3, 13), (6, 10), (2, 14), (30, 15)]:
        ours, theirs = torch.arange(50.0), torch.arange(50.0)

        def program(x, start=start, n=n):
            x[2 : 2 + n].mul_(2)
            return x[start : start + n] + 1

        with npufuse.fusion(min_numel=0):
            result = program(ours)
        assert torch.equal(result, program(theirs)) and torch.equal(ours, theirs)
    assert runs[:4] == [True, True, False, True]


def test_a_lone_op_keeps_its_own_arguments(runs):
    for n, low in [(70_001, 0.0), (70_002, 0.25), (70_003, 0.5), (70_004, 0.75)]:
        x = torch.rand(n)
        with npufuse.fusion(backend="auto") as report:
            result = x.clamp(min=low)
        assert torch.equal(result, x.clamp(min=low)) and not report.launches


def test_a_tape_repeats_arithmetic_and_guards_decisions():
    tape = Tape([6, 4])
    rows, columns = tape.inputs
    result = {"area": (rows * columns + 1, "cells")} if rows > columns and decide(max, rows % 2, 0) == 0 else None
    result, evaluate = tape.finish(result)
    assert result == {"area": (25, "cells")}
    assert evaluate(10, 3) == {"area": (31, "cells")}
    assert evaluate(2, 3) is None and evaluate(9, 3) is None


@pytest.mark.parametrize("leak", [int, float, range, lambda size: [1, 2][size], lambda size: size / 2])
def test_a_symbol_cannot_leak_its_value(leak):
    with pytest.raises(TypeError):
        leak(Tape([1]).inputs[0])
