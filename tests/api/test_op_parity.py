import subprocess
import sys

import pytest
import torch

from npufuse import Refusal


def is_fused():
    return torch._C._len_torch_dispatch_stack() > 0


class WrongGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * (3 if is_fused() else 2)


def test_it_runs_each_backend_and_leaves_the_arguments_alone(op_parity):
    x = torch.ones(4, 4)
    reports = op_parity(lambda a, b, scale: a.add_(b * scale), x[:2], x[2:], scale=2)
    assert {name: report.launches for name, report in reports.items()} == {"cpu": 1, "ascend-sim": 1}
    assert torch.equal(x, torch.ones(4, 4))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x + is_fused(), "result on cpu"),
        (lambda x: (x * 2).to(torch.float64 if is_fused() else torch.float32), "dtype"),
        (lambda x: (x * 2).t().contiguous().t() if is_fused() else x * 2, "strides"),
        (lambda x: x.detach().add_(is_fused()) * 0, "arguments on cpu"),
        (WrongGradient.apply, "gradients on cpu"),
        (lambda x: x.detach().cumsum(0), "nothing was fused on cpu"),
    ],
)
def test_it_catches(op_parity, function, words):
    with pytest.raises(AssertionError, match=words):
        op_parity(function, torch.randn(3, 4, requires_grad=True))


def test_an_expected_refusal_must_happen(op_parity):
    x = torch.randn(3, dtype=torch.float64)
    op_parity(torch.neg, x, refusal={"ascend-sim": Refusal.HARDWARE_DTYPE})
    with pytest.raises(AssertionError, match="no call was refused as HARDWARE_DTYPE on cpu"):
        op_parity(torch.neg, x, refusal="hardware_dtype")
    with pytest.raises(AssertionError, match="expected 2 launches"):
        op_parity(torch.neg, x, launches=2)


def test_the_plugin_does_not_import_torch(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\ndef test(): assert 'npufuse.pytest_plugin' in sys.modules and 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout
