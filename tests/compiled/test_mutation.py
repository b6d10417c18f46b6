"""Mutated inputs are updated in place, and results alias what they do in eager."""

import copy

import pytest
import torch
from compiled.harness import assert_as_eager, compiled, random

import npufuse
from npufuse import Refusal
from npufuse.frontend.fx import source


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old * 2)
    return a + b


def shift(a, b):
    a[1:] = a[:-1].clone()
    b[:, 1:] += b[:, :1]
    return a * b


def read_before_and_after(a, b):
    before = a.cumprod(0)
    a.mul_(b).add_(1)
    b.t()[2].zero_()
    return before, a.cumprod(1), a.sum(0) + b


def reads_the_old_value_late(a, b):
    old = a * 1
    a.add_(b)
    return a.cumprod(0) * old, a, a[1], b.t()


def fills_row_by_row(a, b):
    out = torch.zeros(4, 4)
    for row in range(4):
        out[row] = a[row] * b[row] + out[row - 1]
        a[row, row] = out[row].cumprod(0)[-1]
    return out * 2 + 1


def indexed_updates(a, b):
    rows = torch.tensor([0, 2])
    a[rows] = b[:2] * 2 + 1
    a.index_add_(0, rows, a[1:3] * 1)
    b.diagonal().mul_(a[0])
    b.view(-1)[5] = 7
    return a.index_copy(0, rows, b[2:]) + 1


def copies_one_input_to_another(a, b):
    a.copy_(b)
    total = b * 2 + 1
    b.add_(total)
    return total


def strided(a, b):
    a.as_strided((2, 2), (4, 2), 1).add_(1)
    return (a * b + 1).as_strided((3,), (5,), 1) * 2


@pytest.mark.parametrize(
    "function",
    [
        swap,
        shift,
        read_before_and_after,
        reads_the_old_value_late,
        fills_row_by_row,
        indexed_updates,
        copies_one_input_to_another,
        strided,
    ],
)
def test_mutations(function):
    assert_as_eager(function, random((4, 4), (4, 4)))


def test_inputs_with_gaps_and_offsets():
    def inputs():
        whole = torch.randn(2, 9, 8)
        return whole[0, 1:5, ::2], whole[1, 5:, 2:6].t(), whole

    run = compiled(shift)
    for seed in range(3):
        torch.manual_seed(seed)
        ours = inputs()
        theirs = copy.deepcopy(ours)
        torch.testing.assert_close((run(*ours[:2]), ours), (shift(*theirs[:2]), theirs))
    assert npufuse.compiled_report().launches


def test_a_mutated_buffer_in_training():
    def function(x, average):
        average.lerp_(x.detach().mean(0), 0.1)
        return (x - average).square()

    assert_as_eager(function, lambda: (torch.randn(5, 7, requires_grad=True), torch.randn(7)))


def test_inputs_that_overlap_only_in_a_later_call():
    def function(a, b):
        a.copy_(b * 2 + 1)

    run = compiled(function)
    for _ in range(2):
        run(torch.randn(63), torch.randn(63))
    ours = torch.randn(64)
    expected = torch.cat([ours[:1], ours[:-1] * 2 + 1])
    run(ours[1:], ours[:-1])
    assert torch.equal(ours, expected)
    assert npufuse.compiled_report().fallbacks == {("a compiled graph", Refusal.OVERLAP): 1}


def test_results_alias_as_in_eager():
    def function(x):
        y = x.mul_(2).add_(1).sin()
        return x, x[1], y, y.t(), y.detach()

    run = compiled(function)
    for _ in range(3):
        x = torch.randn(4, 4)
        version = x._version
        same, row, y, transposed, detached = run(x)
        assert same is x and x._version > version and row.data_ptr() == x[1].data_ptr()
        assert y.data_ptr() == transposed.data_ptr() == detached.data_ptr() and y is not detached


@pytest.mark.parametrize("changed", ["weight", "result"])
def test_a_change_to_a_saved_tensor_is_noticed(changed):
    run = compiled(lambda x, weight: (x @ weight.transpose(0, 1) * 2).softmax(-1))
    for _ in range(2):
        x, weight = random((4, 4), (4, 4), grad=True)()
        result = run(x, weight)
        (weight if changed == "weight" else result).detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


