"""Traces Dynamo's graph, and its backward pass, to one graph of the aten calls that eager would make.

Nothing is decomposed or made functional, so updates in place, views and random draws stay as the program wrote them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice, takewhile
from operator import attrgetter
from typing import Any, cast

import torch
from torch.fx import GraphModule, Node

from npufuse.frontend.fx.nodes import CHECKPOINT, IS_BACKWARD, KEEPS_ORDER, Untraceable, example, is_norm, tidy, written
from npufuse.frontend.fx.recording import route_of
from npufuse.frontend.fx.unsplit import checkpointed
from npufuse.frontend.mode.fusable import Fusable
from npufuse.lowering.key import PLAIN
from npufuse.lowering.registry import overloads
from npufuse.torch_private import OpOverload, base_of, bump_versions, has_kernel, storage_of
from npufuse.torch_private import tracing as private

aten: Any = torch.ops.aten


@dataclass
class JointGraph:
    held: list[torch.Tensor]  # Attributes of Dynamo's graph, such as an optimizer's state. They follow the inputs.
    module: GraphModule = field(init=False)
    wanted: list[int] = field(default_factory=list)  # The positions of the inputs that get a gradient.
    bumps: list[int] = field(default_factory=list)  # An input's position for each time that its version goes up.
    parameters: list[int] = field(default_factory=list)  # The positions of the inputs that are an `nn.Parameter`.
    counts: list[int] = field(default_factory=list)

    def results(self) -> list[list[Any]]:
        """The nodes of the outputs, of their `_shared_bases`, of what has a gradient among both, of those gradients,
        and of the gradients of the `wanted` inputs."""
        nodes = iter(cast(list[Any], self.module.graph.output_node().args[0]))
        return [list(islice(nodes, count)) for count in self.counts]


def trace(module: GraphModule, inputs: Sequence[Any]) -> JointGraph:
    """Raises `Untraceable`, or whatever tracing raises, for a graph that one autograd node cannot stand for."""
    attributes = {node: attrgetter(str(node.target))(module) for node in module.graph.find_nodes(op="get_attr")}
    held = {id(value): value for value in attributes.values() if isinstance(value, torch.Tensor)}
    result, is_grad_enabled, every = JointGraph([*held.values()]), torch.is_grad_enabled(), [*inputs, *held.values()]
    if not all(type(x) in PLAIN or private.is_fake(x) for x in every if isinstance(x, torch.Tensor)):
        raise Untraceable("an input is a tensor subclass")
    if any(getattr(x, "is_mkldnn", False) for x in every) or any(n.target == "to_mkldnn" for n in module.graph.nodes):
        raise Untraceable("fake tensors have no mkldnn layout")
    if any(_is_stream_call(node) for node in module.graph.nodes):
        raise Untraceable("it uses streams or events")
    result.parameters = [at for at, x in enumerate(every) if isinstance(x, torch.nn.Parameter)]

    def run(*fakes: Any) -> list[Any]:
        stand_ins = dict(zip(held, fakes[len(inputs) :], strict=True))
        known = {node: stand_ins[id(value)] for node, value in attributes.items() if id(value) in held}
        forward = partial(_Forward(module).run, *fakes[: len(inputs)], initial_env=known)
        groups = _run_both_passes(forward, fakes, result)
        result.counts = list(map(len, groups))
        return list(chain(*groups))

    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(is_grad_enabled),
        private.faked(inputs, result.held, _KERNELS) as fakes,
    ):
        result.module = private.trace_aten(run, list(map(_as_leaf, fakes)))
    tidy(result.module.graph)
    return result


def _as_leaf(x: Any) -> Any:
    """Inputs that view each other then get separate gradients, and updating one that has a gradient raises."""
    is_tied = isinstance(x, torch.Tensor) and (x.requires_grad or base_of(x) is not None)
    return x.detach().requires_grad_(x.requires_grad) if is_tied else x


def _run_both_passes(forward: Callable[[], Any], inputs: Sequence[Any], result: JointGraph) -> Any:
    tensors = {at: x for at, x in enumerate(inputs) if isinstance(x, torch.Tensor)}
    versions = {at: private.version_of(x) for at, x in tensors.items()}
    sources = {at: x for at, x in tensors.items() if x.requires_grad}
    is_state_kept = private.global_state_check()
    outputs = list(forward())
    if not is_state_kept():
        raise Untraceable("it changes grad mode, autocast or another global setting")
    if any(x.grad_fn or x.requires_grad != (at in sources) for at, x in tensors.items()):
        raise Untraceable("it changes an input's place in the autograd graph")
    if not all(private.is_fake(x) for x in outputs if isinstance(x, torch.Tensor)):
        raise Untraceable("an output is a tensor subclass")
    result.bumps = [at for at, x in tensors.items() for _ in range(private.version_of(x) - versions[at])]

    bases = _shared_bases(outputs, inputs)
    returned = {id(x): x for x in (y if base is None else base for y, base in zip(outputs, bases, strict=True))}
    differentiable = [x for x in returned.values() if getattr(x, "requires_grad", False) and not _is_in(x, inputs)]
    if not differentiable:
        return outputs, bases, [], [], []
    _check_history(differentiable, list(sources.values()))

    start = _last_node()
    tangents = [torch.empty_like(x) for x in differentiable]
    with private.without_autocast():
        found = torch.autograd.grad(differentiable, list(sources.values()), tangents, allow_unused=True)
    for node in _nodes_since(start):
        node.meta[IS_BACKWARD] = True
    result.wanted = [at for at, gradient in zip(sources, found, strict=True) if gradient is not None]
    return outputs, bases, differentiable, tangents, [gradient for gradient in found if gradient is not None]


class _Forward(private.FakeInterpreter):
    """Notes on each aten call which line of the program made it, and which checkpoint it is in."""

    def run_node(self, n: Node) -> Any:
        self.extra_traceback, start = False, _last_node()
        if n.target is checkpointed:
            (body, *args), _ = self.fetch_args_kwargs_from_env(n)
            result = _Forward(body).run(*args)
        else:
            result = super().run_node(n)
        if n.target == "contiguous" and start is _last_node() and (node := private.node_of(result)):
            node.meta[KEEPS_ORDER] = node.op != "placeholder"
        for node in _nodes_since(start):
            if private.is_autocast_on() and _casts_inside(node.target):
                raise Untraceable(f"autocast reaches into the kernel of {node.target}, so its dtype is not known")
            node.stack_trace = node.stack_trace or n.stack_trace
            if n.target is checkpointed and private.CHECKPOINT_CONTEXT not in body.meta:
                node.meta[CHECKPOINT] = n
            # A foreach op, for one, leaves it to the ops in its kernel to bump versions, and here it calls none.
            if (
                (targets := written(node))
                and not has_kernel(cast(Any, node.target), "ADInplaceOrView")
                and not is_norm(node)
            ):
                given = [self.env[source] for source in n.all_input_nodes if private.is_fake(self.env[source])]
                storages = {storage_of(example(target)) for target in targets}
                bump_versions([x for x in given if storage_of(x) in storages])
        return result


def _shared_bases(outputs: Sequence[Any], inputs: Sequence[Any]) -> list[torch.Tensor | None]:
    """For each output that views an input, or what another output views or is, that base. Autograd must know of such a
    view, or it would miss an update through it. So the view is made again, outside the graph's autograd node."""
    bases = [base_of(x) if isinstance(x, torch.Tensor) else None for x in outputs]
    shared: list[torch.Tensor | None] = []
    for x, base in zip(outputs, bases, strict=True):
        others = [*inputs, *outputs, *(b for y, b in zip(outputs, bases, strict=True) if y is not x)]
        is_shared = base is not None and not _is_in(x, inputs) and _is_in(base, others)
        node = x.grad_fn if is_shared else None
        if is_shared and x.requires_grad and not node and torch.is_grad_enabled():
            raise Untraceable("it returns a view that was made under no_grad")
        while node and node is not base.grad_fn and not private.is_custom_function(node):  # type: ignore[union-attr]
            node = node.next_functions[0][0] if node.next_functions else None
        is_custom = node and node is not base.grad_fn  # type: ignore[union-attr]  # It has a gradient of its own.
        shared.append(base if is_shared and not is_custom else None)
    return shared


