"""Ops that the mode sees, but for which the obvious rule is wrong."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from hazards.harness import SIZE, Log, as_eager, block, pending, raised, sample
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from npufuse import Refusal
from npufuse.testing import assert_same

COMPOSITES = {
    "reshape": lambda x: x.t().reshape(-1),
    "views": lambda x: [x.reshape(-1), x.flatten(), x.unflatten(1, (3, 4)), *x.chunk(2), x[0].expand_as(x)],
    "contiguous": lambda x: x.t().contiguous(),
    "to": lambda x: x.to(torch.float64),
    "flatten": lambda x: x.t().flatten(),
    "narrow": lambda x: x.narrow(0, x[0, 0].abs().long() % 2, 2),
    "item": lambda x: x[0, 0].item(),
    "linear": lambda x: F.linear(x.view(2, 4, 12)[:, 1:], x),
    "hfftn": lambda x: torch.fft.hfftn(torch.complex(x, x.flip(0))),
}


@pytest.mark.parametrize("composite", COMPOSITES.values(), ids=COMPOSITES)
@as_eager
def test_composite_op_in_inference_mode(composite):
    with torch.inference_mode():
        return composite(pending(8, 12))


@as_eager
def test_composite_view_of_an_ordinary_tensor_in_inference_mode():
    x = pending()
    with torch.inference_mode():
        views = [*x.chunk(2), x.narrow(0, 1, 2), x.reshape(-1, 12)]
        return views, [view._base is x for view in views]


@as_eager
def test_results_cross_the_edge_of_inference_mode():
    before = pending()
    with torch.inference_mode():
        inside = before * 2
        inside.add_(1)
        before.mul_(2)
    after = inside + 1
    return after, inside, before, inside.is_inference(), after.is_inference(), raised(lambda: inside.add_(1))


@pytest.mark.parametrize("layer", [nn.BatchNorm1d, nn.InstanceNorm1d])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@as_eager
def test_running_statistics_are_written_though_no_schema_says_so(layer, mode):
    norm = layer(SIZE, track_running_stats=True)
    with mode():
        earlier = norm.running_mean * 2 + 1
        norm(sample(2, SIZE, 2))
        return earlier, norm.running_mean * 2 + 1


WRITES = {
    "index_fill_": lambda x: x.index_fill_(0, torch.arange(9), 77),
    "out": lambda x: torch.cumsum(sample(), 0, out=x),
    "outs": lambda x: torch.sort(sample(), out=(x, torch.empty(SIZE, dtype=torch.int64))),
    "uniform_": torch.Tensor.uniform_,
    "assignment": lambda x: x.__setitem__(x > 0, 5),
    "integer view": lambda x: x.view(torch.int32).bitwise_xor_(1 << 30),
    "foreach": lambda x: torch._foreach_ceil_([x.div_(2)]),
    "rrelu's noise": lambda x: torch.ops.aten.rrelu_with_noise(sample(), x, training=True),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@as_eager
def test_write_to_an_input_of_a_pending_op(write):
    x = sample()
    earlier = x * 2 + 1
    write(x)
    return earlier, x


hidden = []


@torch.library.custom_op("npufuse_tests::with_hidden", mutates_args=())
def with_hidden(x: torch.Tensor) -> torch.Tensor:
    return x + hidden.pop()


@as_eager
def test_custom_op_uses_a_tensor_that_it_was_not_passed():
    hidden.append(pending())
    return with_hidden(sample())


class Boxed(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        box = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        box.inner = inner
        return box

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = func(*tree_map_only(Boxed, lambda box: box.inner, args), **(kwargs or {}))
        return tree_map_only(torch.Tensor, Boxed, result)


class Tagged(torch.Tensor):
    pass


KINDS = {
    "wrapper subclass": lambda x: (Boxed(x) + 1).inner,
    "wrapper subclass in a list": lambda x: torch.cat([sample(), Boxed(x)]).inner,
    "view of a wrapper subclass": lambda x: Boxed(x)[1:].inner.cumsum(0),
    "function subclass": lambda x: (type(y := x.as_subclass(Tagged) + 1), y.tolist()),
    "sparse": lambda x: (torch.sparse_coo_tensor(torch.arange(SIZE)[None], x, check_invariants=False) * 2).to_dense(),
    "compressed": lambda x: x.view(-1, 12).to_sparse_csr() @ pending(12, 3),
    "nested": lambda x: (torch.nested.as_nested_tensor(x.view(-1, 12)) * 2).unbind(),
    "jagged": lambda x: (torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 9, SIZE])) * 2).values(),
    "mkldnn": lambda x: (x.view(-1, 12).to_mkldnn() * 2).to_dense(),
    "conjugate": lambda x: torch.complex(x, x + 1).conj() * 2,
    "negated": lambda x: [(n := torch.complex(x, x).conj().imag) + 1, n.clone(), sample().copy_(n), n.tolist()],
    "zero tensor": lambda x: [x + torch._efficientzerotensor(SIZE), torch._efficientzerotensor(SIZE).clone()],
    "meta": lambda x: (x.to("meta") * 2).shape,
}


@pytest.mark.filterwarnings("ignore:.*(prototype|beta)")
@pytest.mark.parametrize("use", KINDS.values(), ids=KINDS)
@as_eager
def test_tensor_of_another_kind(use):
    return use(pending())


@as_eager
def test_sparse_tensor_is_read_after_its_values_were_updated():
    sparse = sample(SIZE // 6, 12).to_sparse()
    sparse.values().mul_(2).add_(1)
    return sparse.to_dense()


@as_eager
def test_modes_on_top_see_only_the_programs_ops():
    x = pending(8, 8)
    with FlopCounterMode(display=False) as counter, Log() as log:
        y = (x + 1) @ x
        rows = y.tolist()
    return y, rows, log.ops, counter.get_total_flops()


def test_mode_underneath_sees_every_op():
    x = sample()
    with Log() as log, block() as report:
        result = x * 2 + 1
    assert log.ops == ["aten.mul.Tensor", "aten.add.Tensor"]
    assert report.fallbacks["aten.mul.Tensor", Refusal.OTHER_MODE] == 1
    assert torch.equal(result, x * 2 + 1)


def test_mode_that_outlives_the_block_stays_on():
    with contextlib.ExitStack() as stack:
        with block():
            log = stack.enter_context(Log())
        torch.ones(1)
    assert log.ops == ["aten.ones.default"]


@as_eager
def test_function_mode_sees_only_the_programs_calls():
    calls = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(torch.overrides.resolve_name(func))
            return func(*args, **(kwargs or {}))

    x = sample()
    with Spy():
        y = x * 2 + 1
        return y.tolist(), y.numpy().sum().item(), bool(y.data_ptr()), calls.copy()


@pytest.mark.parametrize("tracing_mode", ["real", "fake"])
@as_eager
def test_make_fx(tracing_mode):
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(lambda x: x * 2 + 1, tracing_mode=tracing_mode)(pending())
    return graph.code, graph(pending())


@as_eager
def test_default_dtype_and_device_change_before_the_flush():
    whole = torch.randint(1, 99, (SIZE,))[:, None]
    torch.set_default_dtype(torch.float64)
    try:
        precise = whole / 3
    finally:
        torch.set_default_dtype(torch.float32)
    later = pending()
    with torch.device("meta"), torch.autocast("cpu"):
        return precise[:, 0].tolist(), later.tolist()


@as_eager
def test_denormals_are_flushed_to_zero_only_while_that_is_on():
    tiny = torch.full((SIZE,), 1e-40)
    before = tiny * 2
    torch.set_flush_denormal(True)
    try:
        during = tiny * 2
    finally:
        torch.set_flush_denormal(False)
    return before.count_nonzero(), during.count_nonzero()


@contextlib.contextmanager
def matmul_precision(level):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(level)
    yield
    torch.set_float32_matmul_precision(before)


@contextlib.contextmanager
def assigned(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    yield
    setattr(owner, name, before)


SETTINGS = {
    "matmul precision": lambda: matmul_precision("medium"),
    "fp32 precision": lambda: assigned(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
    "mkldnn": lambda: assigned(torch.backends.mkldnn, "enabled", False),
    "mkldnn's flags": lambda: torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
}


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def test_product_runs_under_the_setting_of_its_call(setting, monkeypatch):
    monkeypatch.setitem(torch.backends.flags_frozen.__globals__, "flags_frozen", bool)  # Importing OpInfo freezes them.
    x = torch.rand(256, 256)

    def program():
        first = (x * 2 + 1) @ x
        with setting():
            second = (x * 2 + 1) @ x
        return first, second

    expected = program()
    with block() as report:
        actual = program()
    assert_same(actual, expected, rtol=0, atol=0)
    assert report.launches == 2


@as_eager
def test_product_made_outside_autocast_is_flushed_inside_it():
    x = sample(256, 256) / 7
    product = (x * 2) @ x
    with torch.autocast("cpu"):
        return product[0].tolist() and product, pending()


@as_eager
def test_errors_come_at_the_call_and_change_nothing():
    x, whole = pending(), torch.randint(9, (SIZE, 1))
    actions = [
        lambda: x + x[1:],
        lambda: whole.mul_(0.5),
        lambda: x[:1].expand(4).mul_(2),
        lambda: x[:-1].mul_(x[1:]),
        lambda: -(x > 0),
        lambda: x.half().fill_(1e9),
        lambda: whole // (whole * 0),
        lambda: whole % 0,
        lambda: whole**-1,
        lambda: x[[SIZE]],
        lambda: sample().requires_grad_().mul_(2),
    ]
    return [raised(action) for action in actions], x, whole
