"""The size-free kernel: what the scheduler produces and a backend renders."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from npufuse.ir.prims import REDUCTIONS, DType

READS = frozenset({"load", "iota", "take"})  # The instructions that name an operand.


class Instr(NamedTuple):
    """One value of a straight-line program. `args` are the positions of earlier values.

    Besides the entries of `PRIMITIVES`, `prim` may be:

    - `load`: the element of operand number `attr`
    - `iota`: the place of that element, which is never read: the operand's address over the size of its type (int32 or
      int64), plus each axis's index times the operand's stride
    - `take`: the element that lies `args[0]` (int32 or int64) elements past the one that `load` would read. That offset
      is between 0 and the operand's reach at every point of the nest, and the kernel stores nothing in the table.
    - `scalar`: launch scalar number `attr`, of a wide type other than bool
    - `const`: the number whose `repr` is `attr` (text keeps -0.0 apart from 0.0, and NaN equal to itself), of a wide
      type; a bool is 0 or 1
    - `cast`: `args[0]` converted as torch does. One side is narrow and the other its wide type, or both are wide.
    """

    prim: str
    dtype: DType
    args: tuple[int, ...] = ()
    attr: int | str = 0

    @property
    def number(self) -> float | int:
        """The value of a `const`."""
        return float(self.attr) if self.dtype.is_float else int(self.attr)

    @property
    def slot(self) -> int:
        """The operand of a `load`, `iota` or `take`, or the launch scalar of a `scalar`."""
        return int(self.attr)


class Stride(IntEnum):
    """What a kernel knows of a stride when it is compiled."""

    ZERO = 0
    UNIT = 1
    ANY = 2

    @classmethod
    def of(cls, stride: int) -> "Stride":
        return cls.ANY if stride > 1 else cls.UNIT if stride else cls.ZERO


class Operand(NamedTuple):
    """A strided window on memory, with a stride for each axis. One that is updated in place is loaded and stored."""

    dtype: DType
    strides: tuple[Stride, ...]


class Store(NamedTuple):
    operand: int
    value: int


@dataclass(frozen=True)
class Kernel:
    """A loop nest with no sizes, strides, addresses or scalar values in it.

    Axes run from outermost to innermost, and the last is the one to vectorise. `reduced` marks them in one of three
    patterns, where each group has at least one axis unless it is in brackets:

    - pointwise: kept
    - row reduction: [kept], reduced
    - column reduction: [kept], reduced, and one last kept axis

    Every reduction in `body` combines over all the reduced axes, and later values may use its result, at every element.
    A stored operand moves along every kept axis, and along either all reduced axes or none. Loads see memory as it was
    before the launch: a stored operand overlaps no other operand, but it may itself be loaded.

    A row reduction with a kept axis, and with no reduced axis but the last, may have `column_sums`. Each gives its
    operand the sum of a float32 value over all the kept axes. That operand is float32, moves along the last axis alone,
    overlaps no other and is not loaded. Such a kernel need not have `stores`.
    """

    reduced: tuple[bool, ...]
    operands: tuple[Operand, ...]
    scalars: tuple[DType, ...]
    body: tuple[Instr, ...]
    stores: tuple[Store, ...]
    column_sums: tuple[Store, ...] = ()
    name: str = field(default="npufuse_kernel", compare=False)  # A C identifier made from the names of the fused ops.

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.reduced, self.operands, self.scalars, self.body, self.stores, self.column_sums))

    @property
    def rank(self) -> int:
        return len(self.reduced)

    @property
    def outputs(self) -> tuple[Store, ...]:
        return self.stores + self.column_sums

    @cached_property
    def reduced_mask(self) -> int:
        return _mask(self.reduced)

    @cached_property
    def spans(self) -> tuple[int, ...]:
        """For each value, a bit mask of the axes along which it can vary."""
        spans: list[int] = []
        for instr in self.body:
            span = _mask(self.operands[instr.slot].strides) if instr.prim in READS else 0
            for arg in instr.args:
                span |= spans[arg]
            spans.append((1 << self.rank) - 1 & ~self.reduced_mask if instr.prim in REDUCTIONS else span)
        return tuple(spans)

    @cached_property
    def depths(self) -> tuple[int, ...]:
        """For each value, how many passes over the reduced axes must end before it is known."""
        depths: list[int] = []
        for instr in self.body:
            depths.append(max((depths[arg] for arg in instr.args), default=0) + (instr.prim in REDUCTIONS))
        return tuple(depths)

    def is_per_element(self, store: Store) -> bool:
        """Whether a store writes at every point of the loop nest, rather than once for each reduced row."""
        return all(self.operands[store.operand].strides)

    def __str__(self) -> str:
        lines = [f"kernel {self.name}({', '.join('reduced' if flag else 'kept' for flag in self.reduced)})"]
        for index, (dtype, steps) in enumerate(self.operands):
            lines.append(f"  operand {index}: {dtype}[{', '.join(step.name.lower() for step in steps)}]")
        for index, instr in enumerate(self.body):
            inputs = ", ".join(f"v{arg}" for arg in instr.args) or instr.attr
            table = f" in {instr.slot}" if instr.prim == "take" else ""
            lines.append(f"  v{index}: {instr.dtype} = {instr.prim} {inputs}{table}")
        lines += [f"  store {operand}, v{value}" for operand, value in self.stores]
        lines += [f"  column_sum {operand}, v{value}" for operand, value in self.column_sums]
        return "\n".join(lines)


def _mask(flags: Iterable[int]) -> int:
    return sum(1 << axis for axis, flag in enumerate(flags) if flag)


class Geometry(NamedTuple):
    """The sizes (each at least 1) and each operand's strides (in elements, never negative) for one use of a kernel."""

    sizes: tuple[int, ...]
    strides: tuple[tuple[int, ...], ...]
    reaches: tuple[int, ...] = ()  # Each operand's `View.reach`, or nothing if the kernel has no `take`.


