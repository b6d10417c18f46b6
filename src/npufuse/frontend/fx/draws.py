"""Draws dropout's masks with the CPU backend's generator, which has eager's stream and is faster."""

from typing import Any

import torch

from npufuse.backends.devices import host
from npufuse.frontend.fx.steps import KERNELS, CallStep, PlanRun
from npufuse.frontend.mode import dropout
from npufuse.lowering.infer import is_dense
from npufuse.report import Report


def suits(op: Any, args: tuple) -> bool:
    if op is not dropout.OP:
        return False
    mask = args[0]
    is_large_mask = mask.is_cpu and mask.dtype is torch.bool and mask.numel() >= dropout.MIN_DRAWS
    return is_large_mask and is_dense(mask.shape, mask.stride())


def draw(mask: torch.Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> torch.Tensor:
    return mask if host("auto").draw_mask(mask, p, generator) else mask.bernoulli_(p, generator=generator)


def are_native() -> bool:
    """They are once a kernel has been built, if this PyTorch draws as expected."""
    return host("auto").draw_mask(torch.empty(1, dtype=torch.bool, device="cpu"), 0.5, torch.Generator())


def count_as_fused(steps: list[CallStep | PlanRun], report: Report) -> None:
    """Which generator later calls will use is known only when a recording ends."""
    draws = [step for step in steps if isinstance(step, CallStep) and step.function is draw]
    if draws and are_native():
        causes: set[Any] = {step.account for step in draws}
        report.kernel_seconds += sum([report.costs.pop(cause).seconds for cause in causes])
        report.ops_eager -= len(draws)
        report.ops_fused += len(draws)
        for step in draws:
            step.account = KERNELS
