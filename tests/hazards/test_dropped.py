"""Results that only autograd holds are computed again, and nobody can tell."""

import contextlib
import ctypes
import gc
import io
import threading
import weakref

import numpy
import pytest
import torch
import torch.nn.functional as F
from hazards.harness import raised
from torch import nn
from torch.utils.checkpoint import checkpoint

import npufuse
from npufuse.frontend.mode.queue import queue
from npufuse.runtime.plan import Plan

pytestmark = pytest.mark.once

ROWS, WIDTH = 256, 64
NBYTES = 4 * ROWS * WIDTH


def fused(**options):
    return npufuse.fusion(**{"min_numel": 0} | options)


class Gate(nn.Module):
    """A written-out norm and a gated product, between matrix products."""

    def __init__(self):
        super().__init__()
        self.scale, self.up = nn.Parameter(torch.rand(WIDTH) + 1), nn.Linear(WIDTH, WIDTH, bias=False)
        self.down = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        hidden = self.up(self.scale * (x * x.pow(2).mean(-1, keepdim=True).rsqrt()))
        return self.down(hidden.sigmoid() * hidden)


def setting():
    torch.manual_seed(0)
    return Gate(), torch.randn(ROWS, WIDTH, requires_grad=True)


def gradients(model, x):
    return [x.grad, *[each.grad for each in model.parameters()]]


def assert_same_either_way(program, make=setting, **options):
    """`program` gets a model, its input and a function that opens a block."""
    reports = []

    def run(recompute):
        @contextlib.contextmanager
        def block():
            with fused(recompute=recompute, **options) as report:
                reports.append(report)
                yield
            npufuse.flush()

        model, x = make()
        return program(model, x, block), gradients(model, x)

    expected = run(False)
    assert not sum(report.bytes_not_kept for report in reports)
    actual = run(True)
    assert sum(report.bytes_not_kept for report in reports) >= NBYTES and reports[-1].launches
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    model, x = make()
    eager = program(model, x, contextlib.nullcontext), gradients(model, x)
    torch.testing.assert_close(actual, eager, rtol=1e-4, atol=1e-3)


def forward(model, x, block):
    with block():
        return model(x).sum()


def in_one_block(model, x, block):
    with block():
        loss = model(x).sum()
        loss.item()
        loss.backward()


def outside(model, x, block):
    forward(model, x, block).backward()


def in_another_block(model, x, block):
    loss = forward(model, x, block)
    with block():
        loss.backward()


def on_another_thread(model, x, block):
    thread = threading.Thread(target=forward(model, x, block).backward)
    thread.start()
    thread.join()


def twice(model, x, block):
    loss = forward(model, x, block)
    with block():
        loss.backward(retain_graph=True)
    with block():
        loss.backward(retain_graph=True)
    loss.backward()


def second_derivatives(model, x, block):
    loss = forward(model, x, block)
    with block():
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
    with block():
        first.square().mean().backward()


def checkpointed(is_reentrant):
    def program(model, x, block):
        with block():
            loss = model(checkpoint(model, x, use_reentrant=is_reentrant)).sum()
        with block():
            loss.backward()

    return program


def with_saving_hooks(model, x, block):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach()], lambda packed: packed[0]):
        in_another_block(model, x, block)


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, gradient):
        return torch.from_numpy(context.saved_tensors[0].detach().numpy() * 2) * gradient


def custom_function(model, x, block):
    in_another_block(lambda x: model(Squared.apply(x.sigmoid() * x)), x, block)


def transformed(model, x, block):
    with block():
        _, backward = torch.func.vjp(model, x)
    with block():
        return backward(torch.ones(ROWS, WIDTH))


def saved_attribute(model, x, block):
    with block():
        result = model(x)
    return result.grad_fn._saved_self.clone()


def changed(change, where):
    """The change is to a tensor that eager has not saved, so its saved result keeps the old value."""

    def program(model, x, block):
        base = x.detach().clone()
        with block():
            loss = model.down((base + model.scale).tanh()).sum()
        with block() if where == "inside" else contextlib.nullcontext(), torch.no_grad():
            change(base, model.scale)
        with block():
            loss.backward()

    return program


def free_and_refill(tensor):
    """As `fully_shard` does between the passes."""
    storage = tensor.untyped_storage()
    nbytes = storage.nbytes()
    storage.resize_(0).resize_(nbytes).fill_(0)


def step(parameter):
    parameter.grad = torch.ones_like(parameter)
    torch.optim.SGD([parameter], lr=1).step()


CHANGES = {
    "in place": lambda base, scale: (base.mul_(3), scale.add_(1)),
    "unfused": lambda base, scale: (base.normal_(), scale.uniform_()),
    "data": lambda base, scale: (base.data.zero_(), scale.data.zero_()),
    "optimizer": lambda _, scale: step(scale),
    "numpy": lambda base, _: base.numpy().fill(0),
    "address": lambda base, _: ctypes.memset(base.data_ptr(), 0, NBYTES),
    "storage": lambda base, scale: (free_and_refill(base), free_and_refill(scale)),
}
PROGRAMS = {
    **{each.__name__: each for each in (in_one_block, outside, in_another_block, on_another_thread, twice)},
    **{each.__name__: each for each in (second_derivatives, with_saving_hooks, custom_function, transformed)},
    **{"reentrant": checkpointed(True), "checkpoint": checkpointed(False), "saved attribute": saved_attribute},
    **{f"{name} {where}": changed(each, where) for name, each in CHANGES.items() for where in ("inside", "outside")},
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_same_bits_as_with_everything_kept(program):
    assert_same_either_way(program)


def test_on_ascend():
    """A sum over rows follows its kernel's tiles there, so the norm's weight is frozen."""

    def make():
        model, x = setting()
        model.scale.requires_grad_(False)
        return model, x

    assert_same_either_way(in_another_block, make, backend="ascend-sim")


LAYERS = {
    "layer norm and dropout": lambda: [nn.LayerNorm(WIDTH), nn.Dropout(0.5), nn.GELU()],
    "batch norm and relu in place": lambda: [nn.BatchNorm1d(WIDTH), nn.ReLU(inplace=True)],
    "an op that PyTorch runs": lambda: [
        nn.SiLU(),
        nn.Unflatten(1, (WIDTH, 1)),
        nn.Conv1d(WIDTH, WIDTH, 1),
        nn.Flatten(),
    ],
}


@pytest.mark.parametrize("layers", LAYERS.values(), ids=LAYERS)
def test_layers(layers):
    def make():
        x = setting()[1]
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), *layers(), nn.Linear(WIDTH, WIDTH)), x

    assert_same_either_way(in_another_block, make)


