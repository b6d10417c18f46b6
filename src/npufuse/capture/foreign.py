"""Knows which memory code outside PyTorch can see. An op on such memory never stays pending.

NumPy's arrays, shared memory and mapped files all show as storages that cannot be resized. So do loaded weights and
resumed optimizer state, which must fuse. A storage is therefore trusted once a parameter or an optimizer is seen to
hold it, until a guard sees it escape.
"""

import ctypes
from typing import Any
from weakref import WeakSet

import torch

from npufuse.torch_private import address_of, base_of, empty_strided_cpu, storage_of

MAX_SNAPSHOT_BYTES = 256 << 10

_trusted: WeakSet[torch.UntypedStorage] = WeakSet()
escaped: WeakSet[torch.UntypedStorage] = WeakSet()  # Emptied when the last block ends.


def is_private(tensor: torch.Tensor, storage: torch.UntypedStorage) -> bool:
    if storage in escaped:
        return False
    if storage.resizable():
        return True
    is_weight = type(tensor) is torch.nn.Parameter or type(base_of(tensor)) is torch.nn.Parameter
    return (is_weight or storage in _trusted) and not storage.is_shared()


def trust(tensor: torch.Tensor) -> None:
    if tensor.layout is torch.strided and not (storage := storage_of(tensor)).resizable():
        _trusted.add(storage)


def trust_optimizer_state(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for state in optimizer.state.values():
        for value in state.values() if isinstance(state, dict) else ():
            if type(value) is torch.Tensor:
                trust(value)


def snapshot(storage: torch.UntypedStorage, offset: int, nbytes: int) -> torch.UntypedStorage | None:
    """A private copy of a range that is only read, such as a loaded running mean, if it is small and on the host."""
    if nbytes > MAX_SNAPSHOT_BYTES or storage.device.type != "cpu":
        return None
    copy = storage_of(empty_strided_cpu((nbytes,), (1,), torch.uint8))
    ctypes.memmove(address_of(copy), address_of(storage) + offset, nbytes)
    return copy
