"""Building, loading and launching, without capture."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from virtual_npu.samples import bound_scale, row_sum, scale

from npufuse.backends import cache
from npufuse.backends.ascend.device import open_device
from npufuse.backends.base import BuildError, ShortageError

SIZE = 1001


def test_a_launch_joins_the_task_queue_behind_a_copy_and_does_not_wait(cann):
    run, host, x = bound_scale(open_device(0), SIZE), torch.randn(SIZE).pin_memory(), torch.zeros(SIZE).npu()
    run(x, x, 1.0).cpu()
    copies = cann.calls("aclrtMemcpyAsync")
    cann.set(copy_milliseconds=500)
    x.copy_(host, non_blocking=True)
    results = [run(x, x, factor) for factor in (2.0, 3.0)]
    assert cann.calls("aclrtMemcpyAsync") == copies
    assert torch.equal(torch.stack([result.cpu() for result in results]), torch.stack([host * 2, host * 3]) + host)


def test_each_device_loads_its_own_copy_and_has_its_own_cores(cann, empty_cache):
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


def unloads_at_the_next_load(cann):
    gc.collect()
    before = cann.calls("aclrtBinaryUnLoad")
    program = open_device(0).backend.build(scale())
    return cann.calls("aclrtBinaryUnLoad") - before, program


@pytest.mark.parametrize("held_by", ["the task queue", "its stream"])
def test_a_dropped_kernel_is_unloaded_once_it_has_run(cann, held_by):
    host, x, side = torch.randn(SIZE).pin_memory(), torch.zeros(SIZE).npu(), torch.npu.Stream()
    run, _kept = bound_scale(open_device(0), SIZE), unloads_at_the_next_load(cann)
    gc.freeze()  # Or a collection would outlast the copy.
    cann.set(**{"copy_milliseconds": 1000} if held_by == "the task queue" else {"streams": "stay busy"})
    with torch.npu.stream(side):
        out = run(x.copy_(host, non_blocking=True), x, 2.0)
    del run
    early = unloads_at_the_next_load(cann)
    side.synchronize()
    late = unloads_at_the_next_load(cann)
    gc.unfreeze()
    assert (early[0], late[0]) == (0, 1)
    assert torch.equal(out.cpu(), host * 2 + host)


def test_a_kernel_in_a_graph_stays_loaded(cann):
    host, graph = torch.randn(SIZE), torch.npu.NPUGraph()
    x, run, _kept = host.npu(), bound_scale(open_device(0), SIZE), unloads_at_the_next_load(cann)
    with torch.npu.graph(graph):
        out = run(x, x, 2.0)
    del run
    assert unloads_at_the_next_load(cann)[0] == 0
    graph.replay()
    assert torch.equal(out.cpu(), host * 2 + host)


def test_new_threads_build_at_once_for_a_device_that_is_not_current(empty_cache):
    with ThreadPoolExecutor(2) as pool:
        programs = list(pool.map(open_device(1).backend.build, (scale(), row_sum())))
    assert [program.compiled for program in programs] == [True, True]


def test_a_build_on_another_thread_leaves_a_graph_capture_alone(cann, reopen):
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
    # This kind of stream has no task queue, which a failure would end for good.
    with torch.npu.stream(torch.npu.SyncLaunchStream()), pytest.raises(RuntimeError, match=r"(?s)507000.*EE9999"):
        run(x, x, 1.0)


@pytest.mark.parametrize(
    "function", ["aclrtBinaryLoadFromData", "aclrtBinaryGetFunction", "aclmdlRICaptureThreadExchangeMode"]
)
def test_an_error_in_loading_is_a_build_error(cann, function):
    backend = open_device(0).backend
    backend.build(scale())
    cann.set(failing=function)
    with pytest.raises(BuildError, match=f"could not be loaded.*EE9999: injected into {function}"):
        backend.build(scale())
    assert torch.npu.current_stream() == torch.npu.default_stream()


def test_a_lack_of_memory_in_loading_may_pass(cann):
    backend = open_device(0).backend
    backend.build(scale())
    cann.set(failing="aclrtBinaryLoadFromData", error_code=207001)
    with pytest.raises(ShortageError):
        backend.build(scale())
