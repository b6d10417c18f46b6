"""Kernels for testing any backend: built by hand or at random, and launched against the interpreter."""

import math
import random

import torch

from npufuse.backends.interpreter import TORCH_DTYPES, interpret
from npufuse.ir.kernel import READS, Geometry, Instr, Kernel, Operand, Store, Stride
from npufuse.ir.prims import BOOL, COMPARISONS, F32, F64, I32, I64, REDUCTIONS, U8, cost
from npufuse.ir.verify import verify

PATTERNS = ("pointwise", "row", "column")
GUARD = 64  # Elements on each side of an operand that a launch must leave alone.
REACH = 30  # The largest offset of a generated `take`.

_STRIDES = {"0": Stride.ZERO, "1": Stride.UNIT, "s": Stride.ANY}


class Builder:
    """Axes are a string of `k` (kept) and `r` (reduced), and steps a string of `0`, `1` and `s` (any stride).

    Values are positions in the body. Loads widen their result, and stores narrow theirs.
    """

    def __init__(self, axes):
        self.reduced = tuple(axis == "r" for axis in axes)
        self.operands, self.scalars, self.body, self.stores, self.column_sums = [], [], [], [], []

    def dtype(self, value):
        return self.body[value].dtype

    def operand(self, dtype, steps):
        self.operands.append(Operand(dtype, tuple(_STRIDES[step] for step in steps)))
        return len(self.operands) - 1

    def load(self, operand):
        dtype = self.operands[operand].dtype
        return self.cast(self._append("load", dtype, attr=operand), dtype.wide)

    def input(self, dtype, steps):
        return self.load(self.operand(dtype, steps))

    def iota(self, dtype, steps):
        return self._append("iota", dtype, attr=self.operand(dtype, steps))

    def take(self, dtype, steps, offset):
        return self.cast(self._append("take", dtype, (offset,), self.operand(dtype, steps)), dtype.wide)

    def scalar(self, dtype):
        self.scalars.append(dtype)
        return self._append("scalar", dtype, attr=len(self.scalars) - 1)

    def const(self, number, dtype=F32):
        return self._append("const", dtype, attr=repr(float(number) if dtype.is_float else int(number)))

    def cast(self, value, dtype):
        if self.dtype(value) is F64 and dtype is U8:  # Eager goes through int64, whose low byte may differ.
            value = self.cast(value, I64)
        for step in (self.dtype(value).wide, dtype.wide, dtype):
            if step is not self.dtype(value) and self.dtype(value) is not dtype:
                value = self._append("cast", step, (value,))
        return value

    def op(self, prim, *args):
        return self._append(prim, BOOL if prim in COMPARISONS else self.dtype(args[-1]), args)

    def store(self, operand, value):
        self.stores.append(Store(operand, self.cast(value, self.operands[operand].dtype)))

    def output(self, value, steps, dtype=None):
        self.store(self.operand(dtype or self.dtype(value), steps), value)

    def total(self, value):
        self.column_sums.append(Store(self.operand(F32, "0" * (len(self.reduced) - 1) + "1"), value))

    def kernel(self):
        """The kernel, without the values that no output needs."""
        live = {store.value for store in self.stores + self.column_sums}
        for value in reversed(range(len(self.body))):
            if value in live:
                live.update(self.body[value].args)
        position = {value: index for index, value in enumerate(sorted(live))}
        body = [self.body[value]._replace(args=tuple(map(position.get, self.body[value].args))) for value in position]
        stores, totals = (
            tuple(Store(o, position[value]) for o, value in each) for each in (self.stores, self.column_sums)
        )
        kernel = Kernel(self.reduced, tuple(self.operands), tuple(self.scalars), tuple(body), stores, totals)
        verify(kernel)
        return kernel

    def _append(self, prim, dtype, args=(), attr=0):
        self.body.append(Instr(prim, dtype, args, attr))
        return len(self.body) - 1


def softmax(axes, steps):
    builder = Builder(axes)
    operand = builder.operand(F32, steps)
    x = builder.load(operand)
    e = builder.op("exp", builder.op("sub", x, builder.op("reduce_max", x)))
    builder.store(operand, builder.op("div", e, builder.op("reduce_sum", e)))
    return builder.kernel()