def test_result_of_pytorchs_kernel_is_computed_again_by_that():
    x, weight = torch.randn(4 * ROWS, WIDTH, requires_grad=True), torch.randn(WIDTH, WIDTH, requires_grad=True)
    with npufuse.fusion() as report:
        result = F.gelu(x) @ weight
    assert report.bytes_not_kept == x.nbytes and report.fallbacks["aten.gelu.default", npufuse.Refusal.ALONE]
    assert torch.equal(result.grad_fn._saved_self, F.gelu(x))


def test_eagers_error_for_a_saved_tensor_that_was_changed():
    def program(model, x, block):
        loss = forward(model, x, block)
        with block(), torch.no_grad():
            model.scale.add_(1)
        with block():
            return raised(loss.backward)[1][:90]

    assert program(*setting(), fused) == program(*setting(), contextlib.nullcontext)


def test_held_result_can_be_read_written_and_saved():
    def program(model, x, block):
        with block():
            held = [(x * scale).tanh() for scale in (1, 2, 3, 4)]
            total = sum(model.up(each).sum() for each in held)
        with block(), torch.no_grad():
            held[0].mul_(2)
        torch.save(held[1], file := io.BytesIO())
        written = torch.zeros(ROWS, WIDTH).add_(held[3])
        return total, held[0], torch.load(io.BytesIO(file.getvalue())), held[2][0].tolist(), written

    assert_same_either_way(program)


def test_dropped_graph_frees_everything():
    model, x = setting()
    gc.collect()
    with fused() as report:
        hidden = model.up(x)
        storage = weakref.ref(hidden.untyped_storage())
        hidden = hidden.clone()
        loss = model(hidden).sum()
    assert report.bytes_not_kept and queue.watched
    del hidden, loss
    assert storage() is None and not queue.watched


def test_held_result_does_not_outlast_its_graph_as_a_larger_recipe():
    model, x = setting()
    with fused():
        left, right = model.up(x), model.down(x)
        held = left * right
        loss = model.up(held).sum()
        loss.item()
        assert queue.watched
        expected = left.detach() * right.detach()
        del left, right
        loss.backward()
    assert not queue.watched and torch.equal(held, expected)


def test_results_without_gradients_are_stored():
    model, x = setting()
    with fused() as report, torch.no_grad():
        held = x.tanh()
        total = model(held).sum()
    assert report.launches and not report.bytes_not_kept and total.isfinite() and held.isfinite().all()


def test_failure_to_compute_again_raises(monkeypatch):
    model, x = setting()
    loss = forward(model, x, fused)
    monkeypatch.setattr(Plan, "run", lambda *_: 1 / 0)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        loss.backward()


@pytest.mark.parametrize("length", range(13, 17))
def test_long_recipe_never_reads_an_operand_that_was_overwritten(length):
    def results(block):
        x, larger = setting()[1], torch.randn(4, ROWS, WIDTH)
        with block() as report:
            chain = x
            for _ in range(length):
                chain = chain * 1.01
            target = chain + larger * 2
            del chain
            shifted = target + 1
            total = (shifted * shifted).sum()
            target.add_(100)
            total.item()
        total.backward()
        assert report is None or report.launches
        return shifted, x.grad

    torch.testing.assert_close(results(fused), results(contextlib.nullcontext), rtol=1e-4, atol=1e-3)


def test_result_that_is_dropped_while_another_recipe_is_computing_it():
    def program(model, x, block):
        with block():
            first = (x * 2).tanh()
            first.detach().sort()
            second = first * 3
            (second * second).sum().item()
            third = second + 1
            (model.up.weight * 2).sort()
            return third, first + 1

    assert_same_either_way(program)


def test_loop_in_one_block_keeps_no_earlier_batch():
    model, _ = setting()
    storages = []
    with fused() as report:
        for _ in range(8):
            batch = torch.randn(ROWS, WIDTH)
            storages.append(weakref.ref(batch.untyped_storage()))
            scaled = batch * model.scale
            scaled.sum().item(), scaled[0, 0].item()
            result = batch * model.scale
            result[0, 0].item()
        assert report.launches and sum(each() is not None for each in storages) <= 2


def test_batch_that_is_refilled_through_an_earlier_address_after_the_block():
    def program(model, x, block):
        batch = x.detach().clone()
        array = numpy.from_dlpack(batch)
        with block():
            loss = model.down((batch * 2 + model.scale).tanh()).sum()
        ctypes.memset(array.ctypes.data, 0, NBYTES)
        loss.backward()

    assert_same_either_way(program)
