import dataclasses
import itertools
import re

import pytest
import torch

import npufuse
from npufuse import comparison


def test_it_interleaves_and_leaves_the_arguments_alone():
    sides = []

    def step(x):
        sides.append(torch._C._len_torch_dispatch_stack())
        return torch.nn.functional.dropout(x.mul_(2)) + 1

    x = torch.ones(64)
    result = npufuse.compare(step, x, rounds=4, min_numel=0)
    assert result.agrees and result.error == 0 and result.report.launches
    assert torch.equal(x, torch.ones(64))
    assert sides[6:18] == [1, 0, 0, 1] * 3
    assert "The results agree" in str(result)
    assert re.findall(r"\d\.\d+x", str(result)) == [f"{result.speedup:.2f}x"]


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


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    label: str = "text"


@pytest.mark.parametrize("wrap", [torch.Tensor.numpy, lambda x: x.numpy()[0], Output, torch.Tensor.to_sparse])
def test_it_looks_inside_results(wrap):
    assert npufuse.compare(lambda x: wrap(x + 1), torch.ones(4), rounds=1).agrees is True
    wrong = npufuse.compare(lambda x: wrap(x + torch._C._len_torch_dispatch_stack()), torch.ones(4), rounds=1)
    assert wrong.agrees is False


def test_untouched_arguments_prove_nothing():
    assert npufuse.compare(lambda x: str(x.shape), torch.ones(4), rounds=1).agrees is None
    assert npufuse.compare(lambda: None, rounds=1).agrees is None
    assert npufuse.compare(lambda x: str(x.add_(1).shape), torch.ones(4), rounds=1).agrees is True


def test_a_wrong_update_shows_in_the_second_loss():
    def step(model, x):
        loss = model(x).sum()
        model.bias.detach().add_(torch._C._len_torch_dispatch_stack())
        return loss

    assert npufuse.compare(step, torch.nn.Linear(4, 4), torch.ones(4), rounds=1).agrees is False


def test_complex_results_have_the_tolerance_of_their_parts():
    def off_by(error):
        return lambda x: x * (1 + error * torch._C._len_torch_dispatch_stack())

    x = torch.ones(4, dtype=torch.complex64)
    assert [npufuse.compare(off_by(error), x, rounds=1).agrees for error in (1e-6, 1e-2)] == [True, False]


def test_sparse_arguments():
    assert npufuse.compare(lambda a, x: (a @ x).tanh(), torch.eye(4).to_sparse(), torch.ones(4, 4), rounds=1).agrees


def test_the_report_is_of_a_call_whose_result_is_used():
    report = npufuse.compare(lambda x: (x * 2 + 1).tanh(), torch.ones(4), rounds=1, min_numel=0).report
    assert (report.ops_fused, report.launches) == (3, 1)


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

    monkeypatch.setattr(comparison, "perf_counter", lambda: now[0])
    x = torch.Tensor._make_wrapper_subclass(Timed, (2, 2))
    result = npufuse.compare(lambda: (x + x, x @ x), rounds=3)
    assert (result.eager_seconds, result.speedup, result.fusable_share) == (4, 1, 0.25)
    assert result.ceiling == pytest.approx(4 / 3)


def test_bad_rounds():
    with pytest.raises(ValueError, match="rounds cannot be 0"):
        npufuse.compare(print, rounds=0)


def test_keywords_reach_the_function():
    def scale(x, *, by, level, **_):
        return x.mul_(by) + level

    by = torch.full((4,), 2.0)
    result = npufuse.compare(scale, x=torch.ones(4), by=by, kwargs={"level": 7}, level=1, min_numel=0, rounds=1)
    assert result.agrees and result.report.ops_fused == 2
    with pytest.raises(ValueError, match="Did you mean 'min_numel'"):
        npufuse.compare(scale, torch.ones(4), by=by, min_numle=0)


def test_peak_memory():
    x = torch.ones(9 << 20)
    result = npufuse.compare(lambda: (x * 2 + 1).sum(), rounds=1, min_numel=0, poison=False)
    if result.eager_peak_bytes is None:
        pytest.skip("this sandbox does not let a process reset its peak")
    assert result.eager_peak_bytes == pytest.approx(2 * x.nbytes, rel=0.1)
    assert result.fused_peak_bytes < x.nbytes / 2 and "Peak memory of a call: eager 7" in str(result)
