"""Trains a small transformer eagerly and fused, and compares the two. It downloads nothing."""

import argparse
import copy
import math
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn

import npufuse

VOCABULARY, WIDTH, HEADS = 2048, 128, 4


class RMSNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = RMSNorm(), RMSNorm()
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor, future: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        scores = (q @ k.mT / math.sqrt(WIDTH // HEADS)).masked_fill(future, -math.inf)
        x = x + self.mix((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        h = self.up(self.mlp_norm(x))
        return x + self.down(0.5 * h * (1 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3))))


class Model(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        self.norm, self.head = RMSNorm(), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        future = torch.ones(tokens.shape[1], tokens.shape[1], dtype=torch.bool).triu(1)
        for block in self.blocks:
            x = block(x, future)
        return self.head(self.norm(x))


def train_step(model: Model, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> float:
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8, choices=range(2, 1001), metavar="2..1000")
    parser.add_argument("--batch", type=int, default=16, choices=range(1, 257), metavar="1..256")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = Model(layers=2)
    fused_step = npufuse.fusion(train_step)
    sides = {"eager": (train_step, model), "fused": (fused_step, copy.deepcopy(model))}
    optimizers = {name: torch.optim.AdamW(model.parameters(), lr=3e-3) for name, (_, model) in sides.items()}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    worst = 0.0
    for index in range(arguments.steps):
        tokens = (torch.randint(64, (arguments.batch, 1)) + 7 * torch.arange(257)) % VOCABULARY
        losses = {}
        for name, (step, model) in sides.items():
            start = time.perf_counter()
            losses[name] = step(model, optimizers[name], tokens)
            seconds[name].append(time.perf_counter() - start)
        worst = max(worst, abs(losses["fused"] / losses["eager"] - 1))
        columns = [f"{name} loss {losses[name]:.5f} in {seconds[name][-1] * 1e3:5.0f} ms" for name in sides]
        print(f"step {index}: {'   '.join(columns)}")

    eager, fused = (statistics.median(seconds[name][1:]) for name in sides)
    print(f"\nAfter the first step, which compiles: eager {eager * 1e3:.0f} ms, fused {fused * 1e3:.0f} ms", end="")
    print(f" ({eager / fused:.2f}x)\nThe losses agree to {worst:.1e}.\n\n{fused_step.report}")


if __name__ == "__main__":
    main()
