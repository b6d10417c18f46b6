import itertools

import pytest
import torch

import npufuse
from npufuse import comparison
from npufuse.capture import census


def test_it_interleaves_and_leaves_the_arguments_alone():
    sides = []

    def step(x):
        sides.append(torch._C._len_torch_dispatch_stack())
        return torch.nn.functional.dropout(x.mul_(2)) + 1

    x = torch.ones(64)
    result = npufuse.compare(step, x, rounds=4, min_numel=0)
    assert result.agrees and result.error == 0 and result.report.launches
    assert torch.equal(x, torch.ones(64))
    assert sides[3:11] == [1, 0, 0, 1, 1, 0, 0, 1]
    assert "The results agree" in str(result)


def test_a_model_and_its_optimizer_are_copied_together():
    def step(model, optimizer, x):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss, model.weight

    model = torch.nn.Linear(4, 4)
    before = model.weight.clone()
    assert npufuse.compare(
        step, model, torch.optim.SGD(model.parameters(), 0.1), model(torch.randn(2, 4)), min_numel=0
    ).agrees
    assert torch.equal(model.weight, before)


def test_it_reports_a_difference():
    result = npufuse.compare(lambda x: x + torch._C._len_torch_dispatch_stack(), torch.ones(4), rounds=1)
    assert (result.agrees, result.error) == (False, 1.0) and "DIFFER" in str(result)


def test_hidden_state_is_not_blamed_on_fusion():
    counter = itertools.count()
    result = npufuse.compare(lambda x: x + next(counter), torch.ones(4), rounds=1)
    assert result.agrees is None and "not compared" in str(result)


def test_times_and_the_fusable_share_on_a_fake_clock(monkeypatch):
    """The clock moves 1 s in each add and 3 s in each product that PyTorch runs."""
    now = [0.0]

    class Timed(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            now[0] += {torch.ops.aten.add.Tensor: 1, torch.ops.aten.mm.default: 3}[func]
            return torch.zeros(())

    for module in (comparison, census):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    x = torch.Tensor._make_wrapper_subclass(Timed, (2, 2))
    result = npufuse.compare(lambda: (x + x, x @ x), rounds=3)
    assert (result.eager_seconds, result.speedup, result.fusable_share) == (4, 1, 0.25)
    assert result.ceiling == pytest.approx(4 / 3)


def test_bad_rounds():
    with pytest.raises(ValueError, match="rounds cannot be 0"):
        npufuse.compare(print, rounds=0)
