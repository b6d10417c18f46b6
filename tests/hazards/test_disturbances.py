"""Blocks under other threads, interrupts and failures: a value is eager's, or reading it raises."""

import contextlib
import gc
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

import pytest
import torch
import torch.nn.functional as F
from hazards.harness import SIZE, as_eager, block, pending, run_python, sample
from ops.interpreted import interpreted
from torch.utils.data import DataLoader

import npufuse
from npufuse.runtime.memory import Memory
from npufuse.torch_private import mode_count

pytestmark = pytest.mark.once

# Each takes two tensors, may write the first, and returns a result.
STEPS = [
    lambda x, y: (x * 2 + y).clamp(-9, 9),
    lambda x, y: x.neg_(),
    lambda x, y: x[::2].copy_(y[1::2] - 1),
    lambda x, y: x.clamp_(-9, 9).cumsum(0),
    lambda x, y: (x - y).flip(0),
    lambda x, y: x.fill_(y[3].item()),
]


class Injected(Exception):
    pass


def run_program(seed, opened, hand_over):
    """Returns each step's result, as far as an interrupt or a failure let it get."""
    choose, results = random.Random(seed), []
    tensors = [torch.arange(float(SIZE)) % size for size in (5, 7, 11)]
    with contextlib.suppress(KeyboardInterrupt, Injected, RuntimeError), opened():
        for _ in range(12):
            step, operands = choose.choice(STEPS), choose.sample(tensors, 2)
            result = hand_over(step, *operands) if choose.random() < 0.2 else step(*operands)
            results.append(result.clone())
            if result.shape == (SIZE,) and not any(result is each for each in tensors):
                tensors[choose.randrange(3)] = result
    return results


@contextlib.contextmanager
def interrupted_at(count):
    """Ctrl-C arrives at one of the points where Python would notice it."""

    def profile(frame, event, _):
        nonlocal count
        if event in ("call", "c_return") and frame.f_globals.get("__name__", "").startswith("npufuse"):
            count -= 1
            if not count:
                signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, previous)


def test_generated_programs_under_threads_interrupts_and_failures(monkeypatch, request):
    provide, failing, counts = Memory.provide, random.Random(0), {"right": 0, "raised": 0, "launches": 0}

    def provide_or_fail(*args):
        if failing.random() < 0.02:
            raise Injected("no memory")
        return provide(*args)

    def check(seed, is_main):
        @contextlib.contextmanager
        def opened():
            with block() as report:
                yield
            counts["launches"] += report.launches

        expected = run_program(seed, contextlib.nullcontext, lambda step, *args: step(*args))
        with interrupted_at(random.Random(seed).randrange(1, 2500)) if is_main else contextlib.nullcontext():
            actual = run_program(seed, block if is_main else opened, lambda *work: helper.submit(*work).result())
        assert mode_count() == 0
        for ours, theirs in zip(actual, expected, strict=False):
            try:
                assert ours.tolist() == theirs.tolist(), seed
                counts["right"] += 1
            except RuntimeError as error:
                assert "no memory" in str(error)
                counts["raised"] += 1

    monkeypatch.setattr(Memory, "provide", provide_or_fail)
    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-4)
    with interpreted(), ThreadPoolExecutor(2) as others, ThreadPoolExecutor(2) as helper:
        elsewhere = [others.submit(check, seed, False) for seed in range(100, 160)]
        for seed in range(60):
            check(seed, True)
        for each in elsewhere:
            each.result()
    npufuse.flush()
    assert counts["right"] > 500 and counts["raised"] and counts["launches"]


def test_ctrl_c_at_each_point_of_a_blocks_life():
    x, fusion = sample(), block()
    with fusion:
        expected = x * 2 + 1
    for count in range(1, 330):
        results = []
        with contextlib.suppress(KeyboardInterrupt), interrupted_at(count), fusion:
            results.append(x * 2 + 1)
        assert mode_count() == 0 and "tolist" not in vars(torch.Tensor), count
        assert all(torch.equal(each, expected) for each in results), count
    with fusion as report:
        assert pending().isfinite().all()
    assert report.launches


