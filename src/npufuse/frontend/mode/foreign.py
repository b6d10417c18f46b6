"""Knows which memory code outside PyTorch can see. An op on such memory never stays pending.

Memory that PyTorch did not allocate, or has shown to NumPy, cannot be resized. Nor can loaded weights and resumed
optimizer state, which must fuse. Every array from `.numpy()` holds a tensor of its own on the storage, so a storage
that only one tensor uses has no array. A loaded parameter is trusted without that proof, since a state dict is often
kept beside it, unless a guard has seen an array made from it.
"""

import ctypes
from contextlib import suppress
from weakref import ref

import torch

from npufuse import torch_private as private
from npufuse.frontend.mode import aliases
from npufuse.torch_private import Origin, address_of, base_of, empty_strided_cpu, storage_of

MAX_SNAPSHOT_BYTES = 256 << 10

# Weak references to storages. A `WeakSet` would cost a Python call for each input of each op.
_shown_to_numpy: set[ref] = set()
# These two hold only while the guards watch.
_trusted: set[ref] = set()
_escaped: set[ref] = set()


def _add(storages: set[ref], storage: torch.UntypedStorage) -> None:
    storages.add(ref(storage, storages.discard))


def is_private(tensor: torch.Tensor, storage: torch.UntypedStorage) -> bool:
    # Torch calls all device memory shared.
    if (_escaped and ref(storage) in _escaped) or (tensor.is_cpu and storage.is_shared()):
        return False
    if storage.resizable() or ref(storage) in _trusted:
        return True
    origin, base = private.origin_of(storage), base_of(tensor)
    if origin is Origin.BORROWED:
        return False
    if base is not None and _storage_behind(base) is not storage:  # One of them has been given other memory.
        base = None
    is_weight = torch.nn.Parameter in (type(tensor), type(base))
    is_loaded_weight = is_weight and origin is Origin.LOADED and ref(storage) not in _shown_to_numpy
    if is_loaded_weight or private.tensors_using(storage) == 1 + (base is not None):
        _add(_trusted, storage)
        return True
    return False


def trust(parameter: torch.Tensor) -> None:
    """Judges a parameter before `.data` or `.detach()` makes an alias that does not lead back to it."""
    try:
        storage = storage_of(parameter)
    except RuntimeError:  # It is sparse.
        return
    if not (storage.resizable() or ref(storage) in _trusted):
        is_private(parameter, storage)


def note_array(tensor: torch.Tensor) -> None:
    if (storage := _storage_behind(tensor)) is not None:
        _add(_shown_to_numpy, storage)
        _trusted.discard(ref(storage))


def note_escape(holder: torch.Tensor | torch.UntypedStorage) -> None:
    if (storage := _storage_behind(holder)) is not None:
        _add(_escaped, storage)
        if storage.device.type != "cpu" and (owned := aliases.owner_of(storage)):
            _add(_escaped, owned[0])


def forget_block() -> None:
    _trusted.clear()
    _escaped.clear()


def _storage_behind(holder: torch.Tensor | torch.UntypedStorage) -> torch.UntypedStorage | None:
    with private.functions_unseen(), suppress(RuntimeError):
        return storage_of(holder) if isinstance(holder, torch.Tensor) else holder
    return None


def snapshot(storage: torch.UntypedStorage, offset: int, nbytes: int) -> torch.UntypedStorage | None:
    """A private copy of a range that is only read, such as a batch from NumPy, if it is small and on the host."""
    if nbytes > MAX_SNAPSHOT_BYTES or storage.device.type != "cpu":
        return None
    copy = storage_of(empty_strided_cpu((nbytes,), (1,), torch.uint8))
    ctypes.memmove(address_of(copy), address_of(storage) + offset, nbytes)
    return copy
