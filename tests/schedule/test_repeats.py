"""An optimizer's step is lowered and fused once for each distinct parameter shape, and not once for each parameter."""

import copy
from unittest import mock

import pytest
import torch

import npufuse
from npufuse.lowering.conform import DeviceTrace
from npufuse.runtime import flush
from npufuse.schedule import repeats

SHAPES = [(5, 7), (33,), (2, 3, 4)]


@pytest.mark.parametrize(("foreach", "clips"), [(True, False), (False, False), (True, True)])
def test_work_does_not_grow_with_the_parameters(monkeypatch, foreach, clips):
    def step(parameters):
        if clips:
            torch.nn.utils.clip_grad_norm_(parameters, 0.1, foreach=True)
        torch.optim.AdamW(parameters, foreach=foreach).step()

    ours = [torch.randn(shape) for shape in SHAPES * 40]
    for parameter in ours:
        parameter.grad = torch.randn_like(parameter)
    theirs = copy.deepcopy(ours)
    flush.plans.clear()
    monkeypatch.setattr(repeats, "fuse", fuse := mock.Mock(wraps=repeats.fuse))
    spy = mock.patch.object(DeviceTrace, "lower", autospec=True, side_effect=DeviceTrace.lower)
    with spy as lower, npufuse.fusion(min_numel=2) as report:
        step(ours)
    step(theirs)
    torch.testing.assert_close(ours, theirs)
    fused_nodes = sum(len(call.args[0].nodes) for call in fuse.call_args_list)
    assert report.launches and lower.call_count < 60
    assert fused_nodes < 60 + 3 * len(ours) * clips  # The norms all meet in one sum.


def test_copies_with_temporaries_reductions_and_lone_calls():
    def program(inputs):
        shifted = [((x * k)[1:] + 1).softmax(0) for k, x in enumerate(inputs[:60], 2)]
        return shifted, [x * 3 for x in inputs[60:]]

    inputs = [torch.randn(70_000 + 8 * (k % 2)) for k in range(80)]
    with npufuse.fusion() as report:
        actual = program(inputs)
    torch.testing.assert_close(actual, program(inputs))
    assert report.launches and report.fallbacks["aten.mul.Tensor", npufuse.Refusal.ALONE] == 20
