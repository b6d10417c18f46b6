"""Where a CPU generator keeps its mutex and its Mersenne Twister. Python can take neither."""

import ctypes
from functools import cache

import torch

_MUTEX = 16  # The first member of `GeneratorImpl`, after the virtual table and the reference counts.
_AFTER_MUTEX = 24  # A device, a key set and a Python object, and then `CPUGeneratorImpl` begins with its twister.
_MUTEX_SIZES = (40, 48)  # On x86 and on Arm.
_MARK = 0x5EED_0123_4567_89AB


def mutex_and_twister(generator: torch.Generator) -> tuple[int, int] | None:
    """Their addresses, or None if this torch lays a generator out in another way."""
    offset, address = _twister_offset(), generator._cdata  # type: ignore[attr-defined]
    return (address + _MUTEX, address + offset) if offset else None


@cache
def _twister_offset() -> int | None:
    generator = torch.Generator().manual_seed(_MARK)
    address = generator._cdata  # type: ignore[attr-defined]
    for size in _MUTEX_SIZES:
        offset = _MUTEX + size + _AFTER_MUTEX
        is_unlocked_mutex = not any(ctypes.string_at(address + _MUTEX, size))
        if is_unlocked_mutex and ctypes.c_uint64.from_address(address + offset).value == _MARK:
            return offset
    return None
