"""Knows, while a call is recorded, which slot each tensor sees and how to make that view again."""

from collections import Counter
from typing import Any, NamedTuple

import torch

from npufuse.backends.devices import device_for
from npufuse.frontend.fx.steps import Allocation, Layout, SlotView, found, mapped
from npufuse.lowering.key import PLAIN
from npufuse.refusal import Refused
from npufuse.torch_private import is_zero_tensor
from npufuse.torch_private.tracing import has_storage


class Owner(NamedTuple):
    """The tensor in a slot."""

    layout: Layout | None  # None unless it is plain: only then can a view of it be made from sizes and strides.
    offset: int  # In elements, within its storage.
    dtype: torch.dtype | None


class _Whole(int):
    pass


class Slots:
    """Tensors are told apart by where they came from, since inputs may share a storage in one call and not the next."""

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.owners: list[Owner] = []
        self.constants: dict[int, torch.Tensor] = {}  # The slots that follow from the sizes alone.
        self.attributes: dict[int, torch.Tensor] = {}  # Tensors of the graph's own, whose values a program may change.
        self.variables: dict[
            int, tuple[int, float]
        ] = {}  # By its `id`, each number that may differ between calls, after its slot.
        self._slots: dict[int, int] = {}  # By a tensor's `id`. Each new tensor is entered, so stale ids do no harm.

    def of(self, tensor: torch.Tensor) -> int:
        return self._slots[id(tensor)]

    def add(self, value: Any, is_plain: bool = False) -> int:
        """A new slot, for a tensor or for anything else."""
        slot = self._slots[id(value)] = len(self.owners)
        if is_plain or (isinstance(value, torch.Tensor) and self.is_plain(value)):
            self.owners.append(Owner((tuple(value.shape), value.stride()), value.storage_offset(), value.dtype))
        else:
            self.owners.append(Owner(None, 0, None))
        return slot

    def add_input(self, value: Any) -> Any:
        """Returns what the recording is to use for it, as the next two do."""
        if type(value) is float:
            return self.add_variable(value)
        self.add(value)
        return value

    def add_variable(self, value: float) -> float:
        """A number that may differ in each call. It is known by its identity, so it must be a new object."""
        variable = value * 1.0 if type(value) is float else _Whole(value)
        self.variables[id(variable)] = self.add(variable), variable
        return variable

    def add_attribute(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            value = value.detach()
            self.attributes[self.add(value)] = value
        return value

    def add_view(self, view: Any, slot: int) -> bool:
        """False if it is more than other sizes and strides, as a view in another dtype or a conjugate is."""
        self._slots[id(view)] = slot
        return view.dtype is self.owners[slot].dtype and not (view.is_neg() or view.is_conj())

    def is_plain(self, tensor: torch.Tensor) -> bool:
        if type(tensor) not in PLAIN or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            return False
        if tensor.is_neg() or tensor.is_conj() or is_zero_tensor(tensor) or not has_storage(tensor):
            return False
        try:
            return tensor.is_cpu or device_for(tensor.device, self.backend).refuse((tensor,)) is None
        except Refused:
            return False

    def allocation(self, tensor: torch.Tensor) -> Allocation:
        layout = tuple(tensor.shape), tensor.stride()
        return Allocation(self.of(tensor), device_for(tensor.device, self.backend), tensor.dtype, layout)

    def operand(self, tensor: Any) -> SlotView:
        slot = self.of(tensor)
        layout, offset, _ = self.owners[slot]
        if layout is None:
            return SlotView(slot)
        placement = tuple(tensor.shape), tensor.stride(), tensor.storage_offset() - offset
        return SlotView(slot, None if placement == (*layout, 0) else placement)

    def operands(self, value: Any) -> Any:
        return mapped(mapped(value, torch.Tensor, self.operand), float, self.number)

    def number(self, value: Any) -> Any:
        return SlotView(self.variables[id(value)][0]) if id(value) in self.variables else value

    def outputs(self, outputs: Any, inputs: dict[int, int]) -> Any:
        """`inputs` has the `id` of each input by its slot.

        Tensors on one memory must share a version counter, or autograd would miss a change to one that it has saved.
        """
        owners = dict(inputs)
        tensors = {id(tensor): tensor for tensor in found(outputs, torch.Tensor)}
        users = Counter([*inputs, *self.attributes, *map(self.of, tensors.values())])

        def output(tensor: torch.Tensor) -> SlotView:
            operand = self.operand(tensor)
            slot, layout = operand.slot, self.owners[operand.slot].layout
            is_owner = operand.placement is None and owners.setdefault(slot, id(tensor)) == id(tensor)
            if layout is None or users[slot] == 1 or is_owner:
                return operand
            return SlotView(slot, operand.placement or (*layout, 0), is_tracked=True)

        views = {key: output(tensor) for key, tensor in tensors.items()}  # One object for each tensor.
        return mapped(mapped(outputs, torch.Tensor, lambda tensor: views[id(tensor)]), float, self.number)
