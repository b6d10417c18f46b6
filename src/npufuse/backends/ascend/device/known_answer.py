"""The test that a kernel must pass on its device before it touches user data."""

import random
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import torch

from npufuse.backends.ascend.backend import AscendProgram
from npufuse.backends.ascend.codegen.parameters import takes_jobs
from npufuse.backends.ascend.cube.limits import TILE_SIDE
from npufuse.backends.ascend.cube.program import CubeProgram
from npufuse.backends.ascend.device import reference
from npufuse.backends.base import BuildError, Launch
from npufuse.backends.interpreter import TORCH_DTYPES
from npufuse.ir.cube import SUMS, CubeGeometry, CubeKernel
from npufuse.ir.kernel import Geometry, Kernel, Stride
from npufuse.ir.prims import I64, DType
from npufuse.ir.view import Shape, extent

ELEMENTS = 100_000  # Enough to spread over the cores and to split a reduction.
GUARD_BYTES = 512
IOTA_START = 3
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
    has_large_value: bool = False


class Window(NamedTuple):
    dtype: DType
    sizes: Shape
    strides: Shape


def check(kernel: Kernel | CubeKernel, program: Any, bench: Bench) -> None:
    """Raises `BuildError` unless `program` gives the interpreter's answers and writes nothing else."""
    if isinstance(kernel, CubeKernel):
        return _check_cube(kernel, program, bench)
    for trial in trials(kernel):
        attempt = _Attempt(kernel, trial)
        _run(program.bind(attempt.geometry, cores=trial.cores, prefer_split=trial.prefer_split), [attempt], bench)
    if takes_jobs(kernel):
        _check_jobs(kernel, program, bench)
    return None


def _check_jobs(kernel: Kernel, program: AscendProgram, bench: Bench) -> None:
    """Jobs of one block and of many, each with its own scalars, and two that share their record in the table."""
    small = (*(2,) * (kernel.rank - 1), 37)
    jobs = Trial(small, gap=3, signed=True), Trial(_stretched(list(small), 0)), Trial(small), Trial(small)
    attempts = [_Attempt(kernel, trial, seed=seed) for seed, trial in enumerate(jobs)]
    _run(program.bind_jobs([attempt.geometry for attempt in attempts]), attempts, bench)


def _run(launch: Launch, attempts: Sequence["_Attempt"], bench: Bench, first: int = 0) -> None:
    """The launch takes the operands from number `first` on."""
    memories = [attempt.memory.to(bench.device, copy=True) for attempt in attempts]
    pairs = list(zip(attempts, memories, strict=True))
    addresses = [address for attempt, memory in pairs for address in attempt.addresses(memory.data_ptr())]
    launch(addresses[first:], [scalar for attempt in attempts for scalar in attempt.scalars])
    bench.wait()
    for attempt, memory in pairs:
        attempt.judge(memory.cpu(), bench.device)


def trials(kernel: Kernel) -> Iterator[Trial]:
    """A small nest with ragged rows, and then each axis that work can be shared along, made long in turn."""
    outer = [2 + axis % 2 for axis in range(kernel.rank - 1)]
    yield Trial((*outer, 37), gap=3, signed=True)
    yield Trial((*outer, 37))
    if any(instr.prim in ("sin", "cos") for instr in kernel.body):  # A large angle takes a branch of its own.
        yield Trial((*outer, 37), has_large_value=True)
    for axis in sorted({0, max(kernel.rank - 2, 0), kernel.rank - 1}):
        yield Trial(_stretched([*outer, 37], axis), prefer_split=True)
        yield Trial(_stretched([*outer, 528], axis), cores=3)  # Aligned rows, and several tiles for each core.


