"""Writes programs with loops, slices, products and indexing, and holds each to eager's values, memory and work.

A program runs at several sizes, so its later plans come from recordings. All values are small whole numbers, so they
are exact in any order of summing and are compared bit for bit.

    PYTHONPATH=tests python tests/programs/loops.py PROGRAMS [BACKEND] [FIRST_SEED] [ENTRANCE]

BACKEND is auto, ascend-sim, or interpreted (the default), which compiles nothing. ENTRANCE is block (the default) or
compiled, where only the values and the work are held.
"""

import random
import sys
import weakref
from collections import Counter
from contextlib import ExitStack, nullcontext
from unittest import mock

import torch
import torch.nn.functional as F
from ops.interpreted import interpreted
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import npufuse
from npufuse.frontend.fx import partition
from npufuse.runtime import flush, planning
from npufuse.runtime.memory import Memory
from npufuse.schedule import memory, window

STEPS = 24  # The length of the sequence that a loop takes one slice of on each turn.


def written(x, y):
    x = x.clone()
    x[1:, ::2] = y[:-1, ::2]
    return x


# Each takes the state, another tensor like it, the inputs and the turn, and returns a tensor like the state.
OPS = {
    "add": lambda x, y, given, t: x + y,
    "gate": lambda x, y, given, t: torch.where(x > y, x - 1, y * 2),
    "step": lambda x, y, given, t: x * given.sequence[:, t] + 1,
    "row": lambda x, y, given, t: x + y[t % len(y)] * 2,
    "stencil": lambda x, y, given, t: F.pad(x[:, 2:] + x[:, :-2] - x[:, 1:-1], (1, 1)),
    "difference": lambda x, y, given, t: torch.cat([x[1:] - x[:-1], y[:1]]),
    "rotate": lambda x, y, given, t: torch.cat([-x[:, 3:], x[:, :3]], 1) + y,
    "write": lambda x, y, given, t: written(x, y),
    "in place": lambda x, y, given, t: (x * 1).sub_(y).neg_(),
    "recentre": lambda x, y, given, t: x - y.amax(1, keepdim=True).detach(),
    "columns": lambda x, y, given, t: x + y.sum(0),
    "product": lambda x, y, given, t: x @ given.weight,
    "accumulate": lambda x, y, given, t: x + given.sequence[:, t] @ given.weight,
    "wide": lambda x, y, given, t: (x @ given.weight.repeat(1, 4)).view(len(x), 4, -1).sum(1),
    "triangle": lambda x, y, given, t: x.tril(t % 3) + torch.arange(x.shape[1]),
    "lookup": lambda x, y, given, t: F.embedding(given.rows, x) - y,
    "gather": lambda x, y, given, t: x + y.gather(1, given.columns[:, None]),
    "scatter": lambda x, y, given, t: x.index_add(0, given.rows, y),
    "roll": lambda x, y, given, t: x.roll(1 + t % 2, 1).flip(0),
}


class Inputs:
    def __init__(self, rows, columns, requires_grad):
        generator = torch.Generator().manual_seed(rows)

        def whole(*shape):
            return torch.randint(-1, 2, shape, generator=generator).float().requires_grad_(requires_grad)

        self.start, self.sequence, self.weight = (
            whole(rows, columns),
            whole(rows, STEPS, columns),
            whole(columns, columns),
        )
        self.rows = torch.randint(rows, (rows,), generator=generator)
        self.columns = torch.randint(columns, (rows,), generator=generator)


class Program:
    def __init__(self, seed):
        choose = random.Random(seed)
        self.body = [(choose.choice(list(OPS)), choose.random() < 0.6) for _ in range(choose.randint(1, 4))]
        self.turns = choose.choice([1, 3, 7, 10, 13, STEPS])
        self.is_carried, self.ending = choose.random() < 0.75, choose.choice(["last", "stack", "sum", "peaks"])
        self.has_backward = choose.random() < 0.35
        self.leaves_lone_ops = choose.random() < 0.5
        self.sizes = [(choose.randint(4, 30), choose.choice([8, 8, 8, 12])) for _ in range(4)]

    def forward(self, given):
        x, y, kept = given.start, given.sequence[:, 0], []
        for turn in range(self.turns):
            x = x if self.is_carried else given.sequence[:, turn]
            for name, shifts in self.body:
                x, y = OPS[name](x, y, given, turn), x if shifts and self.is_carried else y
                x = BoundedGradient.apply(x) if self.has_backward else x
            x, y = bounded(x), bounded(y) if self.is_carried else y
            if self.ending != "last":
                kept.append(x.amax(1).detach() + x[:, 0] if self.ending == "peaks" else x)
        return x if not kept else sum(kept) if self.ending == "sum" else torch.stack(kept, 1)

    def __call__(self, given, forward=None):
        result = (forward or self.forward)(given)
        if not self.has_backward:
            return [result]
        leaves = given.start, given.sequence, given.weight
        return [result.detach(), *torch.autograd.grad(result.sum(), leaves, materialize_grads=True)]


