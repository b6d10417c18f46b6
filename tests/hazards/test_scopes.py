"""Nesting, tasks, the decorator, exceptions and signals."""

import asyncio
import contextlib
import copy
import gc
import inspect
import signal
import sys
import weakref

import pytest
import torch
from hazards.harness import SIZE, block, pending, sample

import npufuse
from npufuse.frontend.mode.patches import _Patch
from npufuse.frontend.mode.queue import queue
from npufuse.runtime.plan import Plan
from npufuse.torch_private import mode_count


def is_filled(tensor):
    """It looks past the guards and the mode."""
    return all(number == number for number in torch._C.TensorBase.tolist(tensor))


@pytest.mark.once
def test_nested_block_sees_pending_results_and_adds_to_the_outer_report():
    x = sample()
    with block() as outer:
        first = x * 2 + 1
        with block(disable_ops="add") as inner:
            second = first * 2 + 1
            assert mode_count() == 1
        third = second * 2 + 1
    assert torch.equal(third, x * 8 + 7)
    assert (inner.ops_fused, outer.ops_fused, outer.ops_eager) == (1, 5, 1)


def test_interleaved_tasks_may_leave_in_any_order():
    async def task(turns):
        x = sample()
        with block() as report:
            result = x * 2 + 1
            for _ in range(turns):
                await asyncio.sleep(0)
        assert is_filled(result)
        assert torch.equal(result, x * 2 + 1)
        return report.launches

    async def main():
        return await asyncio.gather(task(1), task(3), task(2))

    assert all(asyncio.run(main()))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, SystemExit])
def test_exception_keeps_earlier_updates(error):
    x = torch.ones(SIZE)
    with pytest.raises(error), block() as report:
        x.mul_(2).add_(1)
        raise error
    assert (x.tolist(), report.launches) == ([3] * SIZE, 1)


def test_block_ends_even_if_its_flush_raises(monkeypatch):
    monkeypatch.setattr(Plan, "run", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError), block():
        kept = pending()
    assert (mode_count(), kept.shape) == (0, sample().shape)


@contextlib.contextmanager
def at_point(count, action):
    """Python runs signal handlers as a function starts and after a call. This runs `action` at one such point."""
    remaining = [count]

    def profile(frame, event, _):
        if event in ("call", "c_return") and frame.f_globals.get("__name__", "").startswith("npufuse"):
            remaining[0] -= 1
            if remaining[0] == 0:
                action()

    previous = sys.getprofile()
    sys.setprofile(profile)
    try:
        yield remaining
    finally:
        sys.setprofile(previous)


def disturbed(action, program):
    """Runs the program again and again, and each time disturbs it one point later."""
    program(contextlib.nullcontext())
    for count in range(1, sys.maxsize):
        watcher = at_point(count, action)
        remaining = program(watcher)
        if remaining[0] > 0:
            return count


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "preemption"])
@pytest.mark.once
def test_signal_at_any_point_loses_no_finished_call(number):
    fusion = block()

    def program(watcher):
        x, done = torch.ones(SIZE), []
        with contextlib.suppress(KeyboardInterrupt), fusion, contextlib.ExitStack() as stack:
            done.append(torch.ones(SIZE + 5) * 3)
            remaining = stack.enter_context(watcher)
            done.append(x * 2)
            done.append(x.add_(1))
            npufuse.flush()
        assert [tensor.tolist() for tensor in done] == [[3] * (SIZE + 5), [2] * SIZE, [2] * SIZE][: len(done)]
        assert (queue.buffers, queue.graph.calls) == ({}, {})
        return remaining

    previous = {each: signal.signal(each, signal.default_int_handler) for each in {number, signal.SIGINT}}
    try:
        assert disturbed(lambda: signal.raise_signal(number), program) > 50
        for each in previous:
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(each)
    finally:
        for each, handler in previous.items():
            signal.signal(each, handler)


def test_ctrl_c_while_the_guards_go_in_or_come_out(monkeypatch, request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    for step in ("apply", "revert"):
        original = getattr(_Patch, step)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(_Patch, step, lambda found, go=original: (signal.raise_signal(signal.SIGINT), go(found)))
            with block():
                pass
        assert (mode_count(), "tolist" in vars(torch.Tensor)) == (0, False)


@pytest.mark.once
def test_finalizer_that_flushes_at_any_point_leaves_nothing_stale():
    def program(watcher):
        x = torch.ones(SIZE)
        with block():
            earlier = torch.ones(SIZE + 5) * 3
            with watcher as remaining:
                result = x * 2
                x.add_(1)
                assert (result.tolist(), x.tolist(), earlier.tolist()) == ([2] * SIZE, [2] * SIZE, [3] * (SIZE + 5))
        return remaining

    assert disturbed(npufuse.flush, program) > 50


def test_decorated_method_and_recursion():
    class Doubler:
        @block()
        def apply(self, x, times):
            """Doubles and adds one."""
            return self.apply(x * 2 + 1, times - 1) if times else x

    x = sample()
    assert torch.equal(Doubler().apply(x, times=3), x * 8 + 7)
    assert Doubler().apply.report.ops_fused == 6
    assert (Doubler.apply.__doc__, str(inspect.signature(Doubler().apply))) == ("Doubles and adds one.", "(x, times)")


def test_a_copy_of_a_model_with_a_decorated_forward_uses_its_own_weights():
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()), torch.ones(SIZE, 4)
    model.forward = block()(model.forward)
    twin = copy.deepcopy(model)
    torch.nn.init.zeros_(twin[0].weight)
    torch.nn.init.ones_(twin[0].bias)
    assert torch.equal(twin(x), torch.ones(SIZE, 4)) and twin.forward.report.launches


