"""No backend serves CUDA, so its tensors must pass through untouched."""

import contextlib

import pytest
import torch

import npufuse
from npufuse import Refusal

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("optimizer_options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_training_has_eagers_bits(optimizer_options):
    def train(block):
        torch.manual_seed(0)
        layers = torch.nn.Linear(512, 512), torch.nn.LayerNorm(512), torch.nn.GELU(), torch.nn.Dropout()
        model = torch.nn.Sequential(*layers).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), **optimizer_options)
        with block as report:
            for _ in range(3):
                with torch.autocast("cuda"):
                    model(torch.randn(256, 512, device="cuda")).square().mean().backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
        return [(parameter.tolist(), parameter._version) for parameter in model.parameters()], report

    (expected, _), (actual, report) = train(contextlib.nullcontext()), train(npufuse.fusion())
    assert actual == expected
    assert report.launches == 0 and Refusal.DEVICE in {reason for _, reason in report.fallbacks}


def test_pending_host_values_reach_the_device_and_come_back():
    x = torch.randn(1 << 17)
    with npufuse.fusion(min_numel=0) as report:
        on_device = (x * 2).cuda() * (x[0] + 1) + (x - 1).pin_memory().to("cuda", non_blocking=True)
        back = on_device.cpu() + 3
        early = x + 5
        x_before = x.clone()
        x.copy_(on_device)
    expected = ((x_before * 2).cuda() * (x_before[0] + 1) + (x_before - 1).cuda()).cpu()
    assert report.launches >= 4
    assert torch.equal(back, expected + 3) and torch.equal(early, x_before + 5) and torch.equal(x, expected)


def test_a_cuda_graph_is_captured_and_replayed():
    x, graph = torch.ones(1 << 17, device="cuda"), torch.cuda.CUDAGraph()
    with npufuse.fusion(min_numel=0):
        with torch.cuda.graph(graph):
            y = x * 2 + 1
        x.fill_(3)
        graph.replay()
    assert y.unique().tolist() == [7]