def bounded(x):
    return x.clamp(-3, 3)


class BoundedGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return bounded(gradient)


class Peak(TorchDispatchMode):
    """The most bytes that the watched storages held at once. As a mode, it watches the results of eager's ops."""

    def __init__(self):
        super().__init__()
        self.ops = self.used = self.most = 0
        self._watched = weakref.WeakSet()

    def watch(self, storage):
        if storage not in self._watched:
            self._watched.add(storage)
            self._change(storage.nbytes())
            weakref.finalize(storage, self._change, -storage.nbytes())

    def _change(self, nbytes):
        self.used += nbytes
        self.most = max(self.most, self.used)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.ops += 1
            for tensor in tree_leaves(result):
                self.watch(tensor.untyped_storage())
        return result


def fused(program, given, backend, totals):
    """The results, the report and the peak, with the memory bound scaled down to these tensors."""
    peak, provide, inline, info_of = Peak(), Memory.provide, window.inline, planning.info_of

    def watched_provide(self, slot, nbytes):
        address = provide(self, slot, nbytes)
        peak.watch(self.storages[slot])
        return address

    def counted_inline(graph, *rest):
        nodes = inline(graph, *rest)
        totals.update(stages=len(graph.nodes), inlined=len(nodes))
        assert len(nodes) <= 6 * len(graph.nodes) + 16
        return nodes

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(memory, "SPARE_BYTES", 4096))
        stack.enter_context(mock.patch.object(Memory, "provide", watched_provide))
        stack.enter_context(mock.patch.object(window, "inline", counted_inline))
        if program.leaves_lone_ops:
            stack.enter_context(mock.patch.object(planning, "info_of", lambda signature, _: info_of(signature, True)))
        with npufuse.fusion(backend=backend, min_numel=0, poison=True) as report:
            results = program(given)
    return results, report, peak.most


def check(program, backend, totals):
    flush.plans.clear()
    for size in program.sizes:
        given = Inputs(*size, program.has_backward)
        with Peak() as eager:
            expected = program(given)
        results, report, peak = fused(program, given, backend, totals)
        torch.testing.assert_close(results, expected, rtol=0, atol=0)
        assert peak <= 1.25 * eager.most + 4096 + 2 * given.start.nbytes
        assert report.bytes_saved >= 0
        assert report.launches + report.ops_eager <= 2 * eager.ops
        assert not any(reason.name in ("BUILD_FAILED", "PLAN_FAILED") for _, reason in report.fallbacks)
        totals.update(runs=1, ops=eager.ops, launches=report.launches, left=report.ops_eager)
    flush.plans.clear()


def check_compiled(program, backend, totals):
    """It recomputes all that it can, and each size is recorded and replayed. Only a short loop gets symbolic sizes."""
    torch.compiler.reset()
    options = {"backend": backend, "min_numel": 0}
    forward = torch.compile(program.forward, backend="npufuse", dynamic=program.turns <= 3, options=options)
    for size in [*program.sizes[: 3 if program.turns <= 3 else 1]] * 2:
        given = Inputs(*size, program.has_backward)
        with Peak() as eager:
            expected = program(given)
        npufuse.compiled_report(reset=True)
        with mock.patch.object(partition, "CALL_BYTES", 0):
            torch.testing.assert_close(program(given, forward), expected, rtol=0, atol=0)
        report = npufuse.compiled_report(reset=True)
        assert report.launches + report.ops_eager <= 2 * eager.ops
        assert not any(reason.name in ("BUILD_FAILED", "PLAN_FAILED", "UNTRACEABLE") for _, reason in report.fallbacks)
        totals.update(runs=1, ops=eager.ops, launches=report.launches, left=report.ops_eager)


ENTRANCES = {"block": check, "compiled": check_compiled}


def run(seeds, backend, entrance="block"):
    totals = Counter()
    with interpreted() if backend == "interpreted" else nullcontext():
        for seed in seeds:
            program = Program(seed)
            try:
                ENTRANCES[entrance](program, "auto" if backend == "interpreted" else backend, totals)
            except Exception as error:
                error.add_note(f"seed {seed}: {vars(program)}")
                raise
    return totals


if __name__ == "__main__":
    count, backend, first, entrance = [*sys.argv[1:], *["interpreted", "0", "block"][len(sys.argv) - 2 :]]
    print(dict(run(range(int(first), int(first) + int(count)), backend, entrance)))
