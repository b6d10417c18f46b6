"""Run under torchrun by test_scale_out.py: bare collectives and a DDP hook, and then the example."""

import os
import runpy
from unittest import mock

import torch
import torch.distributed as dist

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


dist.init_process_group("gloo")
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