def running_statistic(axes, steps):
    builder = Builder(axes)
    x, running = builder.input(F32, "s1"), builder.operand(F32, steps)
    old, peak = builder.load(running), builder.op("reduce_max", x)
    builder.store(running, builder.op("add", old, peak))
    builder.output(builder.op("mul", builder.op("sub", x, peak), old), "s1")
    return builder.kernel()


def random_kernel(seed, pattern, limits, indexed=False):
    """A kernel within `limits` that has exactly one right answer, in whatever order its sums are taken.

    `pattern` is one of `PATTERNS` or, where the limits allow them, "totals". An `indexed` kernel has an `iota` or a
    `take`, or both.
    """
    rng = random.Random(f"{pattern} {seed}")
    while True:
        kernel = _Generator(rng, pattern, limits).generate(indexed)
        if _is_within(kernel, limits) and indexed == bool(_operands_of(kernel, "iota") | _operands_of(kernel, "take")):
            return kernel


def _operands_of(kernel, prim):
    return {instr.slot for instr in kernel.body if instr.prim == prim}


def _is_within(kernel, limits):
    loaded = {instr.slot for instr in kernel.body if instr.prim in READS}
    computed = [instr for instr in kernel.body if instr.args and instr.prim not in ("cast", "take")]
    return (
        kernel.rank <= limits.max_rank
        and len(loaded | {store.operand for store in kernel.outputs}) == len(kernel.operands)
        and len(loaded) <= limits.max_loads
        and len(kernel.outputs) <= limits.max_stores
        and len(kernel.scalars) <= limits.max_scalars
        and sum(cost(instr.prim) for instr in kernel.body) <= limits.max_cost
        and all(kernel.body[instr.args[-1]].dtype in limits.prims.get(instr.prim, ()) for instr in computed)
    )


