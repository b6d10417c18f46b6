import inspect

import pytest
import torch

import npufuse
from npufuse import formula
from npufuse.lowering import registry
from npufuse.lowering.pointwise import pointwise
from npufuse.lowering.signature import forget_signatures
from npufuse.ops import activations
from npufuse.schedule.assemble import assemble as assemble_kernel


@pytest.fixture
def faulty_sigmoid():
    """Wrong above 2, and only there."""
    declaration = registry.find(torch.ops.aten.sigmoid.default).declaration
    pointwise(declaration.op)(lambda x: formula.where(x > 2, x * 0.1, formula.sigmoid(x)))
    yield
    pointwise(declaration.op, integers_to_float=True)(activations.f.sigmoid)


def test_a_faulty_lowering_is_named_with_its_line_and_worst_element(faulty_sigmoid, backend):
    x = torch.zeros(3, 5)
    x[1, 2], x[2, 4] = 1.5, 40.0
    with pytest.raises(npufuse.VerificationError) as error, npufuse.fusion(verify=True, min_numel=0, backend=backend):
        scaled = x * 2
        result, line = scaled.sigmoid() + 1, inspect.currentframe().f_lineno
    message = str(error.value)
    assert f"aten.sigmoid.default at runtime/test_verify.py:{line} departs" in message
    assert "2 of 15 elements" in message and "index [2, 4], is 8.0 where eager has 1.0" in message
    assert torch.equal(result, (x * 2).sigmoid() + 1)


def test_a_fault_in_fusing_is_caught_too(monkeypatch):
    def swap_operands(group, names):
        call = assemble_kernel(group, names)
        return call._replace(views=(call.views[1], call.views[0], *call.views[2:])) if len(call.calls) > 1 else call

    monkeypatch.setattr("npufuse.schedule.window.assemble", swap_operands)
    x, y = torch.randn(2, 7).unbind()
    try:
        with pytest.raises(npufuse.VerificationError, match=r"aten\.mul\.Tensor .* only when it is fused"):  # noqa: SIM117
            with npufuse.fusion(verify=True, min_numel=0):
                result = (x - y) * 3
    finally:
        forget_signatures()
    assert torch.equal(result, (x - y) * 3)


def test_rounding_that_adds_up_is_not_blamed(caplog):
    x = torch.randn(1 << 16) * 1000
    with caplog.at_level("INFO", "npufuse"), npufuse.fusion(verify=True, min_numel=0) as report:
        residue = (x - x.mean()).sum()
    assert report.launches == 1 and residue.abs() < 1
    assert "rounding adds up" in caplog.text


def test_a_training_step_verifies():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.GELU())
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    with npufuse.fusion(verify=True, min_numel=0) as report:
        model(torch.randn(16, 8)).square().mean().backward()
        optimizer.step()
    assert report.launches > 4
