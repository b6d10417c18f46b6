"""Tests, in a replay, the indices of a call that was fused."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from npufuse.frontend.fx.steps import mapped
from npufuse.frontend.mode.eager import Eager
from npufuse.lowering.signature import Signature


@dataclass(frozen=True)
class _StandIn:
    """An argument that is either the indices at a position among the call's tensors, or any tensor of a layout."""

    position: int | None
    allocate: Any


class IndexCheck:
    def __init__(self, route: Eager, signature: Signature, indices: dict[int, Any], numbers: list[Any], *call: Any):
        """`call` is the op's arguments and keywords."""
        self.route, self.signature, self.numbers = route, signature, list(numbers)
        positions = {id(tensor): position for position, tensor in indices.items()}

        def stand_in(tensor: torch.Tensor) -> _StandIn:
            allocate = partial(torch.zeros, tensor.shape, dtype=tensor.dtype, device=tensor.device)
            return _StandIn(positions.get(id(tensor)), allocate)

        self.call = mapped(call, torch.Tensor, stand_in)

    def __call__(self, indices: Any) -> None:
        """For bad indices it calls the op itself, to raise as eager does. Its other tensors may never be stored."""
        if not self.signature.indices_hold(indices, self.numbers):
            args, kwargs = mapped(
                self.call, _StandIn, lambda each: each.allocate() if each.position is None else indices[each.position]
            )
            self.route.kernel(*args, **kwargs)
            raise IndexError(f"An index that was passed to {self.route.label} is out of range.")
