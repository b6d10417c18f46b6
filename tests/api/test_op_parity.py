import re
import subprocess
import sys
from pathlib import Path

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


def test_an_op_left_to_pytorch_fails_though_its_neighbours_fuse(op_parity):
    x = torch.rand(9)
    with pytest.raises(AssertionError, match=r'aten.igamma.default was left to PyTorch on cpu.*"unsupported_op"'):
        op_parity(lambda x: x.igamma(x) * 3, x)
    with pytest.raises(AssertionError, match=r'aten.neg.default was left to PyTorch on ascend-sim.*"hardware_dtype"'):
        op_parity(lambda x, wide: (x * 3, -wide), x, x.double())


def test_naming_one_refusal_does_not_excuse_another(op_parity):
    def function(x):
        return x.igamma(x) * 3, x.int() // 2

    with pytest.raises(AssertionError, match=r"aten.floor_divide.default was left"):
        op_parity(function, torch.rand(9), refusal="unsupported_op")
    op_parity(function, torch.rand(9), refusal=["unsupported_op", Refusal.INTEGER_DIVISION])


def test_ops_that_could_have_no_formula_need_no_naming(op_parity):
    op_parity(lambda x: (x.cumsum(0).sort().values * x.dot(torch.rand_like(x)), x.equal(x)), torch.rand(9))


def test_the_references_example_fails_with_its_formula_deleted(op_parity):
    page = (Path(__file__).parents[2] / "docs/reference.md").read_text()
    snippets = [each for each in re.findall(r"^```python\n(.*?)^```", page, re.S | re.M) if "snake" in each]
    example = "import torch, npufuse\n" + "\n".join(snippets).replace("mine::", "npufuse_tests::reference_")
    (declaration,) = re.findall(r"^@npufuse.pointwise.*\ndef .*\n(?: .*\n)+", example, re.M)
    names = {}
    exec(example.replace(declaration, ""), names)
    with pytest.raises(AssertionError, match=r"snake.default was left to PyTorch"):
        names["test_snake"](op_parity)
    exec(declaration, names)
    names["test_snake"](op_parity)


def test_the_plugin_does_not_import_torch(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\ndef test(): assert 'npufuse.pytest_plugin' in sys.modules and 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout
