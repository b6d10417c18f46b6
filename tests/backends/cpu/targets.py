"""Builds kernels with each compiler for each instruction set, and runs them natively or under QEMU."""

import ctypes
import dataclasses
import platform
import shutil
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from backends.kernels import GUARD, layout

from npufuse.backends.cpu.backend import INCLUDE, PORTABLE_FLAGS
from npufuse.backends.cpu.render import render, symbol
from npufuse.backends.cpu.split import MAX_OPERANDS, MAX_RANK
from npufuse.backends.interpreter import TORCH_DTYPES

_MAX_SCALARS = 64  # As in driver.c.
_X86 = {
    "sse2": ("-march=x86-64", "sse2"),
    "avx2": ("-march=haswell", "avx2"),
    "avx512": ("-march=skylake-avx512", "avx512vl"),
}


class Target(NamedTuple):
    compiler: str
    instructions: str

    def __str__(self):
        return f"{self.compiler}-{self.instructions}"

    def commands(self):
        """The command that compiles, and what goes before a program to run it. Skips the test if one is missing."""
        is_arm_host = platform.machine() == "aarch64"
        if self.instructions != "neon":
            flag, feature = _X86[self.instructions]
            if feature not in Path("/proc/cpuinfo").read_text().split():
                pytest.skip(f"this processor has no {feature}")
            build, run, needed = [self.compiler, flag], [], []
        elif is_arm_host:
            build, run, needed = [self.compiler], [], []
        else:
            cross = "aarch64-linux-gnu-gcc"  # Clang links against its C library too.
            build = [cross] if self.compiler == "gcc" else ["clang", "--target=aarch64-linux-gnu"]
            build, run, needed = [*build, "-static"], ["qemu-aarch64"], [cross]
        for program in (build[0], *run, *needed):
            if not shutil.which(program):
                pytest.skip(f"{program} is not installed")
        return build, run


TARGETS = [Target(compiler, each) for compiler in ("gcc", "clang") for each in (*_X86, "neon")]


class Executable:
    """Kernels by name, built into one program. `wide` gives all of them the lanes of a kernel with 64-bit values.

    Otherwise such values are held in pairs of vectors.
    """

    def __init__(self, target, kernels, folder, wide):
        build, run = target.commands()
        self.kernels = kernels
        named = [dataclasses.replace(kernel, name=f"kernel{index}") for index, kernel in enumerate(kernels.values())]
        halved = "#define NPUFUSE_64_BIT"
        parts = [halved] * wide + [render(kernel).replace(halved, '#include "pairs.h"') for kernel in named]
        parts.append(f"static void (*const kernels[])(const box_t *) = {{{', '.join(map(symbol, named))}}};")
        source, binary = folder / "kernels.c", folder / "kernels"
        source.write_text("\n".join([*parts, Path(__file__).with_name("driver.c").read_text()]))
        command = [*build, source, *PORTABLE_FLAGS, "-I", INCLUDE, "-lm", "-o", binary]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        self._process = subprocess.Popen([*run, binary], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.__exit__(*exception)

    def program(self, name):
        """What `check_launch` takes. The guard elements around each operand travel with it."""
        return _Program(self, name)

    def map(self, name, *inputs):
        """The outputs of a one-axis kernel whose first operands are `inputs`."""
        kernel, count = self.kernels[name], len(inputs[0])
        outputs = [torch.empty(count, dtype=TORCH_DTYPES[dtype]) for dtype, _ in kernel.operands[len(inputs) :]]
        tensors = [tensor.contiguous() for tensor in (*inputs, *outputs)]
        self.launch(name, layout(kernel, (count,)), [tensor.data_ptr() for tensor in tensors], [], guard=0)
        return outputs

    def launch(self, name, geometry, addresses, scalars, guard):
        kernel, memory, offsets, spans = self.kernels[name], bytearray(), [], []
        iotas = {instr.slot for instr in kernel.body if instr.prim == "iota"}
        for (dtype, _), strides, address in zip(kernel.operands, geometry.strides, addresses, strict=True):
            if len(offsets) in iotas:
                offsets.append(~address)
                continue
            extent = 1 + sum((size - 1) * stride for size, stride in zip(geometry.sizes, strides, strict=True))
            if earlier := [at + address - first for first, at, size in spans if first <= address < first + size]:
                offsets.append(earlier[0])  # Its elements alternate with those of an earlier operand.
                continue
            start, length = address - guard * dtype.size, (extent + 2 * guard) * dtype.size
            spans.append((start, len(memory), length))
            offsets.append(len(memory) + guard * dtype.size)
            memory += ctypes.string_at(start, length) + bytes(-length % 8)
        header = struct.pack("2q", list(self.kernels).index(name), len(memory))
        header += _packed(geometry.sizes, MAX_RANK) + _packed(offsets, MAX_OPERANDS)
        header += _packed([stride for strides in geometry.strides for stride in strides], MAX_OPERANDS * MAX_RANK)
        formats = "".join("d" if dtype.is_float else "q" for dtype in kernel.scalars)
        header += struct.pack(formats, *scalars).ljust(8 * _MAX_SCALARS, b"\0")
        self._process.stdin.write(header + memory)
        self._process.stdin.flush()
        reply = self._process.stdout.read(len(memory))
        assert len(reply) == len(memory), f"the kernel ended its process with status {self._process.wait()}"
        for start, offset, length in spans:
            ctypes.memmove(start, reply[offset : offset + length], length)
        return 1


class _Program(NamedTuple):
    executable: Executable
    name: object

    def bind(self, geometry):
        return lambda addresses, scalars: self.executable.launch(self.name, geometry, addresses, scalars, GUARD)


def _packed(numbers, length):
    return struct.pack(f"{len(numbers)}q", *numbers).ljust(8 * length, b"\0")


def bit_patterns(dtype, count, seed=0):
    """Random bits, which cover every exponent evenly, subnormals and NaNs included."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator).view(dtype)


def assert_identical(actual, expected, *inputs):
    """Equal values, with the same signs of zero. Any NaN equals any other: eager's own loops differ on their bits."""
    wrong = actual != expected
    if actual.is_floating_point():
        wrong = (wrong | (actual.signbit() != expected.signbit())) & ~(actual.isnan() & expected.isnan())
    shown = [tensor[wrong][:5].tolist() for tensor in (*inputs, actual, expected)]
    assert not wrong.any(), f"{int(wrong.sum())} differ; inputs, results and expected results: {shown}"