def _check_history(outputs: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Each path of the backward pass must be one that tracing sees, and must end at an input."""
    nodes: list[Any] = [x.grad_fn for x in outputs]
    if not (torch.is_grad_enabled() and all(nodes)):
        raise Untraceable("it turns gradients on")
    seen, leaves = set(nodes), set(map(id, sources))
    for node in nodes:
        if private.NO_FORMULA in node.name():
            raise Untraceable("a library op has no backward formula, so its gradient is that of the ops in its kernel")
        if hasattr(node, "variable") and not private.is_custom_function(node) and id(node.variable) not in leaves:
            raise Untraceable("it turns gradients on")
        following = {each for each, _ in node.next_functions if each} - seen
        seen |= following
        nodes += following


def _is_in(tensor: torch.Tensor, values: Sequence[Any]) -> bool:
    return id(tensor) in map(id, values)


def _casts_inside(op: Any) -> bool:
    """A library's kernel may call any op, unless it has a rule for autocast. A collective's calls none."""
    if not isinstance(op, OpOverload) or "c10d" in op.namespace:
        return False
    is_unknown = route_of(op).is_opaque and not isinstance(route_of(op), Fusable)
    has_rule = any(has_kernel(op, key) for key in ("AutocastCPU", "AutocastPrivateUse1"))
    return (route_of(op).casts_inside or is_unknown) and not has_rule


def _is_stream_call(node: Node) -> bool:
    is_handle = isinstance(node.meta.get("example_value"), torch.Stream | torch.Event)
    return is_handle or str(node.target).startswith("streams.")


def _last_node() -> Node | None:
    return next(iter(reversed(private.graph_being_traced().nodes)), None)


def _nodes_since(start: Node | None) -> Iterator[Node]:
    return takewhile(lambda node: node is not start, reversed(private.graph_being_traced().nodes))


def _resize(op: Any, x: torch.Tensor, size: Any, *settings: Any) -> torch.Tensor:
    """Eager's kernel for the `vec` overload of a resizing op, but for symbolic sizes."""
    *settings, factors = settings  # type: ignore[assignment]
    size = size or [torch.sym_int(old * factor) for old, factor in zip(x.shape[2:], factors, strict=True)]
    return op(x, size, *settings, *(factors or ()))


def _resized_back(gradient: torch.Tensor, _: Any, size: Any, *__: Any) -> torch.Tensor:
    return torch.empty_permuted(size, gradient.dim_order(), dtype=gradient.dtype, device=gradient.device)


_RESIZES = [f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)]
_RESIZES += ["upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"]
_RESIZES += ["_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"]
_WHOLE = ["dropout", "native_batch_norm", "hardshrink", "softshrink", "multi_margin_loss", *_RESIZES]

# Torch's Python versions of these ops round, draw, alias or pick pixels otherwise than eager's kernels do.
_KERNELS: dict[Any, dict[str, Any]] = {op: {} for name in _WHOLE for op in overloads("aten", name)}
for _name in _RESIZES:
    _KERNELS[getattr(aten, _name).vec] = {"CompositeImplicitAutograd": partial(_resize, getattr(aten, _name).default)}
    _KERNELS[getattr(aten, f"{_name}_backward").default] = {"Meta": _resized_back}
