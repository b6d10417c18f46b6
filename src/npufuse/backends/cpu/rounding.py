"""Finds the cheapest correct way to round each value to bfloat16, which a bfloat16 chain does after every op."""

from enum import IntEnum

from npufuse.ir.kernel import Kernel
from npufuse.ir.prims import BF16, F32


class Rounding(IntEnum):
    """What is known of a float's low 16 bits. include/vector.h has a cast to bfloat16 by each name."""

    EXACT = 0  # They are clear.
    TAME = 1  # They are clear in a NaN, so the carry of rounding cannot turn one into a number.
    CAST = 2  # Nothing.


_MOVES = frozenset({"neg", "abs", "where", "copysign"})
# The hardware gives one of the operands' NaNs, or its default one, which is tame.
_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "fma", "sqrt", "reduce_sum"})


def roundings(kernel: Kernel) -> list[Rounding]:
    """One for each value of the body; only those of float32 values mean anything."""
    found: list[Rounding] = []
    for instr in kernel.body:
        worst = max((found[arg] for arg in instr.args if kernel.body[arg].dtype is F32), default=Rounding.EXACT)
        if instr.prim == "cast":
            source = kernel.body[instr.args[0]].dtype
            found.append(Rounding.EXACT if source is BF16 else Rounding.CAST if source.is_float else Rounding.TAME)
        elif instr.prim in _MOVES:
            found.append(worst)
        elif instr.prim in _ARITHMETIC or instr.prim in ("const", "scalar"):  # See `scalar_f32` in include/vector.h.
            found.append(max(worst, Rounding.TAME))
        else:
            found.append(Rounding.CAST)
    return found
