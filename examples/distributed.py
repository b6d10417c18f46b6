"""Trains with DDP and with `fully_shard` on several processes, eagerly and fused, and checks that the two agree.

    torchrun --nproc-per-node 2 examples/distributed.py

The ranks share one kernel cache. On NPUs, use the "hccl" backend and the "npu" device instead.
"""

import contextlib
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import npufuse

WIDTH, BATCH, STEPS = 256, 512, 3


def replicate(model: nn.Sequential) -> nn.Module:
    return DistributedDataParallel(model, gradient_as_bucket_view=True)


def shard(model: nn.Sequential) -> nn.Module:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def train(parallelize: Callable[[nn.Sequential], nn.Module], block: contextlib.AbstractContextManager) -> tuple:
    torch.manual_seed(0)
    model = parallelize(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    torch.manual_seed(dist.get_rank())
    losses = []
    with block as report:
        for _ in range(STEPS):
            batch = torch.randn(BATCH, WIDTH)
            loss = (model(batch) - batch).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return losses, [parameter.detach() for parameter in model.parameters()], report


def main() -> None:
    dist.init_process_group("gloo")
    for name, parallelize in (("DDP", replicate), ("fully_shard", shard)):
        eager_losses, eager_weights, _ = train(parallelize, contextlib.nullcontext())
        losses, weights, report = train(parallelize, npufuse.fusion())
        torch.testing.assert_close(torch.tensor(losses), torch.tensor(eager_losses))
        torch.testing.assert_close(weights, eager_weights)
        summary = f"{report.ops_fused} ops in {report.launches} launches, {report.compiles} kernels compiled"
        print(f"rank {dist.get_rank()}: {name} agrees with eager (last loss {losses[-1]:.4f}); {summary}\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
