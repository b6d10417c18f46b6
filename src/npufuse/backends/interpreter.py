"""Evaluates the IR with torch ops: the definition that generated kernels are held to."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from npufuse.ir.kernel import Instr, Kernel
from npufuse.ir.prims import REDUCTIONS, DType
from npufuse.ir.view import extent

TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype) for dtype in DType}
DTYPES: dict[torch.dtype, DType] = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


def _exponent(x: torch.Tensor) -> torch.Tensor:
    info = torch.finfo(x.dtype)
    return (
        x.nan_to_num(torch.inf).abs().clamp(info.tiny / 2, info.max).frexp().exponent.to(x.dtype) - x.isfinite().int()
    )


def _pow2(x: torch.Tensor) -> torch.Tensor:
    lowest = math.log2(torch.finfo(x.dtype).tiny)
    return x.clamp(lowest, 1 - lowest).round().exp2()


_RENAMED: dict[str, Callable[..., torch.Tensor]] = {
    "exponent": _exponent,
    "pow2": _pow2,
    "max": torch.maximum,
    "min": torch.minimum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "not": torch.bitwise_not,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "fma": lambda a, b, c: torch.addcmul(c, a, b),
    "reduce_sum": lambda x, **axes: x.sum(dtype=x.dtype, **axes),
    "reduce_max": torch.amax,
    "reduce_min": torch.amin,
}


def evaluate(
    body: Sequence[Instr], reduced: Sequence[bool], operands: Sequence[torch.Tensor], scalars: Sequence[Any]
) -> list[torch.Tensor]:
    """Every value of `body`. Each operand has the shape of the whole loop nest, expanded where it is broadcast.

    That of an `iota` holds its values, and that of a `take` lies in a storage that holds the rest of the table.
    """
    shape, device = operands[0].shape, operands[0].device
    axes = [axis for axis, flag in enumerate(reduced) if flag]
    values: list[torch.Tensor] = []
    for instr in body:
        args, dtype = [values[arg] for arg in instr.args], TORCH_DTYPES[instr.dtype]
        if instr.prim in ("load", "iota"):
            value = operands[instr.slot].clone()
        elif instr.prim == "take":
            value = _take(operands[instr.slot], args[0])
        elif instr.prim in ("const", "scalar"):
            value = torch.tensor(instr.number if instr.prim == "const" else scalars[instr.slot], dtype=dtype).to(device)
        elif instr.prim == "cast":
            value = args[0].to(dtype)
        elif instr.prim in REDUCTIONS:
            value = _RENAMED[instr.prim](args[0].expand(shape), dim=axes, keepdim=True)
        else:
            value = (_RENAMED.get(instr.prim) or getattr(torch, instr.prim))(*args)
        values.append(value)
    return values


def _take(start: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    length = start.untyped_storage().nbytes() // start.element_size() - int(start.storage_offset())
    places = torch.arange(extent(tuple(start.shape), start.stride()), device=start.device)
    return start.as_strided((length,), (1,))[places.as_strided(start.shape, start.stride()) + offsets]


def store(target: torch.Tensor, value: torch.Tensor) -> None:
    """Writes `value` to an operand, once along each axis on which the operand does not move."""
    once = tuple(slice(None) if stride else slice(1) for stride in target.stride())
    target[once].copy_(value.expand(target.shape)[once])


def column_sums(value: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The sum of a value over every axis of the loop nest but the last."""
    return value.expand(shape).sum(dim=tuple(range(len(shape) - 1)))


def interpret(kernel: Kernel, operands: Sequence[torch.Tensor], scalars: Sequence[Any]) -> None:
    """Does to `operands` what one launch of `kernel` does."""
    values = evaluate(kernel.body, kernel.reduced, operands, scalars)
    for operand, value in kernel.stores:
        store(operands[operand], values[value])
    for operand, value in kernel.column_sums:
        store(operands[operand], column_sums(values[value], operands[operand].shape))