@pytest.mark.parametrize("scheduler_first", [False, True])
@pytest.mark.once
def test_a_step_decorated_in_place_works_with_a_scheduler(scheduler_first):
    weight = torch.nn.Parameter(torch.ones(SIZE))
    weight.grad = torch.ones(SIZE)
    optimizer = torch.optim.SGD([weight], lr=1)
    scheduler = scheduler_first and torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    optimizer.step = block()(optimizer.step)
    scheduler = scheduler or torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(2):
        optimizer.step()
        scheduler.step()
    assert weight.tolist() == [-0.5] * SIZE and optimizer.step.report.launches == 2


def test_decorated_function_may_have_any_keyword():
    fused, x = block()(lambda function, self: function * 2 + self), sample()
    assert torch.equal(fused(function=x, self=1), x * 2 + 1)
    assert fused.report.launches == 1


def test_generator_is_fused_only_while_it_runs():
    @block()
    def steps(x):
        try:
            sent = yield x * 2 + 1
            yield sent * 2 + 1
        except ValueError:
            yield x * 2 + 1
        return x * 2 + 1

    x = sample()
    generator = steps(x)
    for resume in (lambda: next(generator), lambda: generator.send(x), lambda: generator.throw(ValueError())):
        result = resume()
        assert (mode_count(), is_filled(result)) == (0, True)
        watcher = weakref.ref(result)
        del result
        assert watcher() is None
    with pytest.raises(StopIteration) as stop:
        next(generator)
    assert torch.equal(stop.value.value, x * 2 + 1)
    assert inspect.isgeneratorfunction(steps)
    assert steps.report.launches == 4


def test_abandoned_generator_cleans_up_in_a_block():
    @block()
    def steps(x):
        try:
            yield
        finally:
            x.mul_(2).add_(1)

    x = torch.ones(SIZE)
    next(steps(x))
    assert (x.tolist(), steps.report.launches) == ([3] * SIZE, 1)


@pytest.mark.once
def test_coroutine_is_fused_only_while_it_runs():
    @block()
    async def compute(x, pause):
        first = x * 2 + 1
        try:
            await asyncio.sleep(pause)
        finally:
            x.mul_(2).add_(1)
        return first

    async def main():
        finishing, hanging = (asyncio.create_task(compute(x, pause)) for x, pause in zip(xs, (0, 1e9), strict=True))
        await asyncio.sleep(0)
        assert mode_count() == 0
        hanging.cancel()
        return await asyncio.gather(finishing, hanging, return_exceptions=True)

    xs = torch.ones(SIZE), torch.ones(SIZE)
    first, cancelled = asyncio.run(main())
    assert [tensor.tolist() for tensor in (first, *xs)] == [[3] * SIZE] * 3
    assert isinstance(cancelled, asyncio.CancelledError)
    assert inspect.iscoroutinefunction(compute)
    assert compute.report.launches == 4


@pytest.mark.parametrize("ending", ["exhausted", "closed", "dropped", "left to the loop"])
@pytest.mark.once
def test_async_generator_is_fused_only_while_it_runs(ending, caplog):
    @block()
    async def stream(x):
        try:
            sent = yield x * 2 + 1
            await asyncio.sleep(0)
            yield sent * 2 + 1
        except ValueError:
            yield x * 2 + 1
        finally:
            await asyncio.sleep(0)
            x.mul_(2).add_(1)

    async def main():
        items = stream(x)
        results = [await anext(items), await items.asend(x), await items.athrow(ValueError())]
        assert (mode_count(), [result.tolist() for result in results]) == (0, [[3] * SIZE] * 3)
        if ending == "exhausted":
            assert [item async for item in items] == []
        elif ending == "closed":
            await items.aclose()
        elif ending == "dropped":
            items = None
            gc.collect(1)
            for _ in range(4):
                await asyncio.sleep(0)
        return items

    x = torch.ones(SIZE)
    asyncio.run(main())
    assert (x.tolist(), stream.report.launches, caplog.text) == ([3] * SIZE, 4, "")
    assert inspect.isasyncgenfunction(stream)
