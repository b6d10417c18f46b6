"""A step that fails loses its stores and what depends on them. All else is computed, and nothing is tried twice."""

import shutil
import sys
from unittest import mock

import pytest
import torch
from hazards.harness import SIZE, block, restart, sample

import npufuse
from npufuse import Refusal
from npufuse.backends.base import ShortageError
from npufuse.backends.cpu.backend import CpuBackend, CpuProgram
from npufuse.backends.devices import Host
from npufuse.runtime import flush, gemm
from npufuse.runtime.memory import Memory


@pytest.fixture(autouse=True)
def as_a_new_process():
    restart()
    yield
    restart()


def is_lost(tensor):
    try:
        tensor.tolist()
    except RuntimeError as error:
        assert "could not compute" in str(error)
        return True
    return False


def program(x, weight, updated):
    """The product's operand is a temporary that must be stored. The first two results do not depend on it."""
    product = (x * 2 + 1).view(-1, 8) @ weight
    return x + x, updated.mul_(2), product, product + 1


def operands():
    torch.manual_seed(0)
    return sample(SIZE), sample(8, 8), sample(SIZE + 5)


def flushed(error, **options):
    given = operands()
    with block(**options):
        results = program(*given)
        with pytest.raises(error):
            npufuse.flush()
    return results


@pytest.mark.parametrize("way", ["fused", "verified", "eager"])
def test_failed_allocation_spares_unrelated_results(way, monkeypatch):
    def provide(memory, slot, nbytes, provide=Memory.provide):
        if slot not in memory.storages:
            raise torch.OutOfMemoryError
        return provide(memory, slot, nbytes)

    monkeypatch.setattr(Memory, "provide", provide)
    if way == "eager":
        monkeypatch.setattr(CpuBackend, "build", mock.Mock(side_effect=ShortageError("no memory")))
    results = flushed(torch.OutOfMemoryError, verify=way == "verified")
    assert list(map(is_lost, results)) == [False, False, True, True]
    torch.testing.assert_close(results[:2], program(*operands())[:2])


def test_vendor_op_that_fails_is_not_tried_again(monkeypatch):
    monkeypatch.setattr(gemm, "multiply", multiply := mock.Mock(side_effect=RuntimeError("the device failed")))
    results = flushed(RuntimeError)
    assert (list(map(is_lost, results)), multiply.call_count) == ([False, False, True, True], 1)
    torch.testing.assert_close(results[:2], program(*operands())[:2])


@pytest.mark.parametrize(("error", "spared"), [(RuntimeError, 0), (torch.OutOfMemoryError, 2)])
def test_a_queued_devices_error_loses_the_whole_flush_unless_it_is_a_lack_of_memory(monkeypatch, error, spared):
    """Such a device reports a failure at some later call, and has dropped the ops in between."""
    monkeypatch.setattr(Host, "has_streams", True)
    monkeypatch.setattr(gemm, "multiply", mock.Mock(side_effect=error))
    assert list(map(is_lost, flushed(error))) == [False] * spared + [True] * (4 - spared)


def test_launch_that_fails_loses_its_stores(monkeypatch):
    monkeypatch.setattr(CpuProgram, "bind", lambda *_: mock.Mock(side_effect=OSError("no launch")))
    x, y = torch.ones(SIZE), torch.ones(SIZE + 5)
    with pytest.raises(OSError, match="no launch"), block():
        result = x * 2 + 1
        y.mul_(3)
    assert list(map(is_lost, (x, y, result))) == [False, True, True]


def test_failed_planning_runs_the_calls_eagerly(monkeypatch, caplog):
    monkeypatch.setattr(flush, "schedule_calls", mock.Mock(side_effect=MemoryError))
    given = operands()
    with block(poison=False) as report:
        actual = program(*given)
    torch.testing.assert_close(actual, program(*operands()))
    assert {reason for _, reason in report.fallbacks} == {Refusal.PLAN_FAILED}
    assert "could not plan" in caplog.text
    torch.testing.assert_close(flushed(MemoryError, poison=True), program(*operands()))