def test_block_ends_while_another_thread_flushes():
    go, x = SimpleQueue(), sample()
    other = threading.Thread(target=lambda: (go.get(), npufuse.flush()))
    other.start()
    with block() as report:
        result = (x * 3 - 1).abs()
        go.put(None)
    assert torch.equal(result, (x * 3 - 1).abs())
    other.join()
    assert report.launches == 1


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        with block():
            return torch.ones(SIZE) * index + 1


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader")
def test_blocks_in_a_data_loaders_workers():
    assert [batch[0, -1].item() for batch in DataLoader(Samples(), num_workers=2)] == list(range(1, 201))


@as_eager
def test_generator_that_restores_an_old_dispatch_state():
    def tokens():
        with torch.inference_mode():
            yield

    next(stream := tokens())
    with block():
        result = pending()
        list(stream)
        return result.sum().item()


def test_recursion_limit_near_the_end_of_a_block():
    x, results = sample(), []

    def descend(depth):
        if depth:
            return descend(depth - 1)
        with block():
            results.append(x * 2 + 1)

    descend(0)
    for depth in range(sys.getrecursionlimit() - 150, sys.getrecursionlimit()):
        with contextlib.suppress(RecursionError):
            descend(depth)
        assert mode_count() == 0
    assert len(results) > 20 and all(torch.equal(each, x * 2 + 1) for each in results)


def test_finalizers_and_signal_handlers_may_use_pending_tensors(request):
    class Cycle:
        def __init__(self):
            self.me = self

        def __del__(self):
            disturb()

    def disturb(*_):
        if pairs:
            source, result = pairs.pop()
            source.zero_()
            seen.append(result.sum().item())

    pairs, seen, thresholds = [], [], gc.get_threshold()
    previous = signal.signal(signal.SIGVTALRM, disturb)
    request.addfinalizer(lambda: (gc.set_threshold(*thresholds), signal.signal(signal.SIGVTALRM, previous)))
    request.addfinalizer(lambda: signal.setitimer(signal.ITIMER_VIRTUAL, 0))
    signal.setitimer(signal.ITIMER_VIRTUAL, 1e-3, 1e-3)
    with block() as report:
        for turn in range(300):
            gc.set_threshold(1 + turn % 40, 1000)
            pairs.append((x := torch.ones(SIZE), x * 2 + 1))
            Cycle()
            assert (torch.ones(SIZE) * 2 + 1).view(2, -1).cumsum(1)[0, 0] == 3
    assert len(seen) > 100 and set(seen) == {3 * SIZE} and report.launches


def test_result_of_a_failed_flush_raises_whenever_it_is_read(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("the cause")

    x = sample()
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError), block():
        patch.setattr(Memory, "provide", fail)
        result = x * 2 + 1
    for where in (contextlib.nullcontext, block):
        for read in (torch.Tensor.tolist, torch.sum, lambda t: t * 2 + 1, lambda t: x.clone().add_(t), str):
            with pytest.raises(RuntimeError, match="the cause"), where():
                read(result)


@as_eager
def test_linear_on_a_strided_batch_keeps_eagers_dtype():
    x = pending(4, 6, 8).bfloat16().transpose(0, 1)
    return F.linear(x, sample(5, 8).bfloat16(), sample(5)), pending()


def test_nothing_is_deferred_where_the_guard_fails_its_test():
    script = (
        "import torch, npufuse\n"
        "from npufuse.frontend.mode import guard\n"
        "from npufuse.cli import doctor\n"
        "guard._works = lambda *_: False\n"
        "for _ in range(2):\n"
        "    with npufuse.fusion(min_numel=0) as report:\n"
        "        y = torch.ones(3) * 2 + 1\n"
        "    print(y.tolist(), report.launches, [reason.name for _, reason in report.stepped_aside])\n"
        "print(doctor.main(False))\n"
    )
    result = run_python("-c", script)
    assert result.stdout.splitlines()[:2] == ["[3.0, 3.0, 3.0] 0 ['UNGUARDED']"] * 2
    assert "MISSING storage guard" in result.stdout and result.stdout.endswith("1\n")
    assert result.stderr.count("no storage guard") == 1
