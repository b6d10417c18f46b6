"""Dropout's mask is eager's, draw for draw, and so is the generator afterwards."""

import threading

import pytest
import torch
import torch.nn.functional as F

import npufuse
from npufuse import Refusal
from npufuse.backends.devices import host


@pytest.fixture(autouse=True)
def draws():
    with npufuse.fusion(min_numel=0):
        _ = torch.ones(3) * 2 + 1
    draws = host("auto").backend.runtime.draws
    if not draws.fill(torch.empty(1, dtype=torch.bool), 0.5, torch.Generator()):
        pytest.skip("this build of PyTorch has another stream")
    return draws


def both(program, **options):
    torch.manual_seed(5)
    expected = program(), torch.get_rng_state()
    torch.manual_seed(5)
    with npufuse.fusion(**options) as report:
        actual = program(), torch.get_rng_state()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)
    return report


def refusals(report):
    return {reason for op, reason in report.fallbacks if "bernoulli" in op}


@pytest.mark.parametrize("skipped", [0, 1, 623, 624, 625])
def test_any_count_from_any_position(draws, skipped):
    for count in (1, 7, 311, 312, 313, 1872, 1873, 2184, 20_001):
        ours, theirs = (torch.Generator().manual_seed(count) for _ in range(2))
        for generator in (ours, theirs):
            torch.rand(skipped, generator=generator)
        for p in (0.0, 1e-3, 0.9, 1.0):
            mask = torch.empty(count + 1, dtype=torch.bool)[1:]
            assert draws.fill(mask, p, ours)
            assert torch.equal(mask, torch.empty(count).bernoulli_(p, generator=theirs).bool())
            assert torch.equal(ours.get_state(), theirs.get_state())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_dropout_fuses_with_eagers_values_and_gradients(dtype):
    x = torch.randn(3, 50, 21, 23).to(dtype, memory_format=torch.channels_last).requires_grad_()

    def program():
        torch.randn(1)  # It leaves a second number cached in the generator.
        y = F.dropout(x * 2, 0.1) + x
        return y, torch.autograd.grad(y, x, y.detach()), torch.randn(1)

    report = both(program, min_numel=0)
    assert report.launches == 1 and not refusals(report)


def test_the_draw_happens_at_the_call_and_the_write_in_its_turn():
    def program():
        x, generator = torch.ones(20_000), torch.Generator().manual_seed(1)
        before = x * 3
        x.bernoulli_()
        torch.manual_seed(9)
        return before, x, x._version, torch.ones(9000).bernoulli_(0.2, generator=generator), generator.get_state()

    assert not refusals(both(program, min_numel=0))


def test_gaps_and_bad_probabilities_are_left_to_pytorch():
    def program():
        with pytest.raises(RuntimeError, match="expects p to be in"):
            torch.ones(20_000).bernoulli_(1.5)
        return torch.ones(200, 200)[:, :99].bernoulli_(0.5)

    assert refusals(both(program, min_numel=0)) == {Refusal.NOT_CONTIGUOUS}


def test_another_stream_fails_the_proof_and_is_left_to_pytorch(draws, monkeypatch):
    native = draws._bernoulli
    monkeypatch.setattr(
        draws, "_bernoulli", lambda state, at, threshold, *rest: native(state, at, threshold // 2, *rest)
    )
    monkeypatch.delitem(vars(draws), "_is_eagers_stream")
    assert refusals(both(lambda: F.dropout(torch.ones(20_000)), min_numel=0)) == {Refusal.RANDOM_STREAM}


def test_no_number_is_drawn_twice_by_threads_that_share_a_generator(draws):
    shared, alone, mask = torch.Generator(), torch.Generator(), torch.empty(5000, dtype=torch.bool)
    other = threading.Thread(target=lambda: [torch.rand(100, generator=shared) for _ in range(2000)])
    other.start()
    assert all(draws.fill(mask, 0.5, shared) for _ in range(2000))
    other.join()
    torch.rand(2000 * (100 + 2 * 5000), generator=alone)
    assert torch.equal(shared.get_state(), alone.get_state())
