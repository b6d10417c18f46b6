"""Hand-built kernels for the tests that drive a device without capture."""

import torch
from backends.kernels import Builder, layout

from npufuse.ir.prims import F32


def scale():
    """out = x * scalar + y"""
    b = Builder("k")
    b.output(b.op("add", b.op("mul", b.input(F32, "1"), b.scalar(F32)), b.input(F32, "1")), "1")
    return b.kernel()


def row_sum():
    b = Builder("kr")
    b.output(b.op("reduce_sum", b.input(F32, "s1")), "10")
    return b.kernel()


def bound_scale(device, size):
    """A function of `x`, `y` and the scalar that launches `scale` on the current stream."""
    launch = device.backend.build(scale()).bind(layout(scale(), (size,)))

    def run(x, y, factor):
        out = torch.empty_like(x)
        assert launch([x.data_ptr(), y.data_ptr(), out.data_ptr()], [factor]) == 1
        return out

    return run
