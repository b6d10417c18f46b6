"""The host's time for a step on NPU tensors. Run it as `tests/virtual_npu/enter benchmarks/npu_host.py`.

torch_npu is the real one, but CANN is a stand-in whose ops and launches cost nothing. Real CANN adds a time for each
launch to every row, so the launches are given too.
"""

import ctypes

import torch
import torch.nn.functional as F
from timing import Laps, PassThrough, Step, Wrap, within
from torch import nn

import npufuse

WIDTH, LAYERS, TOKENS = 64, 12, 24


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH, 1e-6)
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.scale = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normal = self.norm(x)
        return x + self.scale * self.down(F.silu(self.gate(normal)) * self.up(normal))


def new_model() -> nn.Module:
    return nn.Sequential(*(Layer() for _ in range(LAYERS))).npu()


def forward_and_backward(wrap: Wrap, compile: Wrap) -> Step:
    model, x = new_model(), torch.randn(TOKENS, WIDTH).npu()
    loss = compile(lambda x: model(x).square().mean())
    weights = list(model.parameters())
    return wrap(lambda: torch.autograd.grad(loss(x), weights))


def adamw(wrap: Wrap, compile: Wrap) -> Step:
    weights = list(new_model().parameters())
    for weight in weights:
        weight.grad = torch.randn(weight.shape).npu()
    return wrap(compile(torch.optim.AdamW(weights, foreach=True).step))


def unchanged(step: Step) -> Step:
    return step


CONTENDERS: dict[str, tuple[Wrap, Wrap]] = {
    "Eager": (unchanged, unchanged),
    "A mode that only calls each op": (lambda step: within(PassThrough, step), unchanged),
    "`fusion()`": (npufuse.fusion, unchanged),
    "`fusion(min_numel=0)`": (npufuse.fusion(min_numel=0), unchanged),
    '`torch.compile(backend="npufuse")`': (unchanged, torch.compile(backend="npufuse")),
}


def main() -> None:
    cann = ctypes.CDLL("libascendcl.so")
    cann.virtualIdle(True)

    def launches() -> int:
        torch.npu.synchronize()
        return cann.virtualCalls(b"aclrtLaunchKernelWithHostArgs") + cann.virtualOps()

    print("| Step | Run by | Host's time, ms | Over eager's | Launches |\n|---|---|--:|--:|--:|")
    for title, make, count in (("Forward and backward", forward_and_backward, 5), ("AdamW", adamw, 4)):
        steps = {name: make(*wraps) for name, wraps in list(CONTENDERS.items())[:count]}
        laps = Laps(steps, rounds=21, warm_ups=5)
        for name, step in steps.items():
            before = launches()
            step()
            figures = f"{laps.median(name) * 1e3:.1f} | {laps.speedup('Eager', name):.2f}x | {launches() - before}"
            print(f"| {title} | {name} | {figures} |")


if __name__ == "__main__":
    main()