class _Generator:
    def __init__(self, rng, pattern, limits):
        self.rng, self.limits = rng, limits
        kept, reduced = "k" * rng.choice((0, 1, 1, 2)), "r" * rng.choice((1, 1, 2))
        self.axes = {
            "pointwise": "k" * rng.randint(1, 4),
            "row": kept + reduced,
            "column": kept + reduced + "k",
            "totals": (kept or "k") + "r",
        }[pattern]
        self.total_count = rng.randint(1, limits.max_column_sums) if pattern == "totals" else 0
        self.builder = Builder(self.axes)
        wide = rng.random() < 0.3  # Most kernels have no 64-bit value, which lets a backend use more lanes.
        self.dtypes = sorted(dtype for dtype in limits.dtypes if wide or dtype.size < 8)
        self.numbers = [dtype for dtype in (F32, F32, I32, F64, I64) if dtype in self.dtypes]
        self.in_place = {True: [], False: []}  # Loaded operands that could take a per-element or a per-row store.
        self.values = []

    def generate(self, indexed):
        rng, builder = self.rng, self.builder
        self.values = [self._input(shape) for shape in ("element", *rng.choices(("element", "row", "any"), k=3))]
        self.values.append(builder.scalar(rng.choice(self.numbers)))
        if indexed and self.limits.iota:
            self.values.append(builder.iota(rng.choice(sorted(self.limits.iota)), self._steps(self._moves("any"))))
        if indexed and self.limits.take:
            self.values += [self._take(source) for source in rng.sample(self.values, 2)]
        element, rows = self._mix(self.values[0], self.values), []
        for _ in range(rng.randint(1, 3) if "r" in self.axes else 0):
            # Now and then the reduced value is one that does not vary along every reduced axis.
            source = rng.choice(self.values) if rng.random() < 0.2 else element
            rows.append(self._reduce(source))
            if rng.random() < 0.7:
                element = self._mix(element, [rows[-1], rng.choice(self.values)])
        if not rows or rng.random() < 0.7:
            self._store(element, per_element=True)
            if rng.random() < 0.4:
                self._store(rng.choice(self.values), per_element=True)
        for value in rows:
            if rng.random() < 0.5 or not (builder.stores or self.total_count):
                self._store(value, per_element=False)
        for _ in range(self.total_count):
            builder.total(self._convert(self._whole(rng.choice([element, rng.choice(self.values + rows)])), F32))
        return builder.kernel()

    def _moves(self, shape):
        return [self.rng.random() < 0.5 if shape == "any" else shape == "element" or axis == "k" for axis in self.axes]

    def _steps(self, moves):
        moving = [axis for axis, flag in enumerate(moves) if flag]
        is_strided = self.rng.random() < 0.25 and (self.limits.strided_lanes or not moves[-1])
        unit = self.rng.choice([*moving, None]) if is_strided else max(moving, default=None)
        return "".join("1" if axis == unit else "s" if flag else "0" for axis, flag in enumerate(moves))

    def _input(self, shape):
        operand = self.builder.operand(self.rng.choice(self.dtypes), self._steps(self._moves(shape)))
        if shape != "any":
            self.in_place[shape == "element" or "r" not in self.axes].append(operand)
        return self.builder.load(operand)

    def _take(self, source):
        builder, dtype = self.builder, self.rng.choice(sorted(self.limits.take))
        offset = builder.op("max", self._convert(source, dtype), builder.const(0, dtype))
        offset = builder.op("min", offset, builder.const(REACH, dtype))
        return builder.take(self.rng.choice(self.dtypes), self._steps(self._moves("any")), offset)

    def _mix(self, value, others):
        """Combines `value` with each of `others`, after an operation on that one alone, which may be hoisted."""
        rng, builder = self.rng, self.builder
        for other in others:
            dtype = rng.choice(self.numbers)
            a, b = self._convert(value, dtype), self._convert(other, dtype)
            if dtype.is_float and rng.random() < 0.5:
                b = builder.op("div", b, builder.op("add", builder.op("abs", b), builder.const(0.75, dtype)))
            prim = rng.choice(("add", "add", "add", "sub", "sub", "mul", "max", "min", "where"))
            if prim == "where":
                value = builder.op("where", builder.op(rng.choice(("lt", "le")), a, b), builder.op("neg", a), b)
            else:
                value = builder.op(prim, a, b)
            if rng.random() < 0.2:
                value = builder.cast(self._convert(value, narrow := rng.choice(self.dtypes)), narrow.wide)
        return value

    def _convert(self, value, dtype):
        """A cast that stays clear of the floats that no integer can hold."""
        builder, source = self.builder, self.builder.dtype(value)
        if source.is_float and not dtype.is_float:
            value = builder.op("where", builder.op("eq", value, value), value, builder.const(0, source))
            value = builder.op("max", builder.op("min", value, builder.const(30, source)), builder.const(-30, source))
        return builder.cast(value, dtype)

    def _reduce(self, value):
        prim, dtype = self.rng.choice(["reduce_sum", *sorted(REDUCTIONS)]), self.rng.choice(self.numbers)
        if prim == "reduce_sum" and dtype.is_float:
            value = self._whole(value)
        return self.builder.op(prim, self._convert(value, dtype))

    def _whole(self, value):
        """Small whole numbers add up without rounding."""
        return self._convert(self.builder.cast(value, F32), I32)

    def _store(self, value, per_element):
        builder, candidates = self.builder, self.in_place[per_element]
        if candidates and self.rng.random() < 0.5:
            operand = candidates.pop()
        else:
            dtype = self.rng.choice([builder.dtype(value), self.rng.choice(self.dtypes)])
            operand = builder.operand(dtype, self._steps(self._moves("element" if per_element else "row")))
        builder.store(operand, self._convert(value, builder.operands[operand].dtype))


