"""A state machine that writes small programs over aliased storages, then runs each through an entrance, beside eager.

Values start as multiples of 1/2, so sums and products are exact and can be compared bit for bit. A result that
depends on the order of rounding is only observed, with the default tolerance, and never feeds another op.

    python tests/programs/machine.py PROGRAMS [BACKEND] [SEED] [ENTRANCE]

ENTRANCE is block (the default) or compiled.
"""

import sys
from collections import Counter
from math import prod
from unittest import mock

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from torch._dynamo.exc import TorchRuntimeError

import npufuse
from npufuse.frontend.fx import partition
from npufuse.testing import assert_same

SHAPES = [(24,), (4, 6), (6, 6), (2, 3, 4), (3, 20), (70,)]
DTYPES = [torch.float32, torch.float32, torch.bfloat16, torch.int32]


def axis(x, n):
    return n % max(x.dim(), 1)


def places(x, n):
    """Indices along an axis, some of them repeated."""
    return torch.arange(x.shape[axis(x, n)]).flip(0) // 2


def cut(x, n):
    dim, size = axis(x, n), x.shape[axis(x, n)]
    parts = [slice(size // 2), slice(size // 2, None), slice(1, None), slice(-1), slice(None, None, 2), slice(1, 2)]
    return x[(slice(None),) * dim + (parts[n // 3 % len(parts)],)]


# Each takes a tensor and a small number that chooses among its variants.
VIEWS = {
    "cut": cut,
    "transpose": lambda x, n: x.transpose(axis(x, n), -1),
    "reshape": lambda x, n: x.reshape([(-1,), (2, -1), (-1, 2), (3, -1), (2, -1, 3)][n % 5]),
    "select": lambda x, n: x.select(axis(x, n), -(n % 2)),
    "expand": lambda x, n: x.unsqueeze(axis(x, n)).expand(*x.shape[: axis(x, n)], 2, *x.shape[axis(x, n) :]),
    "diagonal": lambda x, n: x.diagonal(n % 2),
    "unfold": lambda x, n: x.unfold(axis(x, n), 2, 1 + n % 2),
    "bytes": lambda x, n: x.view(torch.int32).view(x.dtype),
    "detach": lambda x, n: x.detach(),
}
UNARY = {
    "neg": lambda x, n: -x,
    "scale": lambda x, n: x * 2,
    "shift": lambda x, n: x + n,
    "relu": lambda x, n: x.relu(),
    "clone": lambda x, n: x.clone(),
    "contiguous": lambda x, n: x.contiguous(),
    "cast": lambda x, n: x.clamp(-100, 100).to([*DTYPES, torch.float16, torch.int64][n % 6]),
    "amax": lambda x, n: x.amax(axis(x, n), keepdim=n % 2 == 0),
    "recentre": lambda x, n: x - x.amin(axis(x, n), keepdim=True),
    "zeros_like": lambda x, n: torch.zeros_like(x),
    "pad": lambda x, n: F.pad(x, (n % 2, 2)),
    "rotate": lambda x, n: torch.cat(x.chunk(2, axis(x, n))[::-1], axis(x, n)),
    "slice_backward": lambda x, n: torch.ops.aten.slice_backward(x, [2 * len(x), *x.shape[1:]], 0, n % 2, 2**62, 2),
    "flip": lambda x, n: x.flip(axis(x, n)),
    "roll": lambda x, n: x.roll(n - 4, axis(x, n)),
    "repeat": lambda x, n: x.repeat(2, *[1] * (x.dim() - 1)),
    "tril": lambda x, n: x.tril(n % 3 - 1),
    "ramp": lambda x, n: x + torch.arange(x.shape[-1]),
    "argmax": lambda x, n: x.argmax(axis(x, n)),
    "index": lambda x, n: x[places(x, 0) - n % 2],
    "index_select": lambda x, n: x.index_select(axis(x, n), places(x, n)),
    "gather": lambda x, n: x.gather(-1, places(x, -1).expand_as(x)),
    "unfused": lambda x, n: x.sort(axis(x, n)).values,
}
IN_PLACE = {
    "scale_": lambda x, n: x.mul_(2),
    "shift_": lambda x, n: x.sub_(n),
    "fill_": lambda x, n: x.fill_(n),
    "triu_": lambda x, n: x.triu_(n % 3 - 1),
    "scatter_": lambda x, n: x.scatter_(-1, places(x, -1)[:1].expand(*x.shape[:-1], 1), n),
    "unfused_": lambda x, n: x.index_fill_(axis(x, n), torch.tensor([0]), 3),
}
BINARY = {
    "add": lambda x, y: x + y,
    "mul": lambda x, y: x * y,
    "where": lambda x, y: torch.where(x > y, x, -y),
    "stack": lambda x, y: torch.stack((x, y)),
    "cat": lambda x, y: torch.cat((x, y), -1),
    "add_": lambda x, y: x.add_(y),
    "copy_": lambda x, y: x.copy_(y),
    "out": lambda x, y: torch.maximum(x.expand_as(y), y, out=y),
    "foreach_": lambda x, y: torch._foreach_add_([x, y], [y, x]),
}
SUMS = {
    "sum": lambda x, n: x.sum(axis(x, n), keepdim=n % 2 == 0),
    "total": lambda x, n: x.sum(),
    "share": lambda x, n: x - x.sum(axis(x, n), keepdim=True),
    "index_add": lambda x, n: x.index_add(axis(x, n), places(x, n), x),
    "gram": lambda x, n: x.float() @ x.float().mT + 1,
}
INEXACT = {
    "softmax": lambda x, n: x.softmax(axis(x, n)),
    "layer_norm": lambda x, n: F.layer_norm(x, x.shape[-1:], eps=1.0),
    "mean": lambda x, n: x.mean(axis(x, n)),
    "var": lambda x, n: x.var(axis(x, n), correction=0),
    "tanh": lambda x, n: x.tanh(),
}
READS = {
    "tolist": lambda x, n: x.tolist(),
    "item": lambda x, n: x[(0,) * x.dim()].item(),
    "numpy": lambda x, n: x.numpy().tolist(),
    "flush": lambda x, n: npufuse.flush(),
}
OPS = VIEWS | UNARY | IN_PLACE | BINARY | SUMS | INEXACT | READS


class Run:
    """The state of one execution of a program: a list of (op, index of a tensor, argument)."""

    def __init__(self, inputs):
        generator = torch.Generator().manual_seed(0)
        self.tensors = [(torch.randint(-6, 7, shape, generator=generator) / 2).to(dtype) for shape, dtype in inputs]
        self.exact, self.close = [], []
        self.done = []  # The steps that did not raise, each with whether its result joined the tensors.

    def step(self, name, index, argument):
        if name == "drop":
            del self.tensors[index]
            self.done.append((name, index, argument, False))
            return
        try:
            result = OPS[name](self.tensors[index], self.tensors[argument] if name in BINARY else argument)
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            self.exact.append(type(error).__name__)
            return
        count = len(self.tensors)
        if name in INEXACT or name in READS:
            (self.close if name in INEXACT else self.exact).append(result)
        elif torch.is_tensor(result) and 0 < result.numel() < 2000 and not any(result is t for t in self.tensors):
            self.tensors.append(result)
        self.done.append((name, index, argument, len(self.tensors) > count))


def check(inputs, program, backend="auto", min_numel=0):
    eager, fused = Run(inputs), Run(inputs)
    for step in program:
        eager.step(*step)
    with npufuse.fusion(backend=backend, min_numel=min_numel, poison=True) as report:
        for step in program:
            fused.step(*step)
    assert_same([fused.tensors, fused.exact], [eager.tensors, eager.exact], rtol=0, atol=0)
    assert_same(fused.close, eager.close)
    return report


def check_compiled(inputs, program, backend="auto", min_numel=0):
    """The program is one graph, without its reads and the steps that raise. It is recorded and then replayed: first as
    it is, and then on tensors that want gradients, with all that can be recomputed."""
    npufuse.compiled_report(reset=True)
    for has_gradients in (False, True):
        eager = Run(inputs)
        eager.tensors = _started(_wanting(eager.tensors, has_gradients), has_gradients)
        try:
            for step in program:
                eager.step(*step)
        except (AssertionError, IndexError):  # Under autograd a step has raised, and a later one misses its result.
            break

        def function(*tensors, steps=tuple(eager.done), has_gradients=has_gradients):
            tensors, close = _started(tensors, has_gradients), []
            for name, index, argument, is_kept in steps:
                if name == "drop":
                    del tensors[index]
                elif name not in READS:
                    result = OPS[name](tensors[index], tensors[argument] if name in BINARY else argument)
                    (close if name in INEXACT else tensors if is_kept else []).append(result)
            return tensors, close

        torch.compiler.reset()
        run = torch.compile(function, backend="npufuse", options={"backend": backend, "min_numel": min_numel})
        try:
            with mock.patch.object(partition, "CALL_BYTES", 0):
                expected, *actual = [_outcome(each, inputs, has_gradients) for each in (function, run, run)]
        except TorchRuntimeError:  # Fake tensors refuse a few calls that real ones take, before any backend is asked.
            break
        for exact, close in actual:
            assert_same(exact, expected[0], rtol=0, atol=0)
            torch.testing.assert_close(close, expected[1], rtol=2e-2, atol=2e-2, equal_nan=True)
    return npufuse.compiled_report()


def _wanting(tensors, has_gradients):
    return [x.requires_grad_(has_gradients and x.is_floating_point()) for x in tensors]


def _started(tensors, has_gradients):
    """A leaf could not be updated."""
    return [x * 1 if has_gradients else x for x in tensors]


def _outcome(function, inputs, has_gradients):
    """What must be exact, and what may be rounded otherwise. Only every other result gets a gradient."""
    given = _wanting(Run(inputs).tensors, has_gradients)
    tensors, close = function(*given)
    memories = [x.untyped_storage().data_ptr() for x in (*given, *tensors)]
    exact = [x.detach().clone() for x in (*given, *tensors)], list(map(memories.index, memories))
    gradients, outputs = [], [x for x in (*tensors, *close) if x.requires_grad][::-2]
    try:
        if outputs:
            sources = [x for x in given if x.requires_grad]
            gradients = torch.autograd.grad(sum(x.float().sum() for x in outputs), sources, materialize_grads=True)
    except RuntimeError as error:
        exact += (type(error).__name__,)
    return exact, ([x.detach() for x in close], gradients)


ENTRANCES = {"block": check, "compiled": check_compiled}


def sums_exactly(x):
    wide = x.double()
    return bool(((wide * 4).frac() == 0).all() and wide.abs().max() <= 16)


class Programs(RuleBasedStateMachine):
    backend, entrance = "auto", "block"
    totals: Counter

    inputs = None
    recent = st.integers(0, 5)  # Counted from the newest tensor, so that ops tend to form chains.
    variant = st.integers(0, 17)

    @initialize(shape=st.sampled_from(SHAPES), dtype=st.sampled_from(DTYPES), min_numel=st.sampled_from([0, 0, 0, 20]))
    def start(self, shape, dtype, min_numel):
        self.inputs, self.min_numel, self.program = [(shape, dtype), (shape, torch.float32)], min_numel, []
        self.eager = Run(self.inputs)

    def index(self, recent):
        return -1 - recent % len(self.eager.tensors)

    def emit(self, name, recent, argument=0):
        self.program.append((name, self.index(recent), argument))
        self.eager.step(*self.program[-1])

    @rule(name=st.sampled_from(list(VIEWS)), recent=recent, variant=variant, keep=st.booleans())
    def view(self, name, recent, variant, keep):
        self.replace(name, recent, variant, keep)

    @rule(name=st.sampled_from(list(UNARY)), recent=recent, variant=variant, keep=st.booleans())
    def compute(self, name, recent, variant, keep):
        self.replace(name, recent, variant, keep)

    def replace(self, name, recent, variant, keep):
        count, index = len(self.eager.tensors), self.index(recent)
        self.emit(name, recent, variant)
        if not keep and len(self.eager.tensors) > count:
            self.emit("drop", -index)

    @rule(name=st.sampled_from(list(IN_PLACE)), recent=recent, variant=variant)
    def overwrite(self, name, recent, variant):
        self.emit(name, recent, variant)

    @rule(name=st.sampled_from(list(BINARY)), recent=recent, other=recent)
    def combine(self, name, recent, other):
        tensors = self.eager.tensors
        x = tensors[self.index(recent)]
        fitting = [i for i in range(-1, -len(tensors) - 1, -1) if broadcasts(x.shape, tensors[i].shape)]
        self.emit(name, recent, fitting[other % len(fitting)])

    @rule(name=st.sampled_from([*SUMS, *INEXACT]), recent=recent, variant=variant)
    def reduce(self, name, recent, variant):
        x = self.eager.tensors[self.index(recent)]
        if sums_exactly(x) and x.element_size() >= 4:
            self.emit(name, recent, variant)

    @rule(name=st.sampled_from([*READS, "drop", "drop"]), recent=recent)
    def read_or_drop(self, name, recent):
        if len(self.eager.tensors) > 1:
            self.emit(name, recent)

    def teardown(self):
        if self.inputs:
            try:
                report = self.check()
            except Exception as error:
                error.add_note(f"{self.entrance}: ({self.inputs}, {self.program}, {self.backend!r}, {self.min_numel})")
                raise
            self.totals.update(programs=1, steps=len(self.program), fused=report.ops_fused, launches=report.launches)
            self.totals.update(unbuilt=sum(n for (_, why), n in report.fallbacks.items() if why.name == "BUILD_FAILED"))

    def check(self):
        return ENTRANCES[self.entrance](self.inputs, self.program, self.backend, self.min_numel)


def broadcasts(first, second):
    fits = all(a == b or 1 in (a, b) for a, b in zip(reversed(first), reversed(second), strict=False))
    return fits and prod(torch.broadcast_shapes(first, second)) < 2000


def run(programs, backend, number, steps=12, entrance="block"):
    """Returns the totals over all the programs."""
    machine = type("Programs", (Programs,), {"backend": backend, "entrance": entrance, "totals": Counter()})
    limits = settings(
        max_examples=programs,
        stateful_step_count=steps,
        deadline=None,
        phases=list(Phase) if entrance == "block" else [Phase.generate],  # Shrinking would trace for minutes.
        database=None,
        derandomize=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(number)(machine), settings=limits)
    return machine.totals


if __name__ == "__main__":
    count, backend, number, entrance = [*sys.argv[1:], *["auto", "0", "block"][len(sys.argv) - 2 :]]
    print(dict(run(int(count), backend, int(number), entrance=entrance)))
