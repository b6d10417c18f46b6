"""Every fused op against what the real torch_npu makes of the same call."""

import re
import warnings

import pytest
import torch
from ops.calls import Scene, call_of, plain_numbers
from torch.utils._pytree import tree_leaves, tree_map_only

import npufuse
from npufuse.lowering import foreach, registry

F32, F16, BF16, I32, I64, BOOL = torch.float32, torch.half, torch.bfloat16, torch.int32, torch.int64, torch.bool
DTYPES = [[F32], [F16], [BF16], [I32], [I64], [BOOL], [BF16, F32], [F32, F16], [F16, F16, F32], [I32, F32], [F32, BOOL]]
LAYOUTS = [("channels-last",), ("permuted",), ("padded", "broadcast"), ("broadcast", "padded"), ("0-dim", "contiguous")]
# Sound calls that npufuse runs and torch_npu does not: gelu to a channels-last result, and _foreach_sub on int64.
GAPS, UNSUPPORTED = re.compile(r"Only c10::MemoryFormat::Contiguous is supported|input must be half"), "unsupported"


def on_npu(tensor):
    """It keeps the strides, which `.npu()` does not where there are gaps."""
    whole = tensor.new_empty(0).set_(tensor.untyped_storage())
    return whole.npu().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def calls(scene, seed):
    for form in registry.forms():
        if form.target is None and form.op.namespace == "aten":
            op, arguments = call_of(form, scene, seed)
            device = {"device": torch.device("npu", 0)} if "Device? device" in str(op._schema) else {}
            yield op, (), arguments | device
    for op, found in foreach.forms():
        if not op._schema.is_mutable:
            made = {"List[Tensor]": lambda at: [scene.tensor(at)], "List[number]": lambda at: [scene.number(at)]}
            made |= {"Tensor": lambda at: scene.tensor(at, ()), "number": scene.number}
            yield op, [made[p.type](at) for at, p in enumerate(found.parameters) if not p.is_optional], {}


def layouts(op, args, kwargs):
    try:
        results = tree_leaves(op(*args, **kwargs))
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        return UNSUPPORTED if GAPS.search(str(error)) else f"raises {type(error).__name__}"
    return [y if y is None else (y.dtype, tuple(y.shape), y.stride()) for y in results]


def mismatches(dtypes):
    """Yields one entry for each call that is fused: None, or how its results differ from torch_npu's."""
    for seed, layout in enumerate(LAYOUTS):
        scene, moved = Scene((2, 4, 3, 6), dtypes, layout, plain_numbers(dtypes[seed % len(dtypes)]), seed), {}

        def move(tensor, moved=moved):
            if id(tensor) not in moved:
                moved[id(tensor)] = tensor, on_npu(tensor)
            return moved[id(tensor)][1]

        every = tree_map_only(torch.Tensor, move, list(calls(scene, seed)))
        with npufuse.fusion(min_numel=0) as report:
            ours = []
            for call in every:
                before = sum(report.fallbacks.values())
                layout = layouts(*call)
                if sum(report.fallbacks.values()) == before and not isinstance(layout, str):
                    ours.append((call, layout))
        for (op, args, kwargs), layout in ours:
            theirs = layouts(op, args, kwargs)
            given = tree_map_only(torch.Tensor, lambda x: f"{x.dtype} {tuple(x.shape)} {x.stride()}", (args, kwargs))
            yield (
                None
                if theirs in (layout, UNSUPPORTED)
                else f"{op} of {given} gives {layout}, and in torch_npu {theirs}"
            )


@pytest.mark.parametrize("dtypes", DTYPES, ids=str)
def test_results_have_torch_npus_dtypes_shapes_and_strides(dtypes, idle_device):
    with warnings.catch_warnings(action="ignore"):
        found = list(mismatches(dtypes))
    assert len(found) > 100
    assert not any(found), "\n".join(filter(None, found))
