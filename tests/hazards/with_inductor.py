"""Run by test_compilers.py, in a process that has not imported Dynamo or Inductor."""

import sys

import torch

import npufuse


def model(x, weight):
    return (x @ weight) * 3


def step(function, x, weight):
    """Inductor's own kernels read a product, which it leaves to aten, and the incoming gradient."""
    loss = (function(x * 2 + 1, weight) * 2).sum()
    return loss, torch.autograd.grad(loss, weight)


x, weight = torch.randint(-3, 4, (2, 16, 16), dtype=torch.float32).unbind()
weight = weight.clone().requires_grad_()
expected = step(model, x, weight)
with npufuse.fusion(min_numel=0) as report:
    torch.testing.assert_close(step(model, x, weight), expected)
    assert "torch._dynamo" not in sys.modules
    compiled = torch.compile(model, fullgraph=True, options={"cpp.simdlen": 0, "cpp_cache_precompile_headers": False})
    for _ in range(2):
        torch.testing.assert_close(step(compiled, x, weight), expected)
assert report.launches

torch.testing.assert_close(step(compiled, x, weight), expected)
# An older Dynamo compiles anew on each call under any dispatch mode. docs/limits.md says so.
stance = "default" if torch.__version__ < "2.13" else "fail_on_recompile"
with torch.compiler.set_stance(stance), npufuse.fusion(min_numel=0) as report:
    torch.testing.assert_close(step(compiled, x, weight), expected)
assert report.launches

from torch._dynamo import trace_rules  # noqa: E402

assert torch.Tensor.tolist in trace_rules.get_tensor_method()
print("agreed")
