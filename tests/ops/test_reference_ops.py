"""The ops that torch_npu's lazy fusion captures: each of its 79 aten overloads is fused on both backends."""

import pytest
import torch
from ops import calls
from ops.calls import Call, Scene
from ops.oracle import assert_as_eager, fused, widened

from npufuse import torch_private
from npufuse.lowering import foreach, registry

NAMES = """
    abs neg sqrt exp reciprocal exp_
    add.Tensor add.Scalar add_.Tensor sub.Tensor sub_.Tensor
    mul.Tensor mul.Scalar mul_.Tensor mul_.Scalar div.Tensor div.Scalar div_.Tensor div_.Scalar
    pow.Tensor_Tensor pow.Tensor_Scalar pow_.Tensor pow_.Scalar
    floor_divide floor_divide.Scalar floor_divide_.Tensor floor_divide_.Scalar floor_divide.out
    eq.Tensor eq.Scalar ne.Tensor ne.Scalar gt.Tensor gt.Scalar ge.Tensor ge.Scalar
    lt.Tensor lt.Scalar le.Tensor le.Scalar maximum minimum where.self where.self_out
    sigmoid silu tanh tanh_ relu relu_ leaky_relu leaky_relu_ gelu.out
    sigmoid_backward tanh_backward silu_backward gelu_backward
    sum sum.dim_IntList sum.IntList_out matmul mm bmm addmm
    native_batch_norm native_batch_norm_backward batch_norm_stats batch_norm_gather_stats_with_counts
    batch_norm_elemt batch_norm_backward_elemt
    _foreach_sqrt _foreach_sqrt_ _foreach_add_.Scalar _foreach_mul_.Scalar _foreach_div_.Scalar
    _foreach_div_.ScalarList _foreach_addcmul_.Scalar _foreach_addcdiv_.Scalar _foreach_addcdiv_.ScalarList
""".split()  # noqa: SIM905


def call_named(name, scene):
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    if foreach.find(op) is None:
        return calls.targeted(registry.find(op), scene, seed=0)
    values = {"number": 0.75, "List[number]": [0.75, 1.5]}
    arguments = {
        each.name: values.get(each.type) or [scene.tensor(position), scene.tensor(position + 1)]
        for position, each in enumerate(torch_private.parameters_of(op))
    }
    return calls.copied(Call(op, arguments), "self")


def outcome(call):
    return call(), call.arguments


def test_the_list_is_whole():
    assert len(set(NAMES)) == 79


@pytest.mark.parametrize("backend", ["auto", "ascend-sim"])
def test_each_is_fused(backend):
    ours, theirs, wide = (
        [call_named(name, scene) for name in NAMES] for scene in [Scene((2, 3, 8), [torch.float32]) for _ in range(3)]
    )
    with fused(backend) as report:
        results = list(map(outcome, ours))
    assert not report.fallbacks
    assert (report.ops_fused, report.gemms) == (75, 4)
    for result, call, other in zip(results, theirs, wide, strict=True):
        # test_batch_norm.py has the values of the four that eager cannot run here.
        if not str(call.op).startswith("aten.batch_norm"):
            assert_as_eager(result, outcome(call), lambda other=other: outcome(widened(other)))