def random_sizes(seed, rank, numel):
    """Sizes with a product near `numel`: some tiny, some at or beside a multiple of the vector width, one long."""
    rng = random.Random(f"{seed} {numel}")
    sizes = [1] * rank
    *short, long = rng.sample(range(rank), rank)
    for axis in short:
        sizes[axis] = min(rng.choice((1, 2, 3, 5, 16, 17, 64, 131)), max(numel // math.prod(sizes), 1))
    sizes[long] = max(numel // math.prod(sizes), 1) + rng.randrange(3)
    return tuple(sizes)


def layout(kernel, sizes, seed=None):
    """Strides that agree with each operand's steps: as dense as they allow or, given a seed, padded and permuted."""
    rng = random.Random(seed)
    all_strides = []
    for _, steps in kernel.operands:
        order = [axis for axis in reversed(range(kernel.rank)) if steps[axis] is Stride.ANY]
        if seed is not None and rng.random() < 0.3:
            rng.shuffle(order)
        strides, extent = [0] * kernel.rank, 1
        for axis in [axis for axis, step in enumerate(steps) if step is Stride.UNIT] + order:
            strides[axis] = extent + (rng.choice((0, 0, 1, 3)) if seed is not None and axis in order else 0)
            extent = strides[axis] * sizes[axis]
        all_strides.append(tuple(strides))
    tables = _operands_of(kernel, "take")
    reaches = tuple(REACH * (operand in tables) for operand in range(len(kernel.operands))) if tables else ()
    return Geometry(tuple(sizes), tuple(all_strides), reaches)


class Memory:
    """Random contents for each operand of a launch, with guard elements around it and in its gaps.

    The guard after a table holds its last `REACH` elements. An iota starts at `GUARD`.
    """

    def __init__(self, kernel, geometry, seed=0):
        generator = torch.Generator().manual_seed(seed)
        self.buffers, self.operands = [], []
        self.iotas = _operands_of(kernel, "iota")
        for (dtype, _), strides in zip(kernel.operands, geometry.strides, strict=True):
            extent = 1 + sum((size - 1) * stride for size, stride in zip(geometry.sizes, strides, strict=True))
            numbers = torch.randn(extent + 2 * GUARD, generator=generator, dtype=torch.float64) * 4
            buffer = numbers > 0 if dtype is BOOL else (numbers if dtype.is_float else numbers.long())
            if len(self.buffers) in self.iotas:
                buffer = torch.arange(len(numbers))
            self.buffers.append(buffer.to(TORCH_DTYPES[dtype]))
            self.operands.append(self.buffers[-1].as_strided(geometry.sizes, strides, GUARD))

    @property
    def addresses(self):
        return [GUARD * each.itemsize if at in self.iotas else each.data_ptr() for at, each in enumerate(self.operands)]


def check_launch(program, kernel, geometry, scalars=None, prepare=None, seed=0, rtol=0.0, atol=0.0):
    """Asserts that a launch leaves all memory as the interpreter does. `prepare` may edit the operands first."""
    if scalars is None:
        scalars = [1.25 + index if dtype.is_float else 3 + index for index, dtype in enumerate(kernel.scalars)]
    actual, expected = Memory(kernel, geometry, seed), Memory(kernel, geometry, seed)
    if prepare:
        prepare(*actual.operands)
        prepare(*expected.operands)
    assert program.bind(geometry)(actual.addresses, scalars) >= 1
    interpret(kernel, expected.operands, scalars)
    torch.testing.assert_close(
        actual.buffers,
        expected.buffers,
        rtol=rtol,
        atol=atol,
        equal_nan=True,
        msg=lambda message: f"{message}\n{kernel}\n{geometry}",
    )


def check_jobs(program, kernel, geometries):
    """Asserts that one launch of these jobs, each with its own scalars, leaves memory as the interpreter does."""
    actual, expected = ([Memory(kernel, each, seed) for seed, each in enumerate(geometries)] for _ in range(2))
    scalars = [[job + (1.25 if dtype.is_float else 3) for dtype in kernel.scalars] for job in range(len(geometries))]
    addresses = [address for memory in actual for address in memory.addresses]
    launches = program.bind_jobs(geometries)(addresses, [number for each in scalars for number in each])
    for got, wanted, numbers in zip(actual, expected, scalars, strict=True):
        interpret(kernel, wanted.operands, numbers)
        torch.testing.assert_close(got.buffers, wanted.buffers, rtol=0, atol=0, equal_nan=True)
    return launches
