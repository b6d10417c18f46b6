"""Extreme programs work or fall back with a reason, and what npufuse keeps stays bounded."""

import gc
import sys
import weakref

import pytest
import torch

import npufuse
from npufuse import Flush, Refusal
from npufuse.frontend.mode import queue
from npufuse.lowering import signature
from npufuse.runtime import flush


def test_a_chain_of_100000_ops():
    x = torch.zeros(8)
    with npufuse.fusion(min_numel=0, poison=False) as report:
        for _ in range(50_000):
            x = (x + 3).sub_(2)
    assert x.tolist() == [50_000] * 8
    assert report.ops_fused == 100_000 and report.flushes[Flush.QUEUE_FULL] > 0 and report.compiles < 10


def test_thousands_of_writes_to_one_buffer():
    x = torch.zeros(5000, 4)
    with npufuse.fusion(min_numel=0) as report:
        for index, row in enumerate(x):
            row += index
    assert x[:, 3].tolist() == list(range(5000)) and report.ops_fused == 5000


def test_rank_above_eight(op_parity):
    x = torch.randn([2] * 11)
    op_parity(lambda x: x * 2 + 1, x, launches=1)
    op_parity(lambda x: x + x.permute(*reversed(range(11))), x, refusal=Refusal.RANK)


def test_hundreds_of_operands(op_parity):
    tensors = [torch.randn(8) for _ in range(300)]
    op_parity(lambda tensors: (sum(tensors), torch.cat(tensors), torch.stack(tensors)), tensors, exact=True)


def test_offsets_beyond_two_to_the_31(backend):
    """Only the pages that are touched take memory."""
    rows = torch.empty(2**31 + 64, dtype=torch.bfloat16).as_strided((2, 16), (2**31 + 16, 1), 8)
    rows.copy_(torch.arange(32).view(2, 16))
    with npufuse.fusion(backend=backend, min_numel=0) as report:
        rows.mul_(2)
        last = rows[1] + 1
    assert report.ops_fused == 2
    assert rows.flatten().tolist() == list(range(0, 64, 2)) and last.tolist() == list(range(33, 65, 2))


def test_freed_inputs_are_not_kept_without_limit():
    total, inputs, most = torch.zeros(1 << 20), [], 0
    with npufuse.fusion() as report:
        for _ in range(60):
            addend = torch.rand(1 << 20)
            inputs.append(weakref.ref(addend.untyped_storage()))
            total += addend
            most = max(most, sum(storage() is not None for storage in inputs))
    assert most * total.nbytes <= 2 * queue.MAX_ORPHANED_BYTES
    assert report.flushes[Flush.MEMORY] and 29 < total.mean() < 31
    assert sum(storage() is not None for storage in inputs) == 1


@pytest.mark.slow
def test_memory_is_flat_over_10000_new_shapes():
    step = npufuse.fusion(min_numel=0)(lambda x, rate: (x * rate + 1).sum(-1))
    blocks = []
    for size in range(2, 10_002):
        assert step(torch.ones(2, size), 1 / size)[0].item() == pytest.approx(size + 1)
        if size % 5000 == 0:
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert blocks[1] < blocks[0] * 1.002


def test_the_caches_evict(monkeypatch):
    monkeypatch.setattr(flush, "MAX_PLANS", 8)
    step = npufuse.fusion(min_numel=0)(lambda x: x + 1)
    for size in range(2, 40):
        assert step(torch.ones(size)).sum() == 2 * size
    assert len(flush.plans._plans) == 8
    assert signature.signature_of.cache_info().maxsize == signature.MAX_SIGNATURES
