"""Draws a dropout mask in include/draws.c, with the numbers and the generator state that PyTorch's own draw gives."""

import ctypes
import math
from functools import cached_property

import torch

from npufuse.torch_private import plain_kernels, pointer_of
from npufuse.torch_private.generators import mutex_and_twister


class Draws:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._bernoulli = library.npufuse_bernoulli
        self._bernoulli.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_void_p, ctypes.c_int64)
        self._bernoulli.restype = None

    def fill(self, mask: torch.Tensor, p: float, generator: torch.Generator | None) -> bool:
        """Does `mask.bernoulli_(p)` for a dense bool tensor, or returns False with the generator as it was."""
        generator = generator or torch.default_generator
        is_valid = 0 <= p <= 1 and generator.device.type == "cpu"
        return is_valid and self._is_eagers_stream and self._draw(mask, p, generator)

    @cached_property
    def _is_eagers_stream(self) -> bool:
        """Some builds of PyTorch draw from MKL. The trial starts at an odd word, and spans many states."""
        with plain_kernels():
            ours, theirs = torch.Generator(), torch.Generator()
            for generator in (ours, theirs):
                torch.empty(1, dtype=torch.float32, device="cpu").uniform_(generator=generator)
            for dtype, strides in [(torch.float32, (1001, 1)), (torch.bfloat16, (1, 5)), (torch.bool, (1001, 1))]:
                expected = torch.empty_strided((5, 1001), strides, dtype=dtype, device="cpu")
                expected.bernoulli_(0.7, generator=theirs)
                mask = torch.empty_like(expected, dtype=torch.bool)
                is_equal = self._draw(mask, 0.7, ours) and torch.equal(mask, expected.bool())
                if not (is_equal and torch.equal(ours.get_state(), theirs.get_state())):
                    return False
        return True

    def _draw(self, mask: torch.Tensor, p: float, generator: torch.Generator) -> bool:
        addresses = mutex_and_twister(generator)
        if addresses and mask.numel():
            self._bernoulli(*addresses, math.ceil(p * 2**53), pointer_of(mask), mask.numel())
        return addresses is not None
