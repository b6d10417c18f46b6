"""Chooses how a kernel holds its 64-bit values: in vectors of half the lanes, or in pairs of vectors."""

from enum import Enum, auto

from npufuse.ir.kernel import READS, Instr, Kernel
from npufuse.ir.prims import COMPARISONS, F64, I64, INTEGERS, cost

# What include/pairs.h has.
PAIRED_PRIMS = READS | COMPARISONS | {"const", "scalar", "cast", "where", "neg", "add", "sub", "mul", "div", "sqrt"}
PAIRED_PRIMS |= {"max", "min", "and", "or", "xor"}


class Width(Enum):
    FULL = auto()  # It has none.
    PAIRED = auto()
    HALVED = auto()


def width(kernel: Kernel) -> Width:
    """Pairs pay where most of the innermost loop's work is on narrower values."""
    body, last = kernel.body, kernel.rank - 1
    wide = [
        value
        for value, instr in enumerate(body)
        if {instr.dtype, *(body[arg].dtype for arg in instr.args)} & {F64, I64}
    ]
    if not wide:
        return Width.FULL
    work = [max(cost(instr.prim), 1) * (span >> last) for instr, span in zip(body, kernel.spans, strict=True)]
    is_minor = 2 * sum(work[value] for value in wide) <= sum(work)
    return Width.PAIRED if is_minor and all(_is_paired(kernel, body[value]) for value in wide) else Width.HALVED


def _is_paired(kernel: Kernel, instr: Instr) -> bool:
    """A cast from a float to an integer needs an instruction of each target's own."""
    truncates = instr.prim == "cast" and kernel.body[instr.args[0]].dtype.is_float and instr.dtype in INTEGERS
    return instr.prim in PAIRED_PRIMS and not truncates
