"""A backend that interprets kernels with torch ops. It tests formulas by the thousand, since it compiles nothing."""

import ctypes
from contextlib import contextmanager
from unittest import mock

import torch

from npufuse.backends.cpu.backend import CpuBackend
from npufuse.backends.devices import Host
from npufuse.backends.interpreter import TORCH_DTYPES, interpret
from npufuse.ir.view import extent
from npufuse.lowering import signature


class _Program:
    compiled = False

    def __init__(self, kernel):
        self.kernel = kernel

    def bind(self, geometry):
        iotas = {instr.slot for instr in self.kernel.body if instr.prim == "iota"}

        def tensor(slot, address):
            dtype, strides = self.kernel.operands[slot].dtype, geometry.strides[slot]
            count = extent(geometry.sizes, strides) + (geometry.reaches[slot] if geometry.reaches else 0)
            if slot in iotas:
                flat = torch.arange(count, dtype=TORCH_DTYPES[dtype]) + address // dtype.size
            else:
                memory = (ctypes.c_char * (count * dtype.size)).from_address(address)
                flat = torch.frombuffer(memory, dtype=TORCH_DTYPES[dtype])
            return flat.as_strided(geometry.sizes, strides)

        def launch(addresses, scalars):
            interpret(self.kernel, [tensor(*each) for each in enumerate(addresses)], scalars)
            return 1

        return launch

    def bind_jobs(self, geometries):
        jobs, width, count = list(map(self.bind, geometries)), len(self.kernel.operands), len(self.kernel.scalars)

        def launch(addresses, scalars):
            for at, job in enumerate(jobs):
                job(addresses[at * width : (at + 1) * width], scalars[at * count : (at + 1) * count])
            return 1

        return launch


class _Backend(CpuBackend):
    def build(self, kernel):
        return _Program(kernel)


@contextmanager
def interpreted():
    host = Host(_Backend())
    signature.forget_signatures()
    try:
        with mock.patch.object(signature, "device_for", lambda *_: host):
            yield
    finally:
        signature.forget_signatures()
