"""What each private name of torch is relied on to do."""

import ctypes
import io
import re
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

from npufuse import torch_private as private
from npufuse.torch_private import generators, storages, tracing, wrapped
from npufuse.torch_private.movable import movable_tensor
from npufuse.torch_private.storages import Origin

aten = torch.ops.aten

# Torch 2.9 has none of these.


class Log(private.LightMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops.append(func)
        return func(*args, **(kwargs or {}))


def test_every_wrapped_name_exists():
    rows = [*wrapped.TRACERS, wrapped.NUMERIC_SETTINGS]
    assert [name for owner, names in rows for name in names.split() if not hasattr(owner, name)] == []


def test_no_other_module_uses_a_private_name():
    allowed = Path(private.__file__).parent
    pattern = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch\S* import _")
    sources = [path for path in allowed.parent.rglob("*.py") if path.parent != allowed]
    assert [path.name for path in sources if pattern.search(path.read_text())] == []


def test_schema():
    assert isinstance(aten.add.out, private.OpOverload)
    assert isinstance(aten.add, private.OpOverloadPacket)
    assert private.name_of(aten.add_.Tensor) == "add_"
    assert private.parameters_of(aten.add.out)[1:] == (
        ("other", "Tensor", None, False, False, False, False),
        ("alpha", "number", 1, True, True, False, False),
        ("out", "Tensor", None, False, True, True, True),
    )


def test_kernels():
    x = torch.ones(2, 3)
    assert torch.equal(private.kernel_of(aten.neg.default)(x), -x)
    assert private.has_kernel(aten.neg.default, private.dispatch_key_of(x.device))
    assert private.has_kernel(aten.square.default, "CompositeImplicitAutograd")
    assert not private.has_kernel(aten.neg.default, "CompositeImplicitAutograd")
    with torch.inference_mode(), Log() as log:
        private.decompose(aten.square.default, (x,), {})
    assert log.ops == [aten.pow.Tensor_Scalar]


def test_numbers_as_tensors():
    number, shape = private.with_numbers_as_tensors(aten.view.default, (0.1, [1]))
    assert (number.item(), shape) == (0.1, [1])
    assert private.with_numbers_as_tensors(aten.view.default, (number, [1])) is None
    assert private.with_numbers_as_tensors(aten.mul.Tensor, (number, 2)) is None


def test_mode_stack():
    class Other(private.DispatchMode):
        __torch_dispatch__ = Log.__torch_dispatch__
        ops = []  # noqa: RUF012

    light = Log()
    private.push_mode(light)
    with Other() as other:
        with private.lifted_modes():
            torch.ones(1)
        assert (private.mode_count(), light.ops, len(other.ops)) == (2, [], 1)
        torch.ones(1)
        private.remove_mode(light)
        torch.ones(1)
        assert (private.mode_count(), len(light.ops), len(other.ops)) == (1, 1, 3)
    private.push_mode(light)
    assert private.pop_mode(None) is light


def test_plain_kernels_hide_everything_above_the_device():
    x = torch.ones(2, 2, requires_grad=True)
    with Log() as log, torch.autocast("cpu"), torch.device("meta"), private.plain_kernels():
        product, made = torch.mm(x, x), torch.ones(1)
    assert (log.ops, product.dtype, product.requires_grad, made.is_cpu) == ([], torch.float32, False, True)


def test_functions_unseen():
    with torch.device("meta"), private.functions_unseen():
        assert torch.ones(1).is_cpu


def test_keys_that_a_handler_turns_back_on():
    x, z, seen = torch.ones(2), torch.tensor([1j]), []

    class Probe(private.LightMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            x.add_(1)
            seen.append(x._version)
            with private.tracking_views_and_versions():
                x.add_(1)
            private.resolve_lazy_signs()
            seen.extend([x._version, (z.conj() * 1).item()])
            return func(*args, **kwargs)

    with Probe():
        torch.ones(1)
    private.bump_versions([x])
    assert (seen, x._version) == ([0, 1, -1j], 2)


def test_allocation_is_not_dispatched():
    with Log() as log:
        x = private.empty_strided_cpu((2, 3), (1, 2), torch.int16)
    assert (log.ops, x.stride(), x.dtype, x.untyped_storage().resizable()) == ([], (1, 2), torch.int16, True)


def test_storages_and_their_users():
    x = torch.ones(4)
    storage, view = private.storage_of(x), x[1:]
    assert storage is private.storage_of(view)
    assert private.address_of(storage) == x.data_ptr()
    assert (private.base_of(view) is x, private.base_of(x)) == (True, None)
    array = x.numpy()[1:]
    assert private.tensors_using(storage) == 3
    del array, view
    assert (private.tensors_using(storage), private.tensors_using(storage)) == (1, True)
    del x
    assert not private.tensors_using(storage)


def test_origins(tmp_path):
    torch.save(x := torch.ones(4), tmp_path / "x")
    tensors = {
        Origin.ALLOCATED: [torch.ones(4), x.numpy().base],
        Origin.LOADED: [torch.load(tmp_path / "x")],
        Origin.SLICE: [torch.load(tmp_path / "x", mmap=True), torch.empty(0).set_(x.untyped_storage()[4:])],
        Origin.BORROWED: [
            torch.from_numpy(np.ones(4)),
            torch.frombuffer(io.BytesIO(b"1234").getbuffer(), dtype=torch.uint8),
            torch.from_dlpack(x),
        ],
    }
    for origin, examples in tensors.items():
        assert [storages.origin_of(private.storage_of(each)) for each in examples] == [origin] * len(examples)


def test_owner_of():
    storage = private.storage_of(torch.empty(9))
    data, deleter, context = (ctypes.c_uint64 * 3).from_address(private.owner_of(storage))
    assert data == context == storage.data_ptr() and deleter


def test_a_draw_waits_for_the_generators_mutex():
    generator, libc = torch.Generator().manual_seed(7), ctypes.CDLL(None)
    mutex, twister = generators.mutex_and_twister(generator)
    assert ctypes.c_uint64.from_address(twister).value == 7
    assert libc.pthread_mutex_trylock(ctypes.c_void_p(mutex)) == 0
    thread = threading.Thread(target=lambda: torch.rand(3, generator=generator))
    thread.start()
    thread.join(0.2)
    was_held_up = thread.is_alive()
    libc.pthread_mutex_unlock(ctypes.c_void_p(mutex))
    thread.join()
    assert was_held_up


def test_a_movable_tensor_shows_the_memory_that_it_is_pointed_at():
    with torch.inference_mode():  # It is kept, and used in whatever mode comes later.
        tensor, address = movable_tensor(torch.float32, (2, 2), (1, 2))
    for memory in (torch.zeros(2, 2), torch.ones(2, 2)):
        address.value, other = memory.data_ptr(), torch.randn(2, 2)
        with private.plain_kernels():
            torch.mm(other, torch.eye(2), out=tensor)
        assert torch.equal(memory.t(), other)


def test_in_backward():
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: seen.append(private.in_backward()))
    x.sum().backward()
    assert (seen, private.in_backward()) == ([True], False)


def test_profiler():
    with torch.autograd.profiler.profile() as profile, private.profiler_range("our kernel"):
        assert private.is_profiling()
    assert not private.is_profiling()
    assert "our kernel" in [event.name for event in profile.function_events]


def test_trees():
    x = torch.ones(1)
    assert private.flatten({"a": (1, [2])})[0] == [1, 2]
    assert private.map_tensors(torch.numel, {"a": [x, "x"]}) == {"a": [1, "x"]}


@pytest.mark.parametrize("with_callees", [True, False])
def test_hidden_from_dynamo(with_callees):
    names = {"torch": torch}
    exec("def inner(x): return x.cos()\ndef hidden(x): return inner(x.sin())", names)
    private.hide_from_dynamo(names["hidden"], with_callees=with_callees)
    sources = []
    torch.compile(lambda x: names["hidden"](x), backend=lambda graph, _: sources.append(graph.code) or graph)(
        torch.ones(1)
    )
    torch.compiler.reset()
    assert [("sin" in source, "cos" in source) for source in sources] == ([] if with_callees else [(False, True)])


def test_a_modules_call_can_be_overridden_for_the_whole_class(monkeypatch):
    layer, x = torch.nn.Linear(2, 2), torch.ones(2)
    expected = layer(x)
    monkeypatch.setattr(*private.MODULE_CALL_OVERRIDE, lambda module, x: private.plain_call_of(module)(x) + 1)
    assert torch.equal(layer(x), expected + 1)
    assert private.has_state(layer) and private.has_state(torch.nn.Sequential(layer))
    assert not private.has_state(torch.nn.ReLU())


def test_both_ways_to_differentiate_pass_the_backward_entry(monkeypatch):
    calls, entry = [], getattr(*private.BACKWARD_ENTRY)
    monkeypatch.setattr(*private.BACKWARD_ENTRY, lambda *args, **kwargs: calls.append(1) or entry(*args, **kwargs))
    x = torch.ones((), requires_grad=True)
    (x * 2).backward()
    assert torch.autograd.grad(x * 3, x) == (3,) and len(calls) == 2


def test_a_reinterpreted_tensor_counts_its_offset_from_the_first_element():
    whole = torch.arange(12.0)
    view = private.reinterpret(whole[2:], (2, 2), (4, 1), 1)
    assert view.tolist() == [[3, 4], [7, 8]] and private.pointer_of(view) == whole[3].data_ptr()
    assert private.shares_storage(view, whole) and not private.shares_storage(view, whole.clone())


def test_below_autograd():
    x = torch.ones(2, 2, requires_grad=True)
    conjugate = torch.tensor([1j]).conj()
    with torch.autocast("cpu", torch.bfloat16), private.below_autograd():
        product = x.add_(1) @ x
        assert (conjugate * 1).item() == -1j
    assert (product.dtype, product.requires_grad, x._version) == (torch.float32, False, 0)


def test_layout_check():
    fits, zeros = private.layout_check([torch.ones(2, 2)]), torch._efficientzerotensor((2, 2))
    assert fits(torch.zeros(3, 2)[1:]) and private.is_zero_tensor(zeros)
    others = [torch.ones(2, 2).t(), torch.ones(3, 2), torch.ones(2, 2).int(), torch.ones(2, 2)._neg_view(), zeros]
    assert not any(map(fits, others))


def test_tracing_to_aten():
    seen, kernels = [], dict(aten.dropout.default.py_kernels)

    def backend(module, inputs):
        with tracing.faked(inputs, [], {aten.dropout.default: {}}) as fakes:
            size, x = fakes
            assert tracing.is_fake(x) and tracing.typical(size * 2) == 6 and not tracing.is_fake(inputs[1])
            graph = tracing.trace_aten(lambda *args: tracing.FakeInterpreter(module).run(*args), fakes).graph
        seen.extend(str(node.target) for node in graph.nodes)
        return module

    torch.compile(lambda x: torch.dropout(x[1:].mul_(2), 0.5, True), backend=backend, dynamic=True)(torch.ones(3))
    torch.compiler.reset()
    assert {"aten.mul_.Tensor", "aten.bernoulli_.float"} <= set(seen) and aten.dropout.default.py_kernels == kernels


def test_the_state_that_a_compiled_graph_asks_about():
    is_kept = tracing.global_state_check()
    with torch.no_grad(), forward_ad.dual_level(), torch.autograd.graph.save_on_cpu():
        assert not is_kept() and tracing.is_transformed() and tracing.has_saved_tensor_hooks()
    assert is_kept() and not tracing.is_transformed() and not tracing.has_saved_tensor_hooks()


def test_a_storage_from_a_weak_reference_outlives_its_tensor_and_knows_its_other_holders():
    tensor = torch.ones(3)
    weak = weakref.ref(private.storage_of(tensor))
    assert not storages.is_held_in_python(weak)
    storage = private.held(weak)
    assert storages.is_held_in_python(weak) and private.tensors_using(storage) == 1
    del tensor
    assert (storage.nbytes(), private.tensors_using(storage)) == (12, 0)
