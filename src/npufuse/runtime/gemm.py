"""Runs a matrix product in the vendor's GEMM."""

from collections.abc import Sequence

import torch


def multiply(out: torch.Tensor, operands: Sequence[torch.Tensor], factors: Sequence[float]) -> None:
    """`operands` and `factors` are as in `ir.stage.Vendor`."""
    left, right = operands[-2:]
    if factors:
        torch.addmm(operands[0], left, right, beta=factors[0], alpha=factors[1], out=out)
    elif out.dim() == 2:
        torch.mm(left, right, out=out)
    elif not out.is_cpu or out.dim() > 3:
        torch.matmul(left, right, out=out)  # The NPU's kernel broadcasts a batch of one itself.
    else:
        is_shared = len(left) != len(right)
        left, right = (operand.expand(len(out), -1, -1) for operand in (left, right))
        if is_shared and out.element_size() == 2:  # The CPU's 16-bit bmm would copy the shared matrix for each product.
            for a, b, c in zip(left, right, out, strict=True):
                torch.mm(a, b, out=c)
        else:
            torch.bmm(left, right, out=out)
