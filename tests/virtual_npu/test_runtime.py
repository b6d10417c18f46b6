"""Building, loading and launching, without capture."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch_npu
from virtual_npu.samples import bound_scale, row_sum, scale

from npufuse.backends import cache
from npufuse.backends.ascend.device import open_device, runtime
from npufuse.backends.base import BuildError

SIZE = 1001


def test_a_launch_stays_behind_a_copy_in_the_task_queue(cann, monkeypatch):
    run = bound_scale(open_device(0), SIZE)

    def after_a_slow_copy():
        host, x = torch.randn(SIZE).pin_memory(), torch.zeros(SIZE).npu()
        cann.set(copy_milliseconds=300)
        x.copy_(host, non_blocking=True)
        out = run(x, x, 2.0)
        cann.reset()
        return torch.equal(out.cpu(), host * 2 + host)

    assert after_a_slow_copy()
    monkeypatch.setattr(runtime, "drained_stream", torch_npu._C._npu_getCurrentRawStreamNoWait)
    assert not after_a_slow_copy()  # So the wait is what keeps the order.


def test_each_device_loads_its_own_copy_and_has_its_own_cores(cann, empty_cache):
    runtime._loaded.cache_clear()
    loads = cann.calls("aclrtBinaryLoadFromData")
    for index, cores in enumerate((40, 48)):
        device, x = open_device(index), torch.randn(SIZE)
        run, there = bound_scale(device, SIZE), x.to(f"npu:{index}")
        with device.using(device.current_stream()):
            out = run(there, there, 0.5)
        assert torch.npu.current_device() == 0
        assert torch.equal(out.cpu(), x * 0.5 + x)
        assert device.backend.runtime.vector_cores == cores
    assert cache.usage().entries == 1
    assert cann.calls("aclrtBinaryLoadFromData") == loads + 2


def test_a_kernel_is_loaded_once(cann):
    open_device(0).backend.build(scale())
    loads = cann.calls("aclrtBinaryLoadFromData")
    assert not open_device(0).backend.build(scale()).compiled
    assert cann.calls("aclrtBinaryLoadFromData") == loads


def test_new_threads_build_at_once_for_a_device_that_is_not_current(empty_cache):
    with ThreadPoolExecutor(2) as pool:
        programs = list(pool.map(open_device(1).backend.build, (scale(), row_sum())))
    assert [program.compiled for program in programs] == [True, True]


def test_a_build_on_another_thread_leaves_a_graph_capture_alone(cann, reopen):
    runtime._loaded.cache_clear()
    backend, graph = open_device(0).backend, torch.npu.NPUGraph()
    with torch.npu.graph(graph), ThreadPoolExecutor(1) as pool:
        assert pool.submit(backend.build, scale()).result()


def test_using_restores_the_stream_after_an_error():
    device, side = open_device(0), torch.npu.Stream()
    with torch.npu.stream(side):
        key = device.current_stream()
    assert key != device.current_stream()
    with pytest.raises(KeyError), device.using(key):
        assert torch.npu.current_stream() == side
        raise KeyError
    assert torch.npu.current_stream() == torch.npu.default_stream()


def test_a_failed_launch_raises_with_the_vendors_message(cann):
    run, x = bound_scale(open_device(0), SIZE), torch.randn(SIZE).npu()
    cann.set(failing="aclrtLaunchKernelWithHostArgs")
    with pytest.raises(RuntimeError, match=r"aclrtLaunchKernelWithHostArgs failed with code 507000: EE9999"):
        run(x, x, 1.0)


@pytest.mark.parametrize(
    "function", ["aclrtBinaryLoadFromData", "aclrtBinaryGetFunction", "aclmdlRICaptureThreadExchangeMode"]
)
def test_an_error_in_loading_is_a_build_error(cann, function):
    backend = open_device(0).backend
    backend.build(scale())
    runtime._loaded.cache_clear()
    cann.set(failing=function)
    with pytest.raises(BuildError, match=f"could not be loaded.*EE9999: injected into {function}"):
        backend.build(scale())
    assert torch.npu.current_stream() == torch.npu.default_stream()
