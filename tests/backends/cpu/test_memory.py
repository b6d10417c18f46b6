"""The pool that gives large results memory that is already mapped."""

import ctypes
import io
import os
import random
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from backends.kernels import softmax
from hazards.harness import restart

import npufuse
from npufuse.backends.cpu.backend import CpuBackend

MIB = 1 << 20
LARGE = 9 * MIB  # In floats. The C library maps this much afresh every time.


@pytest.fixture
def pool():
    """A pool of its own, in a process whose heap has no free memory that is mapped."""
    backend = CpuBackend()
    backend.build(softmax("kr", "s1"))
    ctypes.CDLL(None).malloc_trim(0)
    return backend.runtime.pool


def adopted(pool, nbytes):
    tensor = torch.empty(nbytes, dtype=torch.uint8)
    pool.adopt(tensor.untyped_storage())
    return tensor


def test_a_repeated_result_takes_no_page_faults(pool):
    adopted(pool, 4 * LARGE).fill_(1)
    tensor = adopted(pool, 4 * LARGE)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    tensor.fill_(2)
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 9


def test_memory_that_is_mapped_or_pooled_already_stays_where_it_is(pool):
    for tensor in (torch.ones(MIB), adopted(pool, 4 * LARGE)):
        address = tensor.data_ptr()
        pool.adopt(tensor.untyped_storage())
        assert tensor.data_ptr() == address


def test_idle_memory_does_not_raise_the_peak(pool):
    results = [adopted(pool, 4 * LARGE).fill_(1) for _ in range(2)]
    results.pop()
    assert pool.idle_bytes() >= 4 * LARGE
    others = torch.ones(3 * LARGE)  # PyTorch's own, and more than the pool ever held.
    results.append(adopted(pool, 4 * LARGE + 4 * MIB))  # It does not fit in what is idle.
    assert pool.idle_bytes() <= 4 * MIB and others.numel()


def test_a_paused_pool_keeps_nothing_until_it_is_used_again(pool):
    results = [adopted(pool, 4 * LARGE).fill_(1) for _ in range(2)]
    results.pop()
    pool.pause()
    results.pop()
    assert pool.idle_bytes() == 0
    adopted(pool, 4 * LARGE).fill_(1)
    assert pool.idle_bytes() >= 4 * LARGE


def test_blocks_never_overlap_and_little_stays_idle(pool):
    def churn(seed):
        rng, held = random.Random(seed), {}
        for turn in range(150):
            tensor, mark = held.pop(slot := rng.randrange(12), (None, None))
            assert tensor is None or tensor[:: 1 << 17].eq(mark).all()
            tensor = adopted(pool, rng.choice((MIB // 4, MIB, 40 * MIB)) + rng.randrange(MIB))
            tensor[:: 1 << 17] = mark = (seed + 2 * turn) % 256
            held[slot] = tensor, mark

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(churn, range(2)))
    assert 0 < pool.idle_bytes() <= 44 * MIB + 2 * 13 * 41 * MIB // 5


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_a_pool_of_its_own(pool):
    kept = adopted(pool, 4 * LARGE)
    kept[:9] = 1
    if (child := os.fork()) == 0:
        address = kept.data_ptr()
        del kept
        reused = adopted(pool, 4 * LARGE)
        reused[:9] = 2
        os._exit(not (address % resource.getpagesize() == reused.data_ptr() % resource.getpagesize() == 0))
    assert os.waitpid(child, 0)[1] == 0
    assert kept[:9].tolist() == [1] * 9


def test_a_pooled_result_is_an_ordinary_tensor(pool, monkeypatch):
    restart()
    monkeypatch.delenv("NPUFUSE_POISON")  # It would map the memory.
    x = torch.arange(LARGE, dtype=torch.float32)
    with npufuse.fusion(min_numel=0) as report:
        results = [x * 2 + k for k in range(3)]
    assert report.launches
    assert results[0].data_ptr() % resource.getpagesize() == 0  # The C library's are not aligned so.
    assert torch.equal(results[0].resize_(LARGE + 5)[:LARGE], x * 2)
    assert torch.equal(results[1].share_memory_(), x * 2 + 1)
    torch.save(results[2], file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), x * 2 + 2)
