"""A seeded sample of PyTorch's OpInfo database, for the ops that npufuse fuses. opinfo.py runs all of it."""

import random

import pytest
import torch
from ops.alone import left_alone
from ops.interpreted import interpreted
from ops.opinfo import Sweep, fused_ops

DTYPES = [torch.float32, torch.bfloat16, torch.int32]


def finish(sweep):
    assert not sweep.mismatches, "\n".join(sweep.mismatches)
    assert sweep.counts["ops fused"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_sample_of_every_fused_op(dtype):
    sweep = Sweep("auto")
    with interpreted():
        for op in fused_ops():
            sweep.run(op, dtype, limit=1)
    finish(sweep)


def test_every_op_that_may_be_left_alone_fills_its_result_where_that_lies():
    sweep = Sweep("auto")
    with interpreted(), left_alone() as (ran, faults):
        for op in fused_ops():
            sweep.run(op, torch.float32, limit=None if "loss" in op.name or "entropy" in op.name else 2)
    assert not (faults or sweep.mismatches), "\n".join([*faults, *sweep.mismatches])
    assert len(ran) > 200


def test_error_inputs_raise_as_in_eager():
    sweep = Sweep("auto")
    with interpreted():
        for op in fused_ops():
            sweep.run_errors(op)
    assert not sweep.mismatches, "\n".join(sweep.mismatches)
    assert sweep.counts["calls that raise"]


def test_samples_in_compiled_kernels(backend):
    sweep, rng = Sweep(backend), random.Random(backend)
    for op in rng.sample(fused_ops(), 50 if backend == "auto" else 20):
        sweep.run(op, rng.choice(DTYPES[:2]), limit=1)
    finish(sweep)
