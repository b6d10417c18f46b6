"""Every private name of torch that npufuse uses. tests/test_torch_private.py pins what each is relied on to do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils import _python_dispatch, _pytree

_C: Any = torch._C
_KEY = _C.DispatchKey

OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
DispatchMode = _python_dispatch.TorchDispatchMode

mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
push_mode: Callable[[Any], None] = _C._push_on_torch_dispatch_stack
pop_mode: Callable[[None], Any] = _C._pop_torch_dispatch_stack
bump_versions: Callable[[list[torch.Tensor]], None] = _C._increment_version
is_profiling: Callable[[], bool] = _C._autograd._profiler_enabled
profiler_range: Callable[[str], Any] = _C._profiler._RecordFunctionFast
flatten: Callable[[Any], tuple[list[Any], Any]] = _pytree.tree_flatten
map_tensors: Callable[[Callable[[torch.Tensor], Any], Any], Any] = partial(_pytree.tree_map_only, torch.Tensor)

# It skips the dispatcher, and so also the fill that deterministic mode gives to new memory.
empty_strided_cpu: Callable[..., torch.Tensor] = _C._dynamo.guards._empty_strided_cpu

# The guards wrap the subclasses' methods, so these stay unguarded.
storage_of: Callable[[torch.Tensor], torch.UntypedStorage] = _C.TensorBase.untyped_storage
address_of: Callable[[torch.UntypedStorage], int] = _C.StorageBase.data_ptr


class Parameter(NamedTuple):
    """One argument in an op's schema."""

    name: str
    type: str
    default: Any
    is_optional: bool  # It has a default.
    is_keyword: bool
    is_out: bool
    is_written: bool


def parameters_of(op: OpOverload) -> tuple[Parameter, ...]:
    return tuple(
        Parameter(a.name, str(a.type), a.default_value, a.has_default_value(), a.kwarg_only, a.is_out, a.is_write)
        for a in op._schema.arguments
    )


def name_of(op: OpOverload) -> str:
    """The name without namespace or overload, such as `add_`."""
    return op._schema.name.partition("::")[2]


def kernel_of(op: OpOverload) -> Callable[..., Any]:
    """What calling `op` calls, one Python frame sooner."""
    return op._op


def has_kernel(op: OpOverload, key: str) -> bool:
    return _C._dispatch_has_kernel(op.name()) and _C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def dispatch_key_of(device: torch.device) -> str:
    return _C._dispatch_key_for_device(device.type)


def decompose(op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Runs the C++ composite kernel that eager runs. `op.decompose` would prefer one of torch's Python rewrites."""
    return op._op_dk(_KEY.CompositeImplicitAutograd, *args, **kwargs)


def in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def is_used_by_tensors(storage: torch.UntypedStorage) -> bool:
    return _C._storage_Use_Count(storage._cdata) > 1


def resolve_lazy_signs() -> None:
    """Lets the ops that a kernel calls honour conjugate and negative bits. It lasts until the handler returns."""
    _C._dispatch_tls_set_dispatch_key_excluded(_KEY.Conjugate, False)
    _C._dispatch_tls_set_dispatch_key_excluded(_KEY.Negative, False)


def tracking_views_and_versions() -> Any:
    """A context in which, as outside the mode's handler, views know their base and writes bump versions."""
    return _C._SetExcludeDispatchKeyGuard(_KEY.ADInplaceOrView, False)


_PLAIN_INCLUDED = _C.DispatchKeySet(_KEY.BackendSelect)
_PLAIN_EXCLUDED = _C._dispatch_keyset_full() - _C._dispatch_keyset_full_after(_KEY.Python)


@contextmanager
def plain_kernels() -> Iterator[None]:
    """A context in which ops reach the device's kernels unseen: no modes, autograd, autocast, functorch or tracing."""
    with _C.DisableTorchFunction(), _C._ForceDispatchKeyGuard(_PLAIN_INCLUDED, _PLAIN_EXCLUDED):
        yield


def modes_off() -> Any:
    """A context in which no dispatch mode sees an op."""
    return _python_dispatch._disable_current_modes()


class LightMode(DispatchMode):
    """A mode that neither imports Dynamo nor makes it give up on compiled functions."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Dynamo then compiles neither this function nor any that it calls."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
