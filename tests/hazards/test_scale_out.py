"""Several processes, mixed precision and activation checkpointing."""

import contextlib
import re
import socket
from functools import partial
from pathlib import Path

import pytest
import torch
from hazards.harness import as_eager, block, pending, run_python, sample
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

EXAMPLE = Path(__file__).parents[2] / "examples" / "distributed.py"


def torchrun(script, **environment):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    where = ("--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port)
    return run_python("-m", "torch.distributed.run", *where, script, GLOO_SOCKET_IFNAME="lo", **environment)


@pytest.mark.once
def test_two_ranks_match_eager_and_share_one_cache(tmp_path):
    result = torchrun(Path(__file__).with_name("with_ranks.py"), EXAMPLE=EXAMPLE, NPUFUSE_CACHE_DIR=tmp_path / "cache")
    lines = re.findall(r"rank (\d): (\w+) agrees with eager.* (\d+) launches", result.stdout)
    assert sorted(line[:2] for line in lines) == [(rank, name) for rank in "01" for name in ("DDP", "fully_shard")]
    assert all(int(launches) for *_, launches in lines)
    assert result.stdout.count("collectives agree") == 2
    assert "kernel cache" not in result.stderr


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.5), nn.Linear(16, 8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@as_eager
def test_autocast_with_a_scaler_that_overflows(dtype):
    model = nn.Linear(8, 8, bias=False)
    model.weight.data = sample(8, 8) / 8
    optimizer = torch.optim.SGD(model.parameters(), lr=2**-6)
    scaler, history = torch.amp.GradScaler("cpu", init_scale=2.0**17, backoff_factor=2**-12, growth_interval=2), []
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            hidden = model(pending(4, 8)).relu() * 2
        scaler.scale(hidden.float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        history.append((hidden, scaler.get_scale()))
    assert (history[0][1] < 2**17) == (dtype is torch.float16)
    return history, model.weight


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "plain": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]),
    },
}


@pytest.mark.parametrize("options", CHECKPOINTS.values(), ids=CHECKPOINTS)
@as_eager
def test_activation_checkpointing_replays_the_same_dropout(options):
    model, x = network(), sample(4, 8).requires_grad_()
    checkpoint(model, x * pending(4, 8), **options).sum().backward()
    return x.grad, [parameter.grad for parameter in model.parameters()], torch.rand(2)


@pytest.mark.parametrize("fused_pass", ["forward", "backward"])
def test_only_one_pass_is_in_a_block(fused_pass):
    def gradient(blocks):
        torch.manual_seed(0)
        model, x = network(), sample(4, 8).requires_grad_()
        with blocks.get("forward", contextlib.nullcontext)() as first:
            hidden = checkpoint(model, x * pending(4, 8), use_reentrant=False)
        with blocks.get("backward", contextlib.nullcontext)() as second:
            hidden.backward(pending(4, 8))
        return x.grad, first or second

    actual, report = gradient({fused_pass: block})
    torch.testing.assert_close(actual, gradient({})[0])
    assert report.launches
