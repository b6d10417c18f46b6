"""Collects the nodes of one call while its op is lowered."""

from collections.abc import Collection, Sequence
from math import prod
from typing import NamedTuple

from npufuse.ir.axes import collapsed
from npufuse.ir.conventions import Conventions
from npufuse.ir.costs import Costs
from npufuse.ir.expr import Array, Scalar, Value, apply, broadcast, number
from npufuse.ir.kernel import READS, Instr
from npufuse.ir.prims import I32, I64, DType
from npufuse.ir.stage import Node, Run, Stage, Vendor
from npufuse.ir.view import IOTA, Shape, View, contiguous_strides
from npufuse.refusal import Refusal, Refused


class IndexRange(NamedTuple):
    """Each element of an argument is at least `low` and below `high`, or is `ignored`. Else PyTorch gets the call."""

    view: View
    low: int
    high: float
    ignored: Scalar | int | None


class Trace:
    """Buffers and scalars are numbered within the call: its arguments first, then what lowering adds."""

    def __init__(self, dtypes: Collection[DType], costs: Costs, conventions: Conventions) -> None:
        self.dtypes = dtypes  # Those that the backend has.
        self.costs, self.conventions = costs, conventions
        self.arrays: list[Array] = []
        self.nodes: list[Node] = []
        self.scalars: list[float] = []
        self.index_checks: list[IndexRange] = []
        self.target: Array | None = None  # Where an in-place or out= call wants its result.

    def array(self, shape: Shape, dtype: DType, strides: Shape | None = None) -> Array:
        """A buffer of its own, row-major unless `strides` says otherwise."""
        shape = tuple(shape)
        strides = contiguous_strides(shape) if strides is None else strides
        self.arrays.append(Array(View(len(self.arrays), dtype, 0, shape, strides)))
        return self.arrays[-1]

    def scalar(self, sample: float, dtype: DType | None = None) -> Scalar:
        self.scalars.append(sample)
        return Scalar(len(self.scalars) - 1, sample, dtype)

    def size(self, value: float, dtype: DType) -> Value:
        """A number that follows from the shapes. It is passed at launch, so that new shapes compile nothing."""
        return number(self.scalar(value), dtype)

    def iota(self, shape: Shape, axis: int, dtype: DType = I64) -> Array:
        """Each element's index along `axis`, in int32 or int64. It is computed, not read."""
        if dtype is I32 and shape[axis] > 2**31:
            raise Refused(Refusal.SCALAR)
        strides = [0] * len(shape)
        strides[axis] = 1
        return Array(View(IOTA, dtype, 0, tuple(shape), tuple(strides)))

    def take(self, start: Array, offset: Value, reach: int) -> Value:
        """The elements that lie `offset` past those of `start`. The two broadcast, and 0 <= offset <= reach."""
        shape = broadcast(start.shape, offset.shape)
        if offset.dtype not in (I32, I64) or (offset.dtype is I32 and reach >= 2**31):
            raise Refused(Refusal.DTYPE)
        if not reach:
            return start.expand(shape)
        return Value("take", start.dtype, (offset,), start.view._replace(reach=reach), shape)

    def gather(self, table: Array, indices: dict[int, Value]) -> Value:
        """`table` with each of these axes indexed by a value, which broadcasts against the table's other axes."""
        terms, reach = [], 0
        for axis, index in indices.items():
            axis %= len(table.shape)
            size, stride = table.shape[axis], table.strides[axis]
            if not size:
                raise Refused(Refusal.EMPTY)
            terms.append(index if stride == 1 else index * self.size(stride, index.dtype))
            reach += (size - 1) * stride
            table = table.narrow(axis, 0, 1)
        return self.take(table, sum(terms[1:], terms[0]), reach)

    def check_indices(self, indices: Array, low: int, high: float, ignored: Scalar | int | None = None) -> None:
        self.index_checks.append(IndexRange(indices.view, low, high, ignored))

    def write(self, target: Array, value: Value) -> Array:
        if value.shape != target.shape and broadcast(value.shape, target.shape) != target.shape:
            raise Refused(Refusal.ARGUMENTS)
        if 0 not in target.shape:
            self._add_stage(value.to(target.dtype), target.view)
        return target

    def result(self, value: Value, dtype: DType, strides: Shape | None = None) -> Array:
        """Stores a result of the call, rounded to `dtype`. A target must have its shape and dtype."""
        if self.target is None:
            return self.write(self.array(value.shape, dtype, strides), value)
        if value.shape != self.target.shape or dtype is not self.target.dtype:
            raise Refused(Refusal.ARGUMENTS)
        return self.write(self.target, value)

    def reduce(self, prim: str, value: Value, axes: Collection[int]) -> Array:
        """Combines `value` over `axes`, which stay in the shape with size 1."""
        if 0 in value.shape:
            raise Refused(Refusal.EMPTY)
        target = self.array(tuple(1 if axis in axes else size for axis, size in enumerate(value.shape)), value.dtype)
        if target.shape == value.shape:
            return self.write(target, value + 0 if prim == "reduce_sum" else value)  # Eager's sum of -0.0 is 0.0.
        self._add_stage(apply(prim, value), target.view.expand(value.shape))
        return target

    def sum(self, value: Value, axes: Collection[int]) -> Array:
        return self.reduce("reduce_sum", value, axes)

    def mean(self, value: Value, axes: Collection[int]) -> Value:
        return self.sum(value, axes) / self.size(prod(value.shape[axis] for axis in axes), value.dtype)

    def product(self, target: View, loads: tuple[View, ...], scalars: tuple[Scalar, ...] = ()) -> None:
        self.nodes.append(Vendor(loads, target, tuple(scalar.slot for scalar in scalars)))

    def vendor(self, run: Run, target: Array, operands: Sequence[Array], scalars: Sequence[Scalar] = ()) -> Array:
        """Has `run` fill `target`. If it reads what `target` held before, `target` must be among the operands."""
        loads = tuple(operand.view for operand in operands)
        self.nodes.append(Vendor(loads, target.view, tuple(scalar.slot for scalar in scalars), run=run))
        return target

    def _add_stage(self, result: Value, store: View) -> None:
        body: list[Instr] = []
        positions: dict[Value, int] = {}
        loads: dict[View, int] = {}
        scalars: dict[int, int] = {}

        def visit(value: Value) -> int:
            if value not in positions:
                attr = value.attr
                if value.prim in READS:
                    attr = loads.setdefault(attr.expand(store.shape), len(loads))
                elif value.prim == "scalar":
                    attr = scalars.setdefault(attr, len(scalars))
                body.append(Instr(value.prim, value.dtype, tuple([visit(arg) for arg in value.args]), attr))
                positions[value] = len(body) - 1
            return positions[value]

        visit(result)
        self.nodes.append(collapsed(Stage(tuple(body), tuple(loads), store, tuple(scalars))))
