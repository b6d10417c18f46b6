"""Knows, while a call is recorded, which slot each tensor sees and how to make that view again."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from npufuse.backends.devices import device_for
from npufuse.compiled.program import Getter, Layout, Table
from npufuse.ir.view import Shape
from npufuse.lower.key import PLAIN
from npufuse.refusal import Refused
from npufuse.torch_private import is_zero_tensor, reinterpret


class Owner(NamedTuple):
    """The tensor in a slot."""

    layout: Layout | None  # None unless it is plain: only then can a view of it be made from sizes and strides.
    offset: int  # In elements, within its storage.
    dtype: torch.dtype | None


class Slots:
    """Tensors are told apart by where they came from. Their storages would not do: inputs may share one in this call
    and not in the next."""

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.owners: list[Owner] = []
        self.constants: dict[int, torch.Tensor] = {}  # The slots that are the same in every call.
        self.attributes: dict[int, torch.Tensor] = {}  # Tensors of the graph's own, whose values a program may change.
        self._slots: dict[int, int] = {}  # By a tensor's `id`. Each new tensor is entered, so stale ids do no harm.

    def of(self, tensor: torch.Tensor) -> int:
        return self._slots[id(tensor)]

    def add(self, value: Any) -> int:
        """A new slot. An input that is no tensor gets one too, so that the inputs fill the first ones."""
        slot = self._slots[id(value)] = len(self.owners)
        if isinstance(value, torch.Tensor) and self.is_plain(value):
            self.owners.append(Owner((value.shape, value.stride()), int(value.storage_offset()), value.dtype))
        else:
            self.owners.append(Owner(None, 0, None))
        return slot

    def add_view(self, view: Any, slot: int) -> bool:
        """False if it is more than other sizes and strides, as a view in another dtype or a conjugate is."""
        self._slots[id(view)] = slot
        return view.dtype is self.owners[slot].dtype and not (view.is_neg() or view.is_conj())

    def is_plain(self, tensor: torch.Tensor) -> bool:
        if type(tensor) not in PLAIN or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            return False
        if tensor.is_neg() or tensor.is_conj() or is_zero_tensor(tensor):
            return False
        try:
            return device_for(tensor.device, self.backend).refuse((tensor,)) is None
        except Refused:
            return False

    def placement(self, tensor: torch.Tensor) -> tuple[Any, Any, int] | None:
        """Its shape, strides and offset from its owner's first element, or None if it is laid out as its owner."""
        layout, offset, _ = self.owners[self.of(tensor)]
        if layout is None:
            return None
        found = tensor.shape, tensor.stride(), int(tensor.storage_offset()) - offset
        return None if found == (*layout, 0) else (tuple(found[0]), *found[1:])

    def view_getter(self, tensor: torch.Tensor) -> Getter:
        slot, placement = self.of(tensor), self.placement(tensor)
        if placement is None:
            return itemgetter(slot)
        shape, strides, offset = placement
        return lambda table: reinterpret(table[slot], shape, strides, offset)

    def table(self) -> Table:
        return list(map((self.constants | self.attributes).get, range(len(self.owners))))

    def outputs_getter(self, outputs: Any, inputs: dict[int, int]) -> Getter:
        """`inputs` has the `id` of each input by its slot.

        Tensors on one memory must share a version counter, or autograd would miss a change to one that it has saved.
        """
        owners, getters = dict(inputs), {}
        tensors = {id(tensor): tensor for tensor in tensors_in(outputs)}
        users = Counter([*inputs, *self.attributes, *map(self.of, tensors.values())])
        for key, tensor in tensors.items():
            slot, placement = self.of(tensor), self.placement(tensor)
            layout = self.owners[slot].layout
            if layout is None or users[slot] == 1 or (placement is None and owners.setdefault(slot, key) == key):
                getters[key] = self.view_getter(tensor)
            else:
                getters[key] = partial(_tracked_view, slot, *(placement or (*layout, 0)))
        return getter(outputs, lambda tensor: getters[id(tensor)])


def _tracked_view(slot: int, shape: Shape, strides: Shape, offset: int, table: Table) -> torch.Tensor:
    return table[slot].as_strided(shape, strides, table[slot].storage_offset() + offset)


def getter(value: Any, for_tensor: Callable[[torch.Tensor], Getter]) -> Getter:
    """Makes `value` again, with each tensor in it made by the getter that `for_tensor` gives."""
    if isinstance(value, torch.Tensor):
        return for_tensor(value)
    if not tensors_in(value):
        return lambda _: value
    if isinstance(value, dict):
        names, values = list(value), getter(list(value.values()), for_tensor)
        return lambda table: dict(zip(names, values(table), strict=True))
    items = [getter(item, for_tensor) for item in value]
    if isinstance(value, tuple):
        return lambda table: tuple([get(table) for get in items])
    return lambda table: [get(table) for get in items]


def caller(op: Any, args: tuple, kwargs: dict[str, Any], for_tensor: Callable[[torch.Tensor], Getter]) -> Getter:
    positional, keywords = getter(list(args), for_tensor), getter(kwargs, for_tensor)
    return lambda table: op(*positional(table), **keywords(table))


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []
