"""The test that a kernel must pass on its device before it touches user data."""

import random
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import NamedTuple

import torch

from npufuse.backends.ascend.backend import AscendProgram
from npufuse.backends.ascend.cube.pairing import SUMS, TILE_SIDE, MixedGeometry, MixedKernel
from npufuse.backends.ascend.cube.program import MixedProgram
from npufuse.backends.ascend.device import reference
from npufuse.backends.base import BuildError, Launch
from npufuse.backends.interpreter import TORCH_DTYPES
from npufuse.ir.kernel import Geometry, Kernel, Stride
from npufuse.ir.prims import DType
from npufuse.ir.view import Shape, extent

ELEMENTS = 100_000  # Enough to spread over the cores and to split a reduction.
GUARD_BYTES = 512
FILLER = 0x7B  # Never a bool, and huge in every other type.


class Bench(NamedTuple):
    device: torch.device
    wait: Callable[[], None]  # A copy would wait too, but torch_npu's drops the vendor's account of a fault on a core.


class Trial(NamedTuple):
    sizes: Shape
    gap: int = 0  # Unused elements after each row.
    signed: bool = False  # Negative inputs reach more branches, but turn whole sums of logarithms or roots into NaN.
    cores: int | None = None
    prefer_split: bool = False


class Window(NamedTuple):
    dtype: DType
    sizes: Shape
    strides: Shape


def check(kernel: Kernel, program: AscendProgram, bench: Bench) -> None:
    """Raises `BuildError` unless `program` gives the interpreter's answers and writes nothing else."""
    for trial in trials(kernel):
        attempt = _Attempt(kernel, trial)
        geometry = Geometry(trial.sizes, tuple(window.strides for window in attempt.windows))
        attempt.run(program.bind(geometry, cores=trial.cores, prefer_split=trial.prefer_split), attempt.offsets, bench)


def trials(kernel: Kernel) -> Iterator[Trial]:
    """A small nest with ragged rows, and then each axis that work can be shared along, made long in turn."""
    outer = [2 + axis % 2 for axis in range(kernel.rank - 1)]
    yield Trial((*outer, 37), gap=3, signed=True)
    yield Trial((*outer, 37))
    for axis in sorted({0, max(kernel.rank - 2, 0), kernel.rank - 1}):
        yield Trial(_stretched([*outer, 37], axis), prefer_split=True)
        yield Trial(_stretched([*outer, 528], axis), cores=3)  # Aligned rows, and several tiles for each core.


def check_mixed(kernel: MixedKernel, program: MixedProgram, bench: Bench) -> None:
    """Tries ragged and deep tiles in a batch, and then enough tiles for every cube core to reuse its workspace."""
    batch_rank = kernel.epilogue.rank - 2
    for trial, depth in (
        (Trial((*(2,) * batch_rank, TILE_SIDE + 5, TILE_SIDE + 7), gap=3, signed=True), 2 * TILE_SIDE + 45),
        (Trial((*(1,) * batch_rank, 75 * TILE_SIDE + 1, 16)), 48),
    ):
        *batch, rows, columns = trial.sizes
        factors, factor_strides = [], []
        for sides, transposed in zip(((rows, depth), (depth, columns)), kernel.transposed, strict=True):
            steps = (
                *(Stride.ANY,) * batch_rank,
                *((Stride.UNIT, Stride.ANY) if transposed else (Stride.ANY, Stride.UNIT)),
            )
            factors.append(window := _window(kernel.dtype, (*batch, *sides), steps, trial.gap))
            factor_strides.append((*window.strides[:-2], max(window.strides[-2:])))
        attempt = _Attempt(kernel.epilogue, trial, factors)
        strides = [window.strides for window in attempt.windows[:-2]]
        strides[SUMS] = (*(0,) * batch_rank, TILE_SIDE, 1)
        geometry = MixedGeometry(Geometry(trial.sizes, tuple(strides)), depth, (factor_strides[0], factor_strides[1]))
        attempt.run(program.bind(geometry), attempt.offsets[SUMS + 1 :], bench)


def _stretched(sizes: list[int], axis: int) -> Shape:
    sizes[axis] = ELEMENTS * sizes[axis] // prod(sizes) | 1
    return tuple(sizes)


