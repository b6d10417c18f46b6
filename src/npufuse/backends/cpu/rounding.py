"""Finds the cheapest correct way to round each value to bfloat16, which a bfloat16 chain does after every op."""

import math
import struct
from enum import Flag

from npufuse.ir.kernel import Kernel
from npufuse.ir.prims import BF16, BOOL, F32, Kind, of_kind


class Rounding(Flag):
    """Which floats may have some of their low 16 bits set. include/vector.h has a cast to bfloat16 by each name."""

    EXACT = 0  # None, so there is nothing to round.
    TAME = 1  # Numbers, but no NaN, which the carry of rounding could turn into a number.
    CUT = 2  # Only quiet NaNs, which stay NaNs when those bits are cleared.
    CAST = TAME | CUT  # Any.


# The result is an operand, but for its sign or its fraction.
_MOVES = {"neg", "abs", "where", "copysign"} | of_kind(Kind.ROUNDING)
_EXTREMES = {"max", "min", "reduce_max", "reduce_min"}  # Likewise, or a NaN with every bit set.
# The hardware gives one of the operands' NaNs, or its default one, which is tame.
_ARITHMETIC = {"add", "sub", "mul", "div", "fma", "sqrt", "reduce_sum"}
_ARITHMETIC |= {"exp", "expm1", "tanh", "erf", "erfc", "sin", "cos"}  # Their code makes no NaN in any other way.


def roundings(kernel: Kernel) -> list[Rounding]:
    """One for each value of the body; only those of float32 values mean anything."""
    found: list[Rounding] = []
    for instr in kernel.body:
        inherited = Rounding.EXACT
        for arg in instr.args:
            inherited |= found[arg] if kernel.body[arg].dtype is F32 else Rounding.EXACT
        if instr.prim == "cast":
            source = kernel.body[instr.args[0]].dtype
            found.append(
                Rounding.EXACT if source in (BF16, BOOL) else Rounding.CAST if source.is_float else Rounding.TAME
            )
        elif instr.prim in _MOVES or (instr.prim == "const" and _is_bfloat16(instr.number)):
            found.append(inherited)
        elif instr.prim in _EXTREMES:
            found.append(inherited | Rounding.CUT)
        elif instr.prim in _ARITHMETIC or instr.prim in ("const", "scalar"):  # See `scalar_f32` in include/vector.h.
            found.append(inherited | Rounding.TAME)
        else:
            found.append(Rounding.CAST)
    return found


def _is_bfloat16(number: float) -> bool:
    return math.isinf(number) or (abs(number) <= BF16.largest and struct.pack("<f", number)[:2] == bytes(2))
