"""Checks and times a few typical blocks on each available backend, and a whole model on an NPU."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from npufuse.cli import npu_benchmark
from npufuse.comparison import compare
from npufuse.testing import assert_parity, available_backends


def _pointwise(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.gelu(x * weight + 1, approximate="tanh") - x.abs()


def _rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def _masked_softmax(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (x / 8).masked_fill(weight > 1, float("-inf")).softmax(-1)


def _column_mean(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (x * x).mean(0) * weight


def _update(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x.mul_(0.9).addcdiv_(weight, x.abs().sqrt().add_(1), value=0.1)


_BLOCKS: list[tuple[Callable[..., torch.Tensor], torch.dtype]] = [
    (_pointwise, torch.float32),
    (_rms_norm, torch.bfloat16),
    (_masked_softmax, torch.float16),
    (_column_mean, torch.float32),
    (_update, torch.float32),
]


def run() -> bool:
    """Prints one line for each block and backend, and returns whether all agree with eager."""
    failures = 0
    print("Self-test (times on ascend-sim are the simulator's, and say nothing of an NPU):")
    for backend in available_backends():
        for block, dtype in _BLOCKS:
            try:
                outcome = f"ok      {_check(block, dtype, backend)}"
            except Exception as error:
                failures += 1
                outcome = f"FAILED  {type(error).__name__}: {' '.join(str(error).split())[:600]}"
            print(f"  {backend:11}{block.__name__[1:]:15}{str(dtype).removeprefix('torch.'):9}{outcome}", flush=True)
    if "npu" in available_backends():
        failures += not npu_benchmark.run()
    print(f"{failures} checks failed." if failures else "All checks passed.")
    return not failures


def _check(block: Callable[..., torch.Tensor], dtype: torch.dtype, backend: str) -> str:
    generator = torch.Generator().manual_seed(0)
    shape = (129 if backend == "ascend-sim" else 2049, 1023)  # Odd, so that every tail is exercised.
    x, weight = (torch.randn(size, generator=generator).to(dtype) for size in (shape, shape[1:]))
    launches = assert_parity(block, x, weight, backends=[backend])[backend].launches
    options: dict[str, Any] = {"backend": backend} if backend == "ascend-sim" else {}
    device = "npu" if backend == "npu" else "cpu"
    timing = compare(block, x.to(device), weight.to(device), rounds=5, **options)
    times = f"eager {timing.eager_seconds * 1e3:.2f} ms, fused {timing.fused_seconds * 1e3:.2f} ms"
    return f"launches {launches}, {times}, {timing.speedup:.2f}x"
