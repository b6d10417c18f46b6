"""Tells include/fingerprint.c where a tensor keeps its metadata, which differs between releases of torch."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from npufuse.torch_private.storages import handle_of, words_at

_OBJECT_WORDS, _IMPL_WORDS = 4, 24


def connect(library: ctypes.CDLL, fingerprint: Callable[..., bytes | None]) -> bool:
    """False if the metadata cannot be found, or if calls that differ get the same fingerprint."""
    probe: Any = torch.empty(30, 70, device="cpu", dtype=torch.float32)[:3, :7]
    words = words_at(handle_of(probe), _IMPL_WORDS).tolist()
    try:
        places = (
            words_at(id(probe), _OBJECT_WORDS).tolist().index(handle_of(probe)),
            [words[at : at + 3] for at in range(len(words))].index([2, 3, 7]),
            words.index(torch._C._dispatch_keys(probe).raw_repr()),
            words.index(id(probe)),
        )
    except ValueError:
        return False
    kinds = torch.Tensor, torch.nn.Parameter, torch.device, torch.dtype, torch.layout, torch.memory_format
    (ctypes.c_int64 * (len(kinds) + len(places))).in_dll(library, "npufuse_types")[:] = [*map(id, kinds), *places]

    same = [probe, probe.as_strided((3, 7), (70, 1), 1)]
    others = [probe[:2], probe.contiguous(), probe.view(torch.int32), torch._neg_view(probe)]
    others += map(torch.device, ("cpu", "cpu:0", "meta"))
    prints = [fingerprint([], (each,), {}) for each in same + others]
    return prints[0] == prints[1] and len(set(prints) - {None}) == 1 + len(others)
