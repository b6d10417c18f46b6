"""Ordering inside `fusion()`. A virtual stream runs only when it is waited for, so a missing wait shows."""

import threading

import pytest
import torch
from torch.npu import synchronize as synchronize_imported_early
from torch.testing import assert_close

import npufuse


def affine(x):
    return x * 2 + 1


@pytest.fixture
def host():
    return torch.randn(1000)


def test_a_flush_stays_behind_a_slow_copy(cann, host):
    for milliseconds in (0, 200):  # The first round builds the kernel, which would outlast the copy.
        source = (host + milliseconds).pin_memory()
        cann.set(copy_milliseconds=milliseconds)
        with npufuse.fusion(min_numel=0) as report:
            result = affine(source.to("npu", non_blocking=True))
        assert torch.equal(result.cpu(), affine(source)) and report.launches == 1


POINTS = {
    "synchronize": synchronize_imported_early,
    "accelerator synchronize": lambda: torch.accelerator.synchronize(),
    "stream synchronize": lambda: torch.npu.current_stream().synchronize(),
    "stream query": lambda: torch.npu.current_stream().query(),
    "event record": lambda: torch.npu.Event().record(),
    "wait for us": lambda: torch.npu.Stream().wait_stream(torch.npu.current_stream()),
    "set stream": lambda: torch.npu.set_stream(torch.npu.current_stream()),
    "set device": lambda: torch.npu.set_device(0),
    "hf32": lambda: setattr(torch.npu.matmul, "allow_hf32", False),
    "format cast": lambda: torch.ops.npu.npu_format_cast_(torch.empty(4, device="npu"), 2),
}


@pytest.mark.parametrize("point", POINTS)
def test_pending_calls_are_launched_first(host, point):
    x = host.npu()
    with npufuse.fusion(min_numel=0) as report:
        result = affine(x)
        assert report.launches == 0
        POINTS[point]()
        assert report.launches == 1
    assert torch.equal(result.cpu(), affine(host))


@pytest.mark.parametrize("kind", [torch.npu.Stream, lambda: torch.Stream("npu")], ids=["torch_npu", "unwrappable"])
def test_work_passes_from_stream_to_stream(host, kind):
    x, first, second = host.npu(), kind(), kind()
    select = torch.npu.stream if kind is torch.npu.Stream else lambda stream: stream
    with npufuse.fusion(min_numel=0) as report:
        with select(first):
            middle = affine(x)
        second.wait_stream(first)
        with select(second):
            result = affine(middle).cpu()
    assert torch.equal(result, affine(affine(host))) and report.launches == 2


def test_streams_that_nobody_orders_stay_independent(cann, host):
    x, side = host.npu(), torch.npu.Stream()
    waits = cann.calls("aclrtStreamWaitEvent")
    with npufuse.fusion(min_numel=0) as report:
        here = affine(x)
        with torch.npu.stream(side):
            there = affine(x)
    torch.npu.synchronize()
    assert torch.equal(here.cpu(), affine(host)) and torch.equal(there.cpu(), affine(host))
    assert (report.launches, cann.calls("aclrtStreamWaitEvent")) == (2, waits)


def test_an_external_stream_takes_launches(host, external_stream):
    x = host.npu()
    with torch.npu.stream(external_stream), npufuse.fusion(min_numel=0) as report:
        result = affine(x)
    torch.npu.synchronize()
    assert torch.equal(result.cpu(), affine(host)) and report.launches == 1


def test_work_passes_from_device_to_device(host):
    x = host.npu()
    with npufuse.fusion(min_numel=0) as report:
        result = affine(affine(x).to("npu:1"))
    assert torch.equal(result.cpu(), affine(affine(host))) and report.launches == 2


@pytest.mark.parametrize("flush_late", [False, True])
def test_backward_crosses_streams_on_its_own_thread(host, flush_late):
    """Autograd records its event when a node returns, which is before that node's kernel is launched."""
    x, seed, side, threads, seen = host.npu().requires_grad_(), torch.randn(1000), torch.npu.Stream(), [], []

    def hook(grad):
        threads.append(threading.current_thread())
        if flush_late:  # The launch then comes after the event for `shared`, with the side stream still current.
            npufuse.flush()

    with npufuse.fusion(min_numel=0) as report:
        shared, other = x * 2, host.npu().requires_grad_()
        shared.register_hook(lambda grad: seen.append(grad.cpu()))
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            earlier = other * 1
            earlier.register_hook(hook)
            result = shared * earlier
        torch.npu.current_stream().wait_stream(side)
        result.backward(seed.npu())
        assert_close(x.grad.cpu(), seed * host * 2)
        assert_close(other.grad.cpu(), seed * host * 2)
    assert_close(seen, [seed * host])
    assert threads != [threading.current_thread()] and report.launches >= 4
