"""Gives the kernels that a handler calls the dispatcher's layers that they would have in eager.

The dispatcher switches off every layer above the modes while a handler runs: autocast, autograd, functorch and more.
In eager, a kernel runs without only those that have dealt with its op. Torch keeps the state at the outermost op, and
this puts it back. It uses private names of torch, which tests/hazards/test_layers_above.py pins.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from npufuse.torch_private import OpOverload, decompose, flatten, has_kernel, pop_mode, push_mode

_C: Any = torch._C
_KEY = _C.DispatchKey

_MODES_AND_ABOVE = _C._dispatch_keyset_full() - _C._dispatch_keyset_full_after(_KEY.Python)
_callers_state: Callable[[], Any] = _C._RestorePythonTLSSnapshot
_AUTOCAST_KEYS = [name for name in _KEY.__members__ if name.startswith("Autocast")]
_AUTOGRAD_KEYS = [name for name in _KEY.__members__ if "Autograd" in name and "Explicit" not in name]


def _keys(*names: str) -> Any:
    return reduce(_C.DispatchKeySet.add, [getattr(_KEY, name) for name in names], _C.DispatchKeySet(_KEY.Undefined))


def _keys_with_kernels(op: OpOverload, names: list[str]) -> list[str]:
    is_dispatched = _C._dispatch_has_kernel(op.name())
    return [name for name in names if is_dispatched and op.has_kernel_for_dispatch_key(getattr(_KEY, name))]


def _spent_keys(op: OpOverload, casts: bool, versions: bool) -> Any:
    """The layers that stay off for the ops that an aten kernel calls."""
    kept = ["Python", "PythonTLSSnapshot", "Conjugate", "Negative", "ZeroTensor"]
    if versions:
        kept.append("ADInplaceOrView")
    if casts:
        kept += set(_AUTOCAST_KEYS) - set(_keys_with_kernels(op, _AUTOCAST_KEYS))
    return _MODES_AND_ABOVE - _keys(*kept)


def _without(kernel: Callable[..., Any], spent: Any, spent_under_a_mode: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        # Another mode's handler would run the kernel without those layers even if we were not here.
        off = spent_under_a_mode if is_in_torch_dispatch_mode() else spent
        included = _C._dispatch_tls_local_include_set()
        with _callers_state(), _C._ForceDispatchKeyGuard(included, _C._dispatch_tls_local_exclude_set() | off):
            return kernel(*args, **kwargs)

    return call


def _past_version_bump(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """The op has had its own bump, and the ops in its body still make theirs."""
    tensors = [leaf for leaf in flatten((args, kwargs))[0] if isinstance(leaf, torch.Tensor)]
    keys = reduce(_C.DispatchKeySet.__or__, map(_C._dispatch_keys, tensors), _keys())
    if tensors and not keys.has(_KEY.Python):
        return op.redispatch(keys - _MODES_AND_ABOVE, *args, **kwargs)
    with _C._ExcludeDispatchKeyGuard(_keys("ADInplaceOrView")):
        return op._op(*args, **kwargs)


def _in_library(op: OpOverload, kernel: Callable[..., Any]) -> Callable[..., Any]:
    spent = _keys_with_kernels(op, _AUTOCAST_KEYS)
    if _keys_with_kernels(op, _AUTOGRAD_KEYS):
        spent += "AutogradFunctionality", "AutogradOther"
    return _without(kernel, _keys(*spent), _spent_keys(op, casts=False, versions=True))


def as_called(op: OpOverload) -> Callable[..., Any]:
    """A library op's kernel. Its body finds autocast, autograd and functorch as in eager."""
    return _in_library(op, partial(_past_version_bump, op) if has_kernel(op, "ADInplaceOrView") else op._op)


def with_layers(op: OpOverload, kernel: Callable[..., Any], casts: bool, versions: bool) -> Callable[..., Any]:
    """An aten op's kernel whose own ops are cast by autocast, or bump version counters."""
    return _without(kernel, _spent_keys(op, casts, versions), _spent_keys(op, False, versions))


def in_parts(op: OpOverload) -> Callable[[Any, tuple, dict[str, Any]], Any]:
    """A function that runs a composite op's kernel with the given mode on again."""
    versions = not has_kernel(op, "ADInplaceOrView")  # That of a view such as `chunk` marks the results itself.
    spent, spent_under_a_mode = _spent_keys(op, True, versions), _spent_keys(op, False, versions)

    def with_mode(mode: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        push_mode(mode)
        try:
            return decompose(op, args, kwargs)
        finally:
            pop_mode(None)

    def call(mode: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Quicker than `_without`, which it can be because functorch stays off."""
        off = spent_under_a_mode if is_in_torch_dispatch_mode() else spent
        with _callers_state(), _C._ExcludeDispatchKeyGuard(off):
            return with_mode(mode, args, kwargs)

    return call if op.namespace == "aten" else _in_library(op, with_mode)
