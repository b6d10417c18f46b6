"""When memory runs out in a flush, whatever can still be computed is."""

import pytest
import torch
from hazards.harness import SIZE, block, restart, sample

import npufuse
from npufuse.runtime import flush
from npufuse.runtime.memory import Memory


@pytest.fixture
def failures(monkeypatch):
    """Each item makes one allocation of a temporary fail."""
    remaining, provide = [], Memory.provide

    def failing(memory, slot, nbytes):
        if slot not in memory.storages and remaining:
            raise remaining.pop()
        return provide(memory, slot, nbytes)

    monkeypatch.setattr(Memory, "provide", failing)
    return remaining


def program(x, weight, updated):
    """The product's operand is a temporary that must be stored. Nothing else depends on it."""
    before = x * 2 + 1
    product = (x * 2 + 1).view(-1, 8) @ weight
    updated.mul_(2).add_(1)
    return before, updated, x * 2 + 1, product


def operands():
    torch.manual_seed(0)
    return sample(SIZE), sample(8, 8), sample(SIZE + 5)


def test_allocation_that_fails_once_goes_unnoticed(failures):
    given = operands()
    failures.append(MemoryError())
    with block() as report:
        actual = program(*given)
    torch.testing.assert_close(actual, program(*operands()))
    assert report.launches and not failures


@pytest.mark.parametrize("has_compiler", [True, False])
def test_allocation_that_keeps_failing_spares_unrelated_results(failures, has_compiler, monkeypatch, request):
    if not has_compiler:
        monkeypatch.setenv("CC", "no-such-cc")
        restart()
        request.addfinalizer(restart)

    def spared(x, weight, updated):
        product = (x * 2 + 1).view(-1, 8) @ weight
        return x + x, updated.mul_(2), product

    given = operands()
    failures.extend([torch.OutOfMemoryError("no memory")] * 9)
    with block(poison=False):
        *others, product = spared(*given)
        with pytest.raises(torch.OutOfMemoryError, match="no memory"):
            npufuse.flush()
    torch.testing.assert_close(others, spared(*operands())[:-1])
    assert product.isnan().all()


def test_running_out_while_planning_loses_nothing(monkeypatch):
    def no_memory(*_):
        raise MemoryError

    given = operands()
    flush.plans.clear()
    monkeypatch.setattr(flush, "schedule_calls", no_memory)
    with pytest.raises(MemoryError), block():
        actual = program(*given)
    torch.testing.assert_close(actual, program(*operands()))