class ShortRows(NamedTuple):
    """When a kernel whose last axis is short is better vectorised along another axis."""

    max_kept: int  # The length up to which a last axis is short,
    max_reduced: int  # and the same if it is reduced.
    min_other_size: int
    max_other_stride: int


@dataclass(frozen=True)
class Limits:
    """What one backend's kernels can hold. The gates and the scheduler stay within it."""

    dtypes: frozenset[DType]
    prims: Mapping[str, frozenset[DType]]  # The operand types in which each primitive is available.
    max_rank: int
    max_loads: int  # Operands that are loaded.
    max_stores: int
    max_scalars: int
    max_cost: int  # The sum of `prims.cost` over the body.
    strided_lanes: bool  # Whether an operand's stride along the last axis may be `ANY`.
    iota: frozenset[DType] = frozenset()  # The types in which `iota` is available.
    max_iota: int = 2**63 - 1
    transposes: bool = False  # Whether operands may be dense along a second axis instead of the last.
    take: frozenset[DType] = frozenset()  # The types that the offset of a `take` can have.
    max_jobs: int = 1  # The independent uses of one kernel that a launch can hold.
    reducing_jobs: bool = False  # Whether that goes for kernels that reduce, too. Never for those with column sums.
    transposes_products: bool = False  # Whether the vendor's GEMM may be asked for a product's transpose instead.
    max_matrix_side: int = 2**31 - 1  # The longest dense side of a matrix in a product.
    max_column_sums: int = 0  # They also count as stores.
    # Column sums take further launches, and each core writes a row for each. With less than this, that costs more than
    # the pass over memory that they save.
    min_column_sum_elements: int = 0
    min_rows_per_column_sum: int = 0
    short_rows: ShortRows | None = None  # It needs `strided_lanes`.
    # Whether a row of this length fits beside a kernel's column sums. The scheduler makes them only where it does.
    holds_row: Callable[[Kernel, int], bool] = lambda kernel, columns: True
