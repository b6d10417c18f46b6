"""Finds the owner of an accelerator's memory when a second storage points into it.

Calls are ordered by storage, so they would miss each other through such an alias. Only the alias shows that it is one.
If the op that made it ran in a block, its owner is known and stands in for it. Otherwise it may overlap anything.
"""

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import torch

from npufuse.torch_private import Origin, address_of, origin_of, storage_of

_lenders: WeakSet[torch.UntypedStorage] = WeakSet()


def note_lenders(args: Iterable[Any]) -> None:
    """Call this after an op that may have pointed one of its arguments into the memory of another."""
    storages = [storage_of(arg) for arg in args if isinstance(arg, torch.Tensor)]
    _lenders.update(storage for storage in storages if origin_of(storage) is not Origin.BORROWED)


def owner_of(storage: torch.UntypedStorage) -> tuple[torch.UntypedStorage, int] | None:
    """The storage that owns this one's memory, which is usually itself, and the offset there. None if it is unknown."""
    if origin_of(storage) is not Origin.BORROWED:
        return storage, 0
    address = address_of(storage)
    for lender in list(_lenders):
        offset = address - address_of(lender)
        is_inside = 0 <= offset <= lender.nbytes() - storage.nbytes() and lender.device == storage.device
        if is_inside and origin_of(lender) is not Origin.BORROWED:
            return lender, offset
    return None
