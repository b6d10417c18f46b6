"""PyTorch's own samples of the fused ops, forward and backward, through the backend."""

import random
import warnings

import pytest
import torch
from ops.opinfo import FOREACH, _samples, fused_ops
from ops.oracle import assert_as_eager, widened
from ops.trial import Inputs, _outcome

import npufuse


def outcome(function, inputs, with_grad):
    """Results, arguments and gradients, or the error. AOTAutograd chooses the strides of gradients itself."""
    with warnings.catch_warnings(action="ignore"):
        found = _outcome(function, inputs, with_grad, torch.enable_grad)
    gradients = [each if each is None else each.to_dense().contiguous() for each in found.get("gradients", ())]
    return found.get("error") or [found["results"], found["arguments"], gradients]


def check_sample(function, arguments, with_grad, backend):
    """It is recorded, and then replayed."""
    inputs = Inputs(arguments)
    expected = outcome(function, inputs, with_grad)
    if isinstance(expected, list):
        torch.compiler.reset()
        options = {"backend": backend, "min_numel": 0}
        run = torch.compile(lambda *a, **k: function(*a, **k), backend="npufuse", dynamic=False, options=options)
        for _ in range(2):
            actual = outcome(run, inputs, with_grad)
            assert_as_eager(actual, expected, lambda: outcome(function, Inputs(widened(arguments)), with_grad))


def check(op, dtype, limit, backend="auto"):
    if dtype not in op.supported_dtypes("cpu"):
        return
    with_grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu") and dtype.is_floating_point
    for index, sample in _samples(op, dtype, with_grad, limit):
        try:
            arguments = (sample.input, *sample.args), sample.kwargs
            check_sample(op.method_variant if op in FOREACH else op.op, arguments, with_grad, backend)
        except AssertionError as error:
            raise AssertionError(f"{op.full_name} {dtype} sample {index}: {error}") from error


def test_a_sample_of_the_fused_ops(backend):
    rng = random.Random(backend)
    for op in rng.sample(fused_ops(), 12 if backend == "auto" else 3):
        check(op, rng.choice([torch.float32, torch.bfloat16]), 1, backend)
    assert npufuse.compiled_report().launches


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=str)
@pytest.mark.parametrize("op", fused_ops(), ids=lambda op: op.full_name)
def test_every_fused_op(op, dtype):
    check(op, dtype, 2)
