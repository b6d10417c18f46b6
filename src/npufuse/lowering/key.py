"""Describes a call's arguments by everything that decides its lowering, and nothing else.

An argument becomes one entry: a tensor its metadata, a run-time number its class, a list of tensors `(list, entries)`,
and anything else `(type, value)`, since 1, 1.0 and True are equal as keys. Entries are bare tuples, which are quick to
make. `decode` names their parts when a call has to be lowered.
"""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from npufuse.ir.prims import BF16, F16, F32, F64
from npufuse.lowering.registry import Declaration
from npufuse.refusal import Refusal, Refused
from npufuse.torch_private import layout_check

PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
CPU = torch.device("cpu")
MIN_LONG_LIST = 16


class TensorEntry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_negated: bool


class NumberClass:
    """The numbers of one type and sign that fit the same dtypes. Eager's checks cannot tell them apart."""

    __slots__ = ("sample",)

    def __init__(self, sample: float) -> None:
        self.sample = sample


# Each class runs from one bound up to the next. NaN sorts with infinity.
_LIMITS = [dtype.largest for dtype in (F16, BF16, F32, F64)]
_FLOAT_BOUNDS = [-limit for limit in reversed(_LIMITS)] + [0.0] + [math.nextafter(limit, math.inf) for limit in _LIMITS]
_INT_BOUNDS = [-(2**63), 1 - 2**53, -(2**31), -65504, -(2**15), -128, 0, 128, 256, 2**15, 65505, 2**31, 2**53, 2**63]
_FLOATS = [NumberClass(sample or 1.0) for sample in (-math.inf, *_FLOAT_BOUNDS)]
_INTS = [NumberClass(sample or 1) for sample in (-(2**64), *_INT_BOUNDS)]


def describe(
    args: Iterable[Any],
    declaration: Declaration,
    tensors: list[torch.Tensor],
    numbers: list[float],
    is_foreach: bool = False,
) -> list[Any]:
    """The entries for `args`. It appends their tensors and run-time numbers to the two lists, in order.

    A foreach op's lists of numbers hold one operand for each member, where those of other ops hold sizes or axes.
    """
    entries: list[Any] = []
    for arg in args:
        kind = type(arg)
        if kind in PLAIN:
            tensors.append(arg)
            try:
                entries.append((arg.shape, arg.stride(), arg.dtype, arg.is_cpu or arg.device, arg.is_neg()))
            except RuntimeError:  # Nested tensors have no shape, and compressed ones no strides.
                raise Refused(Refusal.TENSOR_KIND) from None
        elif kind is float and arg not in declaration.constants:
            numbers.append(arg)
            entries.append(_FLOATS[bisect_right(_FLOAT_BOUNDS, arg)])
        elif kind is int and declaration.takes_numbers and arg not in declaration.constants:
            numbers.append(arg)
            entries.append(_INTS[bisect_right(_INT_BOUNDS, arg)])
        elif kind is list or kind is tuple:
            if is_foreach and len(arg) >= MIN_LONG_LIST and type(arg[0]) in PLAIN:
                entries.append(_describe_long_list(arg, declaration, tensors, numbers))
            elif is_foreach or (arg and (arg[0] is None or isinstance(arg[0], torch.Tensor))):
                entries.append((list, tuple(describe(arg, declaration, tensors, numbers))))
            else:
                entries.append((tuple, tuple(arg)))
        elif kind is complex:
            raise Refused(Refusal.SCALAR)
        elif isinstance(arg, torch.Tensor):
            raise Refused(Refusal.TENSOR_KIND)
        else:
            entries.append((kind, arg))
    return entries


class _LongList:
    """The entry of a long list of tensors. It hashes by identity, so that a lookup need not walk it."""

    def __init__(self, entries: tuple) -> None:
        self.entries = entries


_long_list = lru_cache(maxsize=256)(_LongList)


@lru_cache(maxsize=64)
def _recent_lists(_length: int) -> deque[tuple[Callable[..., bool], _LongList]]:
    return deque(maxlen=4)


def _describe_long_list(items: Any, declaration: Declaration, tensors: list[torch.Tensor], numbers: list[float]) -> Any:
    """An optimizer passes lists with the same layouts again and again, and a native test recognises those."""
    recent = _recent_lists(len(items))
    # The test leaves out lazy signs wherever their dispatch key is switched off.
    is_testable = PLAIN.issuperset(map(type, items)) and not any(map(torch.Tensor.is_neg, items))
    for has_layouts, entry in tuple(recent) if is_testable else ():
        if has_layouts(*items):
            tensors += items
            return entry
    entry = _long_list(tuple(describe(items, declaration, tensors, numbers)))
    if is_testable:
        recent.appendleft((layout_check(items), entry))
    return entry


def decode(entry: Any) -> Any:
    """A `TensorEntry`, a `NumberClass`, a list of decoded entries, or the argument itself."""
    if isinstance(entry, NumberClass):
        return entry
    if isinstance(entry, _LongList):
        return list(map(decode, entry.entries))
    if len(entry) == len(TensorEntry._fields):
        shape, strides, dtype, device, is_negated = entry
        return TensorEntry(tuple(shape), strides, dtype, CPU if device is True else device, is_negated)
    kind, value = entry
    return list(map(decode, value)) if kind is list else value
