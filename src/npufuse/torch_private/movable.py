"""Host tensors that own no memory, and can be pointed at any address in a thirtieth of the time of making one."""

import ctypes
from typing import Any

import torch

from npufuse.torch_private import empty_strided_cpu, owner_of


def movable_tensor(
    dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[torch.Tensor, ctypes.c_uint64]:
    """A tensor, and the word that holds its address. That must be set before the tensor is used."""
    storage: Any = torch._C._construct_storage_from_data_pointer(64, torch.device("cpu"), 1 << 56)
    tensor = empty_strided_cpu((0,), (1,), dtype).set_(storage, 0, shape, strides)
    return tensor, ctypes.c_uint64.from_address(owner_of(storage))
