"""Outside a block nothing of ours is left, and inside one the wrappers pass for what they wrap."""

import contextlib
import copy
import importlib
import inspect
import pickle
import signal
import sys
import threading
import types
from unittest import mock

import pytest
import torch
from hazards.harness import as_eager, block, pending, sample

from npufuse.frontend.mode.patches import Wrapper


def attributes(packages):
    """Everything that the modules of these packages hold, and that their classes hold."""
    modules = [module for name, module in sys.modules.copy().items() if name.partition(".")[0] in packages and module]
    classes = {value for module in modules for value in vars(module).values() if issubclass(type(value), type)}
    return {(id(owner), name): value for owner in (*modules, *classes) for name, value in vars(owner).items()}


def changed_by_a_block(packages):
    """What differs inside a block, and what differs after it."""

    def program():
        with block() as report:
            pending().tolist()
            inside = attributes(packages)
        assert report.launches
        return inside

    program()  # Whatever gets imported or cached on first use.
    before = attributes(packages)
    states = program(), attributes(packages)
    return [{key: now.get(key) for key in now.keys() | before if now.get(key) is not before.get(key)} for now in states]


def test_torch_is_left_as_it_was_found():
    handler = signal.getsignal(signal.SIGINT)
    inside, after = changed_by_a_block({"torch"})
    assert 0 < sum(type(value) is Wrapper for value in inside.values()) <= 25
    assert after == {}
    assert signal.getsignal(signal.SIGINT) is handler


def test_standard_library_is_never_touched():
    for name in ("asyncio", "concurrent.futures.thread", "multiprocessing.pool"):
        importlib.import_module(name)
    assert changed_by_a_block(sys.stdlib_module_names) == [{}, {}]


def test_wrappers_stay_until_the_last_thread_leaves():
    entered, may_leave, x, results = threading.Event(), threading.Event(), sample(), []

    def other():
        with block():
            entered.set()
            may_leave.wait()
            results.append((x * 2 + 1).tolist())

    thread = threading.Thread(target=other)
    with block():
        thread.start()
        entered.wait()
    may_leave.set()
    thread.join()
    assert results == [(x * 2 + 1).tolist()]
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


def counting(calls):
    inner = torch.Tensor.tolist

    def tolist(self):
        calls.append(1)
        return inner(self)

    return mock.patch.object(torch.Tensor, "tolist", tolist)


def test_patch_from_before_the_block_is_wrappered_and_kept():
    calls, x = [], sample()
    expected = (x * 2 + 1).tolist()
    with counting(calls) as theirs:
        with block():
            assert (x * 2 + 1).tolist() == expected
        assert torch.Tensor.tolist is theirs
    assert calls == [1]


def test_patch_made_inside_the_block_outlives_it():
    calls, x = [], sample()
    expected = (x * 2 + 1).tolist()
    with contextlib.ExitStack() as stack:
        with block():
            theirs = stack.enter_context(counting(calls))
        for where in (contextlib.nullcontext, block):
            with where():
                assert (x * 2 + 1).tolist() == expected
            assert torch.Tensor.tolist is theirs
    assert (x * 2 + 1).tolist() == expected  # They have put back the wrapper that they found.
    with block():
        assert (x * 2 + 1).tolist() == expected
    assert calls == [1, 1]


def test_wrappers_kept_after_the_block_still_work():
    x = sample()
    with block():
        bound, unbound, export = x.tolist, torch.Tensor.numpy, torch.to_dlpack
    assert bound() == unbound(x).tolist() == torch.from_dlpack(export(x)).tolist() == x.tolist()


@pytest.mark.parametrize("path", ["torch.Tensor.tolist", "torch.Tensor.__dlpack__", "torch.Tensor.numpy"])
@pytest.mark.once
def test_wrapper_passes_for_its_original(path):
    def traits(function):
        kinds = isinstance(function, types.FunctionType), isinstance(function, types.MethodDescriptorType)
        return function, hash(function), repr(function), function.__qualname__, function.__doc__, kinds

    original = eval(path)
    with block():
        wrapper = eval(path)
        pickled = pickle.dumps(wrapper)
        assert wrapper is not original
        assert traits(wrapper) == traits(original)
        assert pickle.loads(pickled) == copy.deepcopy(wrapper) == original
    assert pickle.loads(pickled) is original


@pytest.mark.once
def test_signatures_and_bound_methods():
    expected = inspect.signature(torch.ones(2).__dlpack__)
    with block():
        assert inspect.signature(torch.ones(2).__dlpack__) == expected
        assert pickle.loads(pickle.dumps(torch.ones(2).tolist))() == [1, 1]


class Handled(torch.Tensor):
    table = types.MappingProxyType({torch.Tensor.tolist: "list", torch.Tensor.__float__: 0.5, torch.Tensor.numpy: ()})

    @classmethod
    def __torch_function__(cls, func, kinds, args=(), kwargs=None):
        return cls.table[func] if func is not torch.Tensor.data_ptr else "pointer"


@as_eager
def test_subclass_with_a_table_of_methods():
    x = pending().as_subclass(Handled)
    return x.tolist(), float(x), x.numpy(), x.data_ptr()