def test_versions_go_up_as_in_eager():
    def function(a, b, c, d):
        a.mul_(2)[1].add_(1)
        torch._foreach_add_([b], [a])
        c.data.sub_(b)
        torch.nn.functional.batch_norm(a, d[0], d[1], training=True)

    run = compiled(function)
    for _ in range(2):
        ours, theirs = (random(*[(4, 4)] * 4)() for _ in range(2))
        run(*ours), function(*theirs)
        assert [x._version for x in ours] == [x._version for x in theirs]
    assert npufuse.compiled_report().launches


@pytest.fixture
def allocated(monkeypatch):
    """The number of elements of each tensor that a replay needs memory for."""
    sizes, allocate = [], source._Writer.allocate

    def spy(writer, allocation, is_temporary):
        sizes.append(torch.Size(allocation.layout[0]).numel())
        allocate(writer, allocation, is_temporary)

    monkeypatch.setattr(source._Writer, "allocate", spy)
    return sizes


def test_a_cache_is_not_copied_to_change_a_row(allocated):
    def function(keys, values, row, position):
        keys[1, :, 5] = row * 2 + 1
        values.index_copy_(2, position, row.expand(2, 1, 3, 8).transpose(1, 2))
        return keys.cumprod(2)[1, 0], values.cumprod(2)[1, 0]

    report = assert_as_eager(function, lambda: (*torch.randn(2, 2, 3, 64, 8), torch.randn(3, 8), torch.tensor([9])))
    assert max(allocated, default=0) <= 48 and report.launches <= 2


def test_no_small_update_copies_or_walks_its_table(allocated):
    @torch.library.custom_op("npufuse_test::stamp", mutates_args=("table",))
    def stamp(table: torch.Tensor, row: torch.Tensor) -> None:
        table[3].copy_(row)

    def function(table, row, positions):
        table.view(-1, 32)[positions] = row[:32] * 2 + 1
        table[7:9] += 0.5
        table[:2, 9:11] *= 3
        stamp(table[10:], row * 3 - 1)
        return table.scatter_(1, positions[None], 4.0)

    report = assert_as_eager(function, lambda: (torch.randn(512, 64), torch.randn(64), torch.tensor([40, 2])))
    assert max(allocated, default=0) <= 64 and report.bytes_moved < 4096


def test_an_input_is_read_after_an_update_of_one_that_overlaps_it():
    def function(target, source):
        target.add_(10)
        return source * 2 + 1

    run = compiled(function)
    run(torch.zeros(6), torch.zeros(6))
    ours, theirs = torch.arange(9.0), torch.arange(9.0)
    assert torch.equal(run(ours[:6], ours[3:]), function(theirs[:6], theirs[3:])) and torch.equal(ours, theirs)
    assert npufuse.compiled_report().launches


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimizer_step_stores_nothing_but_its_state(allocated, foreach):
    ours = [torch.nn.Parameter(torch.randn(shape)) for shape in [(40, 30), (50,), (40, 30)]]
    theirs = copy.deepcopy(ours)
    optimizers = [torch.optim.AdamW(parameters, lr=0.01, foreach=foreach) for parameters in (ours, theirs)]
    step = compiled(optimizers[0].step, fullgraph=False)
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = other.grad = torch.randn_like(one)
        step(), optimizers[1].step()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(optimizer.state_dict()["state"] for optimizer in optimizers))
    assert npufuse.compiled_report().launches and max(allocated, default=0) <= 1


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: [(a + b).view(-1)],
        lambda a, b: [(a.view(4, 4) + b).sin()],
        lambda a, b: [a + 1, b + 1],
    ],
    ids=["a view of the upstream gradient", "a view and its base", "one upstream gradient twice"],
)
def test_inputs_with_equal_gradients_accumulate_them_apart(function):
    def gradients(run):
        torch.manual_seed(0)
        inputs, found = random((4, 4), (4, 4), grad=True)(), []
        for _ in range(2):
            for _ in range(2):
                total = sum(run(*inputs))
                (total * torch.randn_like(total)).sum().backward()
            for x in inputs:
                found.append(x.grad)
                x.grad = None
        return found

    torch.testing.assert_close(gradients(compiled(function)), gradients(function))


def test_a_view_that_is_the_gradient_of_two_inputs_stays_one_tensor():
    run = compiled(lambda a, b: (a + b).view(-1))
    for _ in range(2):
        inputs = random((4, 4), (4, 4), grad=True)()
        first, second = torch.autograd.grad(run(*inputs), inputs, torch.randn(16))
        assert first is second