def _check_cube(kernel: CubeKernel, program: CubeProgram, bench: Bench) -> None:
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
        geometry = CubeGeometry(Geometry(trial.sizes, tuple(strides)), depth, (factor_strides[0], factor_strides[1]))
        _run(program.bind(geometry), [attempt], bench, first=SUMS + 1)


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
    """One job. Its operands share one block of bytes, off every boundary but their elements', between guards."""

    def __init__(self, kernel: Kernel, trial: Trial, factors: Sequence[Window] = (), seed: int = 0) -> None:
        self._kernel, self._trial = kernel, trial
        self._iotas = {instr.slot for instr in kernel.body if instr.prim == "iota"}
        self.windows = [*(_window(dtype, trial.sizes, steps, trial.gap) for dtype, steps in kernel.operands), *factors]
        self.geometry = Geometry(trial.sizes, tuple(window.strides for window in self.windows))
        self._offsets, nbytes = [], GUARD_BYTES
        for dtype, sizes, strides in self.windows:
            self._offsets.append(nbytes + dtype.size)
            nbytes += (extent(sizes, strides) * dtype.size // GUARD_BYTES + 3) * GUARD_BYTES
        self.memory = torch.full((nbytes,), FILLER, dtype=torch.uint8, device="cpu")
        self._inputs = inputs = self._views(self.memory)

        self._generator, chooser = torch.Generator().manual_seed(seed), random.Random(seed)
        self.scalars = [self._scalar(dtype, chooser) for dtype in kernel.scalars]
        for operand in [inputs[instr.slot] for instr in kernel.body if instr.prim == "load"]:
            operand.copy_(self._values(operand))
        for slot in self._iotas:
            dtype, sizes, strides = self.windows[slot]
            places = torch.arange(extent(sizes, strides), dtype=TORCH_DTYPES[dtype], device="cpu") + IOTA_START
            inputs[slot] = places.as_strided(sizes, strides)
        if factors:  # Sums of these are exact in any order.
            left, right = (factor.copy_(self._integers(factor, 1, 4) / 16).double() for factor in inputs[-2:])
            inputs[SUMS].copy_(left @ right)

    def addresses(self, base: int) -> list[int]:
        return [
            IOTA_START * self.windows[slot].dtype.size if slot in self._iotas else base + offset
            for slot, offset in enumerate(self._offsets)
        ]

    def judge(self, after: torch.Tensor, device: torch.device) -> None:
        if fault := self._fault(after):
            name, sizes = self._kernel.name, self._trial.sizes
            raise BuildError(f"{name} failed its known-answer test on {device} at sizes {sizes}: {fault}")

    def _views(self, memory: torch.Tensor) -> list[torch.Tensor]:
        return [
            memory.view(TORCH_DTYPES[dtype]).as_strided(sizes, strides, offset // dtype.size)
            for (dtype, sizes, strides), offset in zip(self.windows, self._offsets, strict=True)
        ]

    def _scalar(self, dtype: DType, chooser: random.Random) -> float:
        if dtype.is_float:
            return chooser.randrange(16, 128) / 128
        return chooser.randrange(1, 10) - (2**32 if dtype is I64 and self._trial.signed else 0)

    def _values(self, like: torch.Tensor) -> torch.Tensor:
        if like.is_floating_point():
            values = self._integers(like, 16, 256) / 128  # These are exact in every float type.
            if self._trial.has_large_value:
                values.view(-1)[0] = 3 << 14
            return values
        if like.dtype == torch.bool:
            return self._integers(like, 0, 1)
        small = self._integers(like, 1, 9)
        # The device works on the two halves of an int64. A third of these stay small, to meet indices and each other.
        is_wide = like.dtype == torch.int64 and self._trial.signed
        return small + self._integers(like, 0, 2) * (3 << 30) if is_wide else small

    def _integers(self, like: torch.Tensor, low: int, high: int) -> torch.Tensor:
        size = torch.randint(low, high + 1, like.shape, generator=self._generator, device="cpu")
        if self._trial.signed:
            size *= 2 * torch.empty_like(size).random_(2, generator=self._generator) - 1
        return size

    def _fault(self, after: torch.Tensor) -> str | None:
        kernel, sizes, outputs = self._kernel, self._trial.sizes, self._views(after)
        operands = [operand.expand(sizes) for operand in self._inputs[: len(kernel.operands)]]
        tolerances = None
        for index, answer in enumerate(reference.answers(kernel, operands, self.scalars)):
            slot = kernel.outputs[index].operand
            result = outputs[slot].to(answer.dtype).expand(sizes)
            error = reference.distance(result, answer)
            if outputs[slot].is_floating_point():
                error -= 2 * torch.finfo(outputs[slot].dtype).eps * answer.abs().nan_to_num(posinf=0)
            if (error > 0).any():
                tolerances = tolerances or reference.tolerances(kernel, operands, self.scalars)
                if len(wrong := (error > tolerances[index]).nonzero()):
                    at = tuple(wrong[0].tolist())
                    return f"operand {slot} has {result[at].item()} at {at}, and the host has {answer[at].item()}"
        for slot, _ in kernel.outputs:
            self._inputs[slot].copy_(outputs[slot])
        return None if torch.equal(self.memory, after) else "it wrote outside its results"
