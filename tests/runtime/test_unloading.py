"""A process that keeps meeting new graphs keeps a bounded number of kernels loaded."""

import gc
from functools import lru_cache
from pathlib import Path

import torch
from hazards.harness import block, sample

from npufuse.runtime import builds, flush, plan


def loaded_libraries():
    gc.collect()
    return {line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if "npufuse-kernel" in line}


def test_a_kernel_is_unloaded_once_no_cache_holds_it(monkeypatch):
    def run(length):
        with block() as report:
            result = chain(x, length)
        assert report.launches == 1 and torch.equal(result, chain(x, length))

    def chain(x, length):
        for _ in range(length):
            x = x.neg() + 1
        return x

    monkeypatch.setattr(flush, "MAX_PLANS", 2)
    monkeypatch.setattr(builds, "start", lru_cache(2)(builds.Build))
    monkeypatch.setattr(plan, "_bind", lru_cache(2)(plan._bind.__wrapped__))
    flush.plans.clear()
    x = sample()
    run(1)
    before = loaded_libraries()
    for length in (*range(2, 8), 1):
        run(length)
    assert len(loaded_libraries() - before) == 2
