"""Outside a block nothing of ours is left, and inside one the guards pass for what they wrap."""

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

from npufuse.guards import rules
from npufuse.guards.installation import installation
from npufuse.guards.patches import Guard

PACKAGES = (
    "torch",
    "threading",
    "concurrent",
    "asyncio",
    "multiprocessing",
    "importlib",
    "_frozen_importlib",
    "warnings",
)


def attributes():
    """Everything that the modules of these packages hold, and that their classes hold."""
    modules = [module for name, module in sys.modules.copy().items() if name.startswith(PACKAGES) and module]
    classes = {value for module in modules for value in vars(module).values() if issubclass(type(value), type)}
    return {(id(owner), name): value for owner in (*modules, *classes) for name, value in vars(owner).items()}


def test_everything_is_as_it_was_found():
    def program():
        with block() as report:
            pending().tolist()
            inside = attributes()
        return report, inside

    program()  # Whatever gets imported or cached on first use.
    before, handler = attributes(), signal.getsignal(signal.SIGINT)
    report, inside = program()
    after, guards = attributes(), len(installation.patches)
    assert after.keys() == before.keys()
    assert [key for key, value in before.items() if after[key] is not value] == []
    assert sum(type(value) is Guard for value in inside.values()) == guards
    assert signal.getsignal(signal.SIGINT) is handler
    assert report.launches


def test_guards_stay_until_the_last_thread_leaves():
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


def test_patch_from_before_the_block_is_guarded_and_kept():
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
    assert (x * 2 + 1).tolist() == expected  # They have put back the guard that they found.
    with block():
        assert (x * 2 + 1).tolist() == expected
    assert calls == [1, 1]


def test_guards_kept_after_the_block_still_work():
    x = sample()
    with block():
        bound, unbound, export = x.tolist, torch.Tensor.numpy, torch.to_dlpack
    assert bound() == unbound(x).tolist() == torch.from_dlpack(export(x)).tolist() == x.tolist()


@pytest.mark.parametrize("path", ["torch.Tensor.tolist", "torch.Tensor.__repr__", "threading.Thread.start"])
@pytest.mark.once
def test_guard_passes_for_its_original(path):
    def traits(function):
        kinds = isinstance(function, types.FunctionType), isinstance(function, types.MethodDescriptorType)
        return function, hash(function), repr(function), function.__qualname__, function.__doc__, kinds

    original = eval(path)
    with block():
        guard = eval(path)
        pickled = pickle.dumps(guard)
        assert guard is not original
        assert traits(guard) == traits(original)
        assert pickle.loads(pickled) == copy.deepcopy(guard) == original
    assert pickle.loads(pickled) is original


@pytest.mark.once
def test_signatures_and_bound_methods():
    expected = inspect.signature(threading.Condition().notify)
    with block():
        assert inspect.signature(threading.Condition().notify) == expected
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


def test_module_imported_inside_the_block_gets_its_guards(tmp_path, monkeypatch):
    (tmp_path / "late_reader.py").write_text("import torch\nread = lambda x: torch._C.TensorBase.tolist(x)\n")
    monkeypatch.syspath_prepend(tmp_path)
    with block():
        pass
    monkeypatch.setattr(sys.modules["npufuse.guards.installation"], "TABLE", [(rules.reads, "late_reader:", "read")])
    monkeypatch.setattr(installation, "awaited", {"late_reader"})
    x = sample()
    with mock.patch.object(installation, "patches", copy.copy(installation.patches)), block():
        result = x * 2 + 1
        module = importlib.import_module("late_reader")
        values = module.read(result)
    assert values == (x * 2 + 1).tolist()
    assert type(module.read) is types.FunctionType
