"""The answers that a kernel should give on an NPU, and how far from them a sound device may be.

A fused chain can magnify a last-bit difference without limit: by cancellation, a comparison or a cast. So the tolerance
is measured, element by element, by evaluating the chain again with every inexact result nudged.
"""

import random
from collections.abc import Sequence

import torch

from npufuse import closeness
from npufuse.backends.interpreter import column_sums, evaluate
from npufuse.ir.kernel import Instr, Kernel
from npufuse.ir.prims import BOOL, F32, I32, I64, DType

NUDGE = 2.0**-18  # 32 ulp. The vendor publishes no bounds.
MARGIN = 4

_RELATIVE_ERROR = frozenset({"div", "sqrt", "exp", "expm1", "log1p", "pow"})
_ABSOLUTE_ERROR = frozenset({"log", "tanh", "erf", "erfc", "sin", "cos"})  # These lose relative accuracy near a zero.


def answers(kernel: Kernel, operands: Sequence[torch.Tensor], scalars: Sequence[float]) -> list[torch.Tensor]:
    """The value of each output, in float64 or int64."""
    return _Variant(kernel, [0.0] * (len(kernel.body) + len(kernel.column_sums))).evaluate(operands, scalars)


def tolerances(kernel: Kernel, operands: Sequence[torch.Tensor], scalars: Sequence[float]) -> list[torch.Tensor]:
    """For each output, the distance from its answer that inexact instructions can explain."""
    exact = answers(kernel, operands, scalars)
    spreads = [torch.zeros_like(answer, dtype=torch.float64) for answer in exact]
    for seed in range(3):
        generator = random.Random(seed)
        nudges = [
            NUDGE * generator.uniform(0.5, 1) * generator.choice((-1, 1)) for _ in kernel.body + kernel.column_sums
        ]
        for sign in (1, -1):  # A value on the edge of a step crosses it in one of the two directions.
            nudged = _Variant(kernel, [sign * nudge for nudge in nudges]).evaluate(operands, scalars)
            spreads = [torch.maximum(s, distance(a, b)) for s, a, b in zip(spreads, exact, nudged, strict=True)]
    return [MARGIN * spread for spread in spreads]


def distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """In float64. Integers that differ are at least 1 apart, even if they are equal as floats."""
    apart = closeness.distance(a.double(), b.double())
    return apart if a.is_floating_point() else apart.clamp(min=1) * (a != b)


class _Variant:
    """A kernel's body with the device's saturating casts, and with each inexact result off by its nudge.

    There is one nudge for each value, and then one for each column sum.
    """

    def __init__(self, kernel: Kernel, nudges: Sequence[float]) -> None:
        self._reduced = kernel.reduced
        self._body: list[Instr] = []
        positions: list[int] = []
        for instr, nudge in zip(kernel.body, nudges, strict=False):
            positions.append(self._translate(instr._replace(args=tuple(positions[arg] for arg in instr.args)), nudge))
        self._stored = [positions[store.value] for store in kernel.stores]
        self._column_sums = [
            (positions[sums.value], nudges[at]) for at, sums in enumerate(kernel.column_sums, len(positions))
        ]

    def evaluate(self, operands: Sequence[torch.Tensor], scalars: Sequence[float]) -> list[torch.Tensor]:
        values = evaluate(self._body, self._reduced, operands, scalars)
        shape, stored = operands[0].shape, [values[position] for position in self._stored]
        results = [value.double() if value.is_floating_point() else value.long() for value in stored]
        for position, nudge in self._column_sums:
            terms = values[position].double()
            results.append(column_sums(terms + nudge * terms.abs() if nudge else terms, shape))
        return [result.expand(shape) for result in results]

    def _translate(self, instr: Instr, nudge: float) -> int:
        value = self._emit(instr.prim, *instr.args, dtype=instr.dtype, attr=instr.attr)
        if instr.prim == "cast" and instr.dtype in (I32, I64) and self._body[instr.args[0]].dtype == F32:
            return self._saturate(instr.args[0], value, instr.dtype)
        if not (nudge and instr.dtype.is_float):
            return value
        if instr.prim in _RELATIVE_ERROR:
            return self._emit("mul", value, self._const(1 + nudge))
        if instr.prim in _ABSOLUTE_ERROR:
            return self._emit("fma", value, self._const(1 + nudge / 2), self._const(nudge))
        if instr.prim == "reduce_sum":
            size = self._emit("reduce_sum", self._emit("abs", *instr.args))
        elif instr.prim == "fma":
            size = self._emit("abs", self._emit("mul", *instr.args[:2]))
        else:
            return value
        return self._emit("fma", size, self._const(nudge), value)

    def _saturate(self, real: int, whole: int, dtype: DType) -> int:
        limit = 1 << 8 * dtype.size - 1
        for in_range, otherwise in (
            (self._emit("lt", real, self._const(float(limit)), dtype=BOOL), limit - 1),
            (self._emit("le", self._const(float(-limit)), real, dtype=BOOL), -limit),
            (self._emit("eq", real, real, dtype=BOOL), 0),
        ):
            whole = self._emit("where", in_range, whole, self._const(otherwise, dtype), dtype=dtype)
        return whole

    def _const(self, number: float, dtype: DType = F32) -> int:
        return self._emit("const", dtype=dtype, attr=repr(number))

    def _emit(self, prim: str, *args: int, dtype: DType = F32, attr: int | str = 0) -> int:
        self._body.append(Instr(prim, dtype, args, attr))
        return len(self._body) - 1
