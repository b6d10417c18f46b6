"""What tracing a graph of Dynamo's, and calling it under autograd, need of torch. Importing this imports Dynamo."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot, make_fx
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts

from npufuse.torch_private import OpOverload

_C: Any = torch._C
_KEY = _C.DispatchKey

# Runs Dynamo's graph on fake tensors, so that a size which depends on the data keeps what Dynamo knew of it.
FakeInterpreter = PropagateUnbackedSymInts

CHECKPOINT = "tag_activation_checkpoint"  # The name of Dynamo's stand-in for `torch.utils.checkpoint.checkpoint`.
CHECKPOINT_CONTEXT = "_checkpoint_context_fn"  # The key of its `context_fn` in the `meta` of its body.
NO_FORMULA = "WarnNotImplemented"  # In the name of the autograd node of a library op that has no backward formula.

FMA = "prims.fma.default"  # The op, as text, with which Dynamo splits `addcmul_` and its kin.

has_storage: Callable[[torch.Tensor], bool] = _C._has_storage  # A batched gradient has none.
is_autocast_on: Callable[[], bool] = _C._is_any_autocast_enabled
without_autocast: Callable[[], Any] = _C._DisableAutocast


@contextmanager
def faked(
    inputs: Sequence[Any], held: Sequence[torch.Tensor], kernels: Mapping[OpOverload, dict[str, Any]]
) -> Iterator[list[Any]]:
    """A context in which ops only compute sizes. It yields `inputs` and then `held`, with fakes for tensors.

    Symbolic sizes need torch's Python versions of some composite ops. Each op in `kernels` loses those, and gets
    the ones that are given there by dispatch key. With none, it has the C++ kernel that eager runs.
    """
    mode: Any = detect_fake_mode(inputs)
    fakes = [mode.from_tensor(x) if isinstance(x, torch.Tensor) and not is_fake(x) else x for x in inputs]
    fakes += [mode.from_tensor(x, static_shapes=True) for x in held]
    is_symbolic = any(isinstance(x, torch.SymInt) for x in fakes) or mode.shape_env.allow_dynamic_output_shape_ops
    originals = {op: op.py_kernels for op in kernels}
    try:
        for op, given in kernels.items():
            kept = {key: kernel for key, kernel in op.py_kernels.items() if key == _KEY.Meta}
            op.py_kernels = {getattr(_KEY, key): kernel for key, kernel in given.items()} | kept
            op._dispatch_cache.clear()
        dispatcher = enable_python_dispatcher if is_symbolic else nullcontext  # In torch 2.9, making it turns it on.
        with _C._PreserveDispatchKeyGuard(), _disable_saved_tensors_hooks_during_tracing(), mode, dispatcher():
            yield fakes
    finally:
        for op, own in originals.items():
            op.py_kernels = own
            op._dispatch_cache.clear()


def trace_aten(function: Callable[..., Any], fakes: Sequence[Any]) -> GraphModule:
    """The aten calls that `function` makes, in order, with its in-place updates and views as they are."""
    return make_fx(function)(*fakes)


def graph_being_traced() -> Graph:
    mode: Any = get_proxy_mode()
    return mode.tracer.graph


def node_of(fake: torch.Tensor) -> Node | None:
    """The node that stands for it in the graph being traced."""
    mode: Any = get_proxy_mode()
    return get_proxy_slot(fake, mode.tracer, None, lambda slot: slot.proxy.node)


def is_fake(value: Any) -> bool:
    return isinstance(value, FakeTensor)


def typical(size: Any) -> Any:
    """A symbolic number as it was in the traced call. Unlike `int`, this does not make Dynamo guard on it."""
    if isinstance(size, int | float):
        return size
    return size.node.pytype(4096) if size.node.hint is None else size.node.hint


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def global_state_check() -> Callable[[], bool]:
    """A test that grad mode, autocast, the default dtype and the like are as they are now."""
    return _C._dynamo.guards.GlobalStateGuard().check


def is_transformed() -> bool:
    """Whether tensors may carry tangents or a batch axis, for `forward_ad` or `torch.func`."""
    return forward_ad._current_level >= 0 or _C._are_functorch_transforms_active()


def has_saved_tensor_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_custom_function(node: Any) -> bool:
    """Whether it is the autograd node of a Python `torch.autograd.Function`."""
    return isinstance(node, _C._FunctionBase)


def take_saved_tensors(context: Any) -> tuple[torch.Tensor, ...]:
    """Autograd lets go of them, unless the graph is retained, so that each can be freed after its last use."""
    tensors = context.saved_tensors
    context.maybe_clear_saved_tensors()
    return tensors