def _window(dtype: DType, sizes: Shape, steps: Sequence[Stride], gap: int) -> Window:
    """It has size 1 along the axes on which it does not move."""
    strides = [int(step == Stride.UNIT) for step in steps]
    covered = extent(sizes, tuple(strides))
    for axis in reversed(range(len(steps))):
        if steps[axis] == Stride.ANY:
            strides[axis] = covered + gap
            covered = strides[axis] * sizes[axis]
    return Window(dtype, tuple(size if step else 1 for size, step in zip(sizes, steps, strict=True)), tuple(strides))


class _Attempt:
    """One launch. Its operands share one block of bytes, off every boundary but their elements', between guards."""

    def __init__(self, kernel: Kernel, trial: Trial, factors: Sequence[Window] = ()) -> None:
        self._kernel, self._trial = kernel, trial
        self.windows = [*(_window(dtype, trial.sizes, steps, trial.gap) for dtype, steps in kernel.operands), *factors]
        self.offsets, nbytes = [], GUARD_BYTES
        for dtype, sizes, strides in self.windows:
            self.offsets.append(nbytes + dtype.size)
            nbytes += (extent(sizes, strides) * dtype.size // GUARD_BYTES + 3) * GUARD_BYTES
        self._memory = torch.full((nbytes,), FILLER, dtype=torch.uint8, device="cpu")
        self._inputs = inputs = self._views(self._memory)

        self._generator, chooser = torch.Generator().manual_seed(0), random.Random(0)
        self._scalars = [
            chooser.randrange(16, 128) / 128 if t.is_float else chooser.randrange(1, 10) for t in kernel.scalars
        ]
        for operand in [inputs[instr.slot] for instr in kernel.body if instr.prim == "load"]:
            if operand.is_floating_point():
                operand.copy_(self._integers(operand, 16, 256) / 128)  # These are exact in every float type.
            else:
                operand.copy_(self._integers(operand, *((0, 1) if operand.dtype == torch.bool else (1, 9))))
        if factors:  # Sums of these are exact in any order.
            left, right = (factor.copy_(self._integers(factor, 1, 4) / 16).double() for factor in inputs[-2:])
            inputs[SUMS].copy_(left @ right)

    def run(self, launch: Launch, offsets: Sequence[int], bench: Bench) -> None:
        memory = self._memory.to(bench.device, copy=True)
        launch([memory.data_ptr() + offset for offset in offsets], self._scalars)
        bench.wait()
        if fault := self._fault(memory.cpu()):
            name, sizes = self._kernel.name, self._trial.sizes
            raise BuildError(f"{name} failed its known-answer test on {bench.device} at sizes {sizes}: {fault}")

    def _views(self, memory: torch.Tensor) -> list[torch.Tensor]:
        return [
            memory.view(TORCH_DTYPES[dtype]).as_strided(sizes, strides, offset // dtype.size)
            for (dtype, sizes, strides), offset in zip(self.windows, self.offsets, strict=True)
        ]

    def _integers(self, like: torch.Tensor, low: int, high: int) -> torch.Tensor:
        size = torch.randint(low, high + 1, like.shape, generator=self._generator, device="cpu")
        return (
            size * (2 * torch.empty_like(size).random_(2, generator=self._generator) - 1)
            if self._trial.signed
            else size
        )

    def _fault(self, after: torch.Tensor) -> str | None:
        kernel, sizes, outputs = self._kernel, self._trial.sizes, self._views(after)
        operands = [operand.expand(sizes) for operand in self._inputs[: len(kernel.operands)]]
        tolerances = None
        for index, answer in enumerate(reference.answers(kernel, operands, self._scalars)):
            slot = kernel.outputs[index].operand
            result = outputs[slot].double().expand(sizes)
            error = reference.distance(result, answer)
            if outputs[slot].is_floating_point():
                error -= 2 * torch.finfo(outputs[slot].dtype).eps * answer.abs().nan_to_num(posinf=0)
            if (error > 0).any():
                tolerances = tolerances or reference.tolerances(kernel, operands, self._scalars)
                if len(wrong := (error > tolerances[index]).nonzero()):
                    at = tuple(wrong[0].tolist())
                    return (
                        f"operand {slot} has {float(result[at]):.9g} at {at}, and the host has {float(answer[at]):.9g}"
                    )
        for slot, _ in kernel.outputs:
            self._inputs[slot].copy_(outputs[slot])
        return None if torch.equal(self._memory, after) else "it wrote outside its results"
