"""Run under torchrun by test_scale_out.py: bare collectives and a DDP hook, and then the example."""

import contextlib
import os
import runpy
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import npufuse


def collectives():
    rank = dist.get_rank()
    x = torch.full((9,), rank + 1.0)
    before = x * 2 + 1
    dist.all_reduce(x)
    total = x * 2 + 1
    dist.all_reduce(total, async_op=True).wait()
    unsent = total * 2 + 1
    if rank:
        dist.recv(total, 0)
    else:
        dist.send(total * 2 + 1, 1)
    objects = [None, None]
    dist.all_gather_object(objects, before * 2 + 1)
    return before, x, total, unsent, objects


def hook(_, bucket):
    """Its callback runs on one of gloo's threads."""
    work = dist.all_reduce(bucket.buffer().mul_(2).add_(1), async_op=True)
    return work.get_future().then(lambda done: done.value()[0].mul_(2).add_(1))


def hooked_gradient():
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4, bias=False))
    model.register_comm_hook(None, hook)
    model(torch.ones(4) * dist.get_rank()).sum().backward()
    return model.module.weight.grad


def sharded_training(block):
    """Returns the losses, and the report of the last step's clipping and update."""
    torch.manual_seed(0)
    layers = [torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.Linear(64, 64), torch.nn.SiLU()) for _ in range(3)]
    model = fully_shard(torch.nn.Sequential(*map(fully_shard, layers)))
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.01), []
    for _ in range(3):
        with block() as outer:
            loss = model(torch.randn(256, 64) + dist.get_rank()).square().mean()
            loss.backward()
            with block() as report:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses, report, outer


dist.init_process_group("gloo")
losses, update, step = sharded_training(lambda: npufuse.fusion(min_numel=2))  # Not the step counters.
torch.testing.assert_close(torch.tensor(losses), torch.tensor(sharded_training(contextlib.nullcontext)[0]))
assert update.ops_fused > 90 and update.launches <= 6 and step.bytes_not_kept, (update, step.bytes_not_kept)
for program in (collectives, hooked_gradient):
    expected = program()
    with npufuse.fusion(min_numel=0) as report:
        actual = program()
    torch.testing.assert_close(actual, expected)
    assert report.launches

x = torch.ones(11)
for turn in range(2):  # The second rank finds on disk what the first has built.
    if turn == dist.get_rank():
        with npufuse.fusion(min_numel=0) as report:
            kept = x.neg() * x
        assert (report.launches, report.compiles) == (1, 1 - turn)
    dist.barrier()
print("collectives agree\n", end="")

with mock.patch.object(dist, "init_process_group"):
    runpy.run_path(os.environ["EXAMPLE"], run_name="__main__")
