"""The scheduler's choices, from a graph to its steps: memory, traffic, jobs and the time that planning takes."""

from dataclasses import replace

import pytest
import torch
from schedule.graphs import LIMITS, Program

from npufuse.ir import view as views
from npufuse.ir.prims import F32
from npufuse.schedule import dependencies, memory
from npufuse.schedule.loops import CallPattern, find_chunks, find_unsplit


def kernels(program):
    return {step.kernel for step in program.schedule.steps if step.kernel}


def product(p, left, right):
    result = p.array((left.shape[0], right.shape[1]), F32)
    p.product(result.view, (left.view, right.view))
    return result


def peak(schedule):
    """In bytes, of the buffers that the steps create."""
    used = most = 0
    for step in schedule.steps:
        used += sum(nbytes for _, nbytes in step.first_writes)
        most = max(most, used)
        used -= sum(schedule.fresh.get(buffer, 0) for buffer in step.last_uses if buffer not in schedule.live)
    return most


def accumulated_products(count):
    p = Program()
    left, right = p.random(32, 4), p.random(4, 32)
    total = product(p, left, right)
    for _ in range(count):
        total = p.op(total + product(p, left, right))
    p.check(total)
    return p.schedule


def test_products_wait_for_their_one_consumer_only_within_the_bound(monkeypatch):
    one = 32 * 32 * 4
    assert peak(accumulated_products(7)) >= 8 * one
    monkeypatch.setattr(memory, "SPARE_BYTES", one)
    assert peak(accumulated_products(7)) <= 4 * one


def test_jobs_do_not_move_up_beyond_the_bound(monkeypatch):
    def plan():
        p = Program()
        x, right = p.random(32, 32), p.random(32, 1)
        p.check(*[product(p, p.op(p.random(32, 32) * 2 + x.narrow(0, row, 1)), right) for row in range(10)])
        return p.schedule

    assert len(plan().steps) == 11
    monkeypatch.setattr(memory, "SPARE_BYTES", 0)
    assert peak(plan()) < 2 * 32 * 32 * 4


@pytest.mark.parametrize("width", [1, 2, 3, 5])
def test_a_stencil_moves_no_more_than_eager_and_repeats_its_kernels(width):
    p = Program()
    u = p.random(400)
    for _ in range(24):
        length = u.shape[0] - width
        u = p.op(sum([u.narrow(0, shift + 1, length) for shift in range(1, width)], u.narrow(0, 1, length)) * 0.5)
    p.check(u)
    assert p.schedule.traffic <= sum(view.traffic for node in p.nodes for view in (node.store, *node.loads))
    assert len(kernels(p)) <= 2
    assert len(p.schedule.fresh) < 5 * 24


def test_equal_independent_kernels_share_a_launch():
    def plan(limits):
        p = Program()
        parameters = [p.random(size) for size in range(2, 22)]
        for x in parameters:
            p.write(x, p.op(x * 2) + p.random(*x.shape))
        p.check(*parameters, limits=limits)
        return [len(step.geometries) for step in p.schedule.steps]

    assert plan(LIMITS) == [20]
    assert plan(replace(LIMITS, max_jobs=8)) == [8, 8, 4]
    assert plan(replace(LIMITS, max_jobs=1)) == [1] * 20


def test_equal_kernels_that_depend_on_each_other_do_not():
    p = Program()
    x = p.random(70)
    for start in range(0, 60, 10):
        p.write(x.narrow(0, start + 10, 9), x.narrow(0, start + 1, 9) * 2)
    p.check(x)
    assert len(kernels(p)) == 1 and [len(step.geometries) for step in p.schedule.steps] == [1] * 6


@pytest.mark.parametrize("kind", ["rows", "columns", "growing prefix"])
def test_many_writes_to_one_buffer_are_ordered_in_linear_time(monkeypatch, kind):
    def comparisons(count):
        p, made = Program(), []
        monkeypatch.setattr(dependencies, "may_overlap", lambda *pair: made.append(1) or views.may_overlap(*pair))
        axis = int(kind == "columns")
        whole = p.input(torch.zeros((3, count) if axis else (count, 3)))
        part = p.random(*((3, 1) if axis else (1, 3)))
        for at in range(count):
            value = p.reduce("reduce_max", whole.narrow(0, 0, at + 1), [0]) if kind == "growing prefix" else part
            p.write(whole.narrow(axis, at, 1), value + part)
        p.check(p.op(whole * 2))
        assert len(kernels(p)) <= 5
        return len(made) / count

    assert comparisons(400) <= (6 * dependencies.MAX_OVERLAP_TESTS if kind == "growing prefix" else 4)


def forms(structures, pieced=()):
    return [CallPattern(each, False, True, each in pieced) for each in structures]


@pytest.mark.parametrize("count", range(9, 30))
def test_every_length_of_a_loop_is_cut_into_the_same_chunks(count):
    sources = [[at - 1] if at % 3 != 1 else [at - 1, at - 2] for at in range(3 * count)]
    starts = find_chunks(forms("abc" * count), [[at for at in own if at >= 0] for own in sources])
    lengths = [stop - start for start, stop in zip([0, *starts], [*starts, 3 * count], strict=True)]
    assert set(lengths) == {24, 3} and lengths[-1] == 3 and lengths.count(3) <= 8


def test_independent_iterations_and_short_loops_are_left_whole():
    assert find_chunks(forms("ab" * 30), [[at - 1] if at % 2 else [] for at in range(60)]) == []
    assert find_chunks(forms("a" * 24), [[at - 12] if at >= 12 else [] for at in range(24)]) == []
    assert find_chunks(forms("a" * 8), [[], *[[at] for at in range(7)]]) == []


@pytest.mark.parametrize(("terms", "unsplit"), [(3, 0), (6, 11)])
def test_only_a_short_sum_of_pieced_results_is_cut(terms, unsplit):
    sources = [[at - 2, at - 1] if at % 2 == 0 and at else [] for at in range(2 * terms - 1)]
    assert len(find_unsplit(forms("p" + "pa" * (terms - 1), pieced="p"), sources)) == unsplit
