"""What Dynamo calls. It finds `compile_graph` through the `torch_dynamo_backends` entry point."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from npufuse.choices import environment_switch
from npufuse.frontend.fx.expansions import restore_scaled_updates
from npufuse.frontend.fx.graph import Caller, CompiledGraph, outside_blocks
from npufuse.frontend.fx.rewrite import IS_ONLY_SAVED, is_view
from npufuse.lowering.options import Options, parse
from npufuse.lowering.registry import overloads
from npufuse.report import Report
from npufuse.torch_private import forbid_recomputation, partition, trace_to_aten, traced_whole

aten: Any = torch.ops.aten

_CALLER = 'torch.compile(backend="npufuse")'

# Tracing would take these ops apart, and round differently. Resizing with symbolic sizes cannot be traced otherwise.
_SHRINKS = [aten.hardshrink.default, aten.softshrink.default]
_RESIZES = [
    op
    for rank, linear in [(1, "linear"), (2, "bilinear"), (3, "trilinear")]
    for name in (f"upsample_nearest{rank}d", f"_upsample_nearest_exact{rank}d", f"upsample_{linear}{rank}d")
    for op in overloads("aten", name)
] + overloads("aten", "upsample_bicubic2d")


def compile_graph(
    module: GraphModule, inputs: list[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    if mode not in (None, "default"):
        raise ValueError(f"mode={mode!r} belongs to Inductor, and means nothing to {_CALLER}.")
    parsed = on_host = parse(options or {}, _CALLER, without=("poison", "enabled"))
    if not parsed.fuses_all:  # On the CPU a launch costs less than a dispatch, so even a lone op is better ours.
        on_host = parse({**(options or {}), "min_numel": 0}, _CALLER, without=("poison", "enabled"))
    if environment_switch("NPUFUSE_DISABLE"):
        return module.forward
    restore_scaled_updates(module)
    is_dynamic = any(isinstance(n.meta.get("example_value"), torch.SymInt) for n in module.graph.nodes)
    with traced_whole(_SHRINKS if is_dynamic else _SHRINKS + _RESIZES):
        return trace_to_aten(module, inputs, partial(_compile, parsed, on_host, Caller()), _partition)


def compiled_report(*, reset: bool = False) -> Report:
    """What code compiled with `backend="npufuse"` has done outside any block, in this process or since a `reset`."""
    report = copy.deepcopy(outside_blocks.report)
    if reset:
        outside_blocks.report = Report()
    return report


def _compile(options: Options, on_host: Options, caller: Caller, module: GraphModule, _: object) -> Callable[..., Any]:
    return CompiledGraph(module, options, on_host, caller).run


def _partition(joint: GraphModule, *args: Any, num_fwd_outputs: int, **kwargs: Any) -> Any:
    """Splits forward from backward, which may compute cheap values again rather than save them.

    The gradient of `max` and its kin goes where the input equals the result. A second computation could differ in the
    last bit, if only one of the two is fused, and then nothing would be equal. So such an input is saved.
    """
    for comparison in joint.graph.find_nodes(op="call_function", target=aten.eq.Tensor):
        for node in comparison.all_input_nodes:
            while is_view(node.target) or node.target in (aten.abs.default, aten._to_copy.default):
                node = node.all_input_nodes[0]
            if node.op == "call_function":
                forbid_recomputation(node)
    forward, backward = partition(joint, *args, num_fwd_outputs=num_fwd_outputs, **kwargs)
    (outputs,) = forward.graph.output_node().args
    for node in set(outputs[num_fwd_outputs:]).difference(outputs[:num_fwd_outputs]):
        node.meta[IS_ONLY_SAVED] = True
    return forward, backward