def test_other_error_of_a_build_is_passed_on_and_the_build_is_tried_again(monkeypatch):
    def build(backend, kernel, build=CpuBackend.build):
        if errors:
            raise errors.pop()
        return build(backend, kernel)

    errors = [RuntimeError("the device failed")]
    monkeypatch.setattr(CpuBackend, "build", build)
    torch.testing.assert_close(flushed(RuntimeError), program(*operands()))
    given = operands()
    with block() as report:
        actual = program(*given)
    torch.testing.assert_close(actual, program(*operands()))
    assert report.launches


def step(x):
    with block() as report:
        result = x * 2 + 1
    assert torch.equal(result, x * 2 + 1)
    return report.launches


def test_lasting_shortage_is_tried_ever_less_often(monkeypatch):
    monkeypatch.setattr(CpuBackend, "build", build := mock.Mock(side_effect=ShortageError("no memory")))
    assert not any(step(sample()) for _ in range(30))
    assert 4 <= build.call_count <= 6


@pytest.mark.parametrize("body", ["echo 'virtual memory exhausted'; exit 1", "kill -9 $$"])
def test_compiler_that_ran_out_of_memory_is_tried_again(fake_cc, tmp_path, monkeypatch, caplog, body):
    monkeypatch.setenv("NPUFUSE_CACHE_DIR", str(tmp_path / "cache"))
    fake_cc(f'if mkdir "{tmp_path}/failed" 2>/dev/null; then {body}; fi; cc "$@"')
    assert [step(sample()), step(sample())] == [0, 1]
    assert "memory" in caplog.text and "working compiler" not in caplog.text


def test_kernel_that_could_not_be_mapped_is_loaded_later(monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr("ctypes.CDLL", mock.Mock(side_effect=OSError("failed to map segment from shared object")))
        assert not step(sample())
    assert step(sample()) and "compiler" not in caplog.text


def test_cache_may_be_overwritten_while_its_kernels_are_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("NPUFUSE_CACHE_DIR", str(cache := tmp_path / "cache"))
    assert step(sample())
    shutil.copytree(shutil.copytree(cache, tmp_path / "copy"), cache, dirs_exist_ok=True)
    for path in cache.iterdir():
        path.write_bytes(b"")
    assert step(sample())


def test_flush_near_the_recursion_limit_either_waits_or_computes_everything(monkeypatch):
    """`prepare` raises, and changes nothing, wherever `run` would run out of stack."""
    outcomes, prepare, run = [], flush.prepare, flush.run

    def with_room(room, action, *arguments):
        limit, frame, depth = sys.getrecursionlimit(), sys._getframe(), 0
        while frame := frame.f_back:
            depth += 1
        while True:  # C calls count too, so the true depth is found by trial.
            try:
                sys.setrecursionlimit(depth := depth + 1)
                break
            except RecursionError:
                pass
        sys.setrecursionlimit(depth + room)
        try:
            return action(*arguments)
        finally:
            sys.setrecursionlimit(limit)

    def run_with_least_room(batch, *reason):
        for room in range(4, 100):
            try:
                with_room(room, prepare, batch)
                break
            except RecursionError:
                pass
        outcomes.append((room, with_room(room, run, batch, *reason)))
        return outcomes[-1][1]

    monkeypatch.setattr(flush, "run", run_with_least_room)
    for has_kernels in (True, False):
        if not has_kernels:
            restart()
            monkeypatch.setattr(CpuBackend, "build", mock.Mock(side_effect=ShortageError("no memory")))
        given = operands()
        with block():
            actual = program(*given)
        torch.testing.assert_close(actual, program(*operands()))
    assert all(room > 4 and not outcome.error for room, outcome in outcomes)
