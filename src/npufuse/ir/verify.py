"""Checks the rules that `Kernel` and `Instr` state, which backends take for granted."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from npufuse.ir.kernel import READS, Instr, Kernel, Stride
from npufuse.ir.prims import BOOL, F32, I32, I64, PRIMITIVES, Kind
from npufuse.ir.view import IOTA, View, may_overlap


class InvalidKernel(AssertionError):
    """A fault in npufuse: it made a kernel that breaks a rule of the IR."""


@lru_cache(maxsize=1024)
def verify(kernel: Kernel) -> None:
    _raise_first(kernel, _faults(kernel))


def verify_use(kernel: Kernel, views: Sequence[View]) -> None:
    """Also checks one use of the kernel, with a view for each operand."""
    verify(kernel)
    _raise_first(kernel, _faults_of_use(kernel, views))


def _raise_first(kernel: Kernel, faults: Iterator[str]) -> None:
    if fault := next(faults, None):
        raise InvalidKernel(f"{fault}, in\n{kernel}")


def _faults(kernel: Kernel) -> Iterator[str]:
    axes = "".join("r" if flag else "k" for flag in kernel.reduced)
    if not re.fullmatch("k+|k*r+k?", axes):
        yield "the axes are in none of the three patterns"
    if any(len(operand.strides) != kernel.rank for operand in kernel.operands):
        yield "an operand does not have one stride for each axis"
    for position, instr in enumerate(kernel.body):
        if not all(0 <= arg < position for arg in instr.args):
            yield f"v{position} uses a value that is not an earlier one"
        if not _is_well_typed(instr, kernel):
            yield f"v{position} has the wrong operands or type"

    stored = [store.operand for store in kernel.outputs]
    if not stored or len(set(stored)) < len(stored):
        yield "nothing is stored, or an operand is stored twice"
    if any(instr.prim in ("iota", "take") and instr.slot in stored for instr in kernel.body):
        yield "an iota or a table is stored"
    if any(kernel.operands[operand].dtype is not kernel.body[value].dtype for operand, value in kernel.outputs):
        yield "a stored value does not have its operand's type"
    for operand, value in kernel.stores:
        moves = [stride is not Stride.ZERO for stride in kernel.operands[operand].strides]
        if not all(moves) and moves != [not flag for flag in kernel.reduced]:
            yield f"operand {operand} is stored, but moves neither along all axes nor along just the kept ones"
        if not all(moves) and kernel.spans[value] & kernel.reduced_mask:
            yield f"operand {operand} is stored once for each row, but its value varies along the row"
    loaded = {instr.slot for instr in kernel.body if instr.prim in READS}
    for operand, _ in kernel.column_sums:
        dtype, (*outer, last) = kernel.operands[operand]
        if not re.fullmatch("k+r", axes) or dtype is not F32 or any(outer) or not last or operand in loaded:
            yield f"operand {operand} cannot hold column sums"


def _is_well_typed(instr: Instr, kernel: Kernel) -> bool:
    prim, dtype, args, _ = instr
    types = [kernel.body[arg].dtype for arg in args]
    if prim in READS:
        is_operand = 0 <= instr.slot < len(kernel.operands) and kernel.operands[instr.slot].dtype is dtype
        has_args = types in ([I32], [I64]) if prim == "take" else not types
        return is_operand and has_args and (prim != "iota" or dtype in (I32, I64))
    if prim == "scalar":
        is_scalar = 0 <= instr.slot < len(kernel.scalars) and kernel.scalars[instr.slot] is dtype
        return is_scalar and not types and dtype is dtype.wide and dtype is not BOOL
    if prim == "const":
        return not types and dtype is dtype.wide
    if prim == "cast":
        return len(types) == 1 and (types[0].wide is dtype.wide or (types[0] is types[0].wide and dtype is dtype.wide))
    if prim not in PRIMITIVES or len(types) != PRIMITIVES[prim].arity:
        return False
    kind, shared = PRIMITIVES[prim].kind, types[-1]
    expected = [BOOL, shared, shared] if kind is Kind.SELECTION else [shared] * len(types)
    if kind is Kind.REDUCTION and not any(kernel.reduced):
        return False
    return (
        types == expected
        and shared in PRIMITIVES[prim].dtypes
        and dtype is (BOOL if kind is Kind.COMPARISON else shared)
    )


def _faults_of_use(kernel: Kernel, views: Sequence[View]) -> Iterator[str]:
    prims = {instr.slot: instr.prim for instr in kernel.body if instr.prim in READS}
    for index, (operand, view) in enumerate(zip(kernel.operands, views, strict=True)):
        if view.shape != views[0].shape or min(view.shape) < 1 or min(view.strides) < 0:
            yield f"operand {index} does not have the sizes of the nest, or has a negative stride"
        if operand != (view.dtype, tuple(map(Stride.of, view.strides))):
            yield f"operand {index} is not what the kernel was made for"
        if (view.buffer == IOTA, view.reach > 0) != (prims.get(index) == "iota", prims.get(index) == "take"):
            yield f"operand {index} is read by the wrong instruction"
    for stored, _ in kernel.outputs:
        for index, view in enumerate(views):
            if index != stored and view.buffer == views[stored].buffer and may_overlap(views[stored], view):
                yield f"operand {stored} is stored, and may overlap operand {index}"
