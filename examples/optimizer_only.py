"""Fuses only the optimizer's step, which then makes one pass over each parameter. The model runs as it always did."""

import torch

import npufuse


def main() -> None:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1024))
    optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-4, momentum=0.9)
    step = npufuse.fusion(optimizer.step)

    x = torch.randn(32, 1024)
    for index in range(5):
        loss = (model(x) - x).square().mean()
        loss.backward()
        step()
        optimizer.zero_grad()
        print(f"step {index}: loss {loss.item():.4f}")
    print(step.report)


if __name__ == "__main__":
    main()
