"""Decides whether a matrix product and the pointwise kernel after it can be one mixed kernel, and joins them."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from npufuse.ir.kernel import Geometry, Instr, Kernel, Operand, Store, Stride
from npufuse.ir.prims import BF16, BOOL, F16, F32, DType
from npufuse.ir.stage import Product
from npufuse.ir.view import AxisMap, Shape, View, may_overlap, same_elements

TILE_SIDE = 128  # `tileSide` in prelude/cube.h.
SUMS = 0  # The operand through which the epilogue reads the cube core's tiles.

_LONGEST_PITCH = 65535  # The copy into L1 has 16 bits for it.
_LONGEST_GAP = 2**32 - 1  # In bytes, between the rows of a copy to or from the unified buffer.


class MixedKernel(NamedTuple):
    """Like `Kernel`, it holds no sizes. The epilogue's axes are the batch axes, then the rows and the columns."""

    epilogue: Kernel
    dtype: DType  # Of the factors.
    transposed: tuple[bool, bool]  # Whether each factor's columns, rather than its rows, are dense.

    @property
    def name(self) -> str:
        return self.epilogue.name


class MixedGeometry(NamedTuple):
    epilogue: Geometry
    depth: int
    factors: tuple[Shape, Shape]  # For each, the strides of the batch axes and then that between its dense runs.


class MixedCall(NamedTuple):
    kernel: MixedKernel
    views: tuple[View, ...]  # The epilogue's operands after `SUMS`, then the two factors.
    scalars: tuple[int, ...]  # Positions in the table of launch scalars.
    geometry: MixedGeometry


def pair(
    product: Product, kernel: Kernel, views: Sequence[View], scalars: Sequence[int], keep_product: bool = True
) -> MixedCall | None:
    """One call with the effect of `product` and then of `kernel` on `views`, or None if the two do not qualify.

    Without `keep_product`, the product itself is not stored.
    """
    left, right = product.loads[-2:]
    result = product.store
    if result.dtype not in (F16, BF16) or any(kernel.reduced):
        return None
    if any(instr.prim in ("iota", "take") for instr in kernel.body):
        return None
    layouts = _layout(left), _layout(right)
    loaded = [views[instr.slot] for instr in kernel.body if instr.prim == "load"]
    seen = next((view for view in loaded if view.buffer == result.buffer and same_elements(view, result)), None)
    if layouts[0] is None or layouts[1] is None or seen is None:
        return None

    shape, own_axes = _split_axes(result, seen)
    if shape[-2] < min(result.shape[-2], TILE_SIDE):
        return None  # Every tile would be short of rows.

    def as_product(view: View) -> View:
        return view.expand(result.shape).remap(shape, own_axes)

    stored = as_product(result)
    axes = _find_axes(stored, seen)
    if axes is None:
        return None
    joiner = _Joiner(stored, F32 if product.scalars else result.dtype)
    joiner.add_product(as_product(product.loads[0]) if product.scalars else None, len(scalars))
    joiner.add_epilogue(kernel, [view.remap(shape, axes) for view in views], keep_product)
    if not joiner.is_safe([left, right]):
        return None

    operands = list(joiner.operands)
    epilogue = Kernel(
        reduced=(False,) * len(shape),
        operands=(Operand(joiner.body[0].dtype, _steps(stored)), *(Operand(v.dtype, _steps(v)) for v in operands)),
        scalars=kernel.scalars + (F32,) * len(product.scalars),
        body=tuple(joiner.body),
        stores=tuple(Store(joiner.operands[view], value) for view, value in joiner.stores.items()),
        name=f"{kernel.name}_mixed",
    )

    # A batch axis that was split off the rows moves the left factor, and not the right one.
    left_batch = as_product(left.narrow(len(left.shape) - 1, 0, 1)).strides[:-2]
    right_batch = as_product(right.narrow(len(right.shape) - 2, 0, 1)).strides[:-2]

    slot_strides = (*(0,) * (len(shape) - 2), TILE_SIDE, 1)
    geometry = MixedGeometry(
        Geometry(shape, (slot_strides, *(view.strides for view in operands))),
        left.shape[-1],
        ((*left_batch, layouts[0][1]), (*right_batch, layouts[1][1])),
    )
    mixed = MixedKernel(epilogue, result.dtype, (layouts[0][0], layouts[1][0]))
    return MixedCall(mixed, (*operands, left, right), (*scalars, *product.scalars), geometry)


def _layout(factor: View) -> tuple[bool, int] | None:
    """Whether a factor is transposed and how far apart its dense runs are, if the cube core can read it in place."""
    for transposed, (across, along) in enumerate(((-2, -1), (-1, -2))):
        pitch = factor.strides[across] if factor.shape[across] > 1 else 1
        if (factor.strides[along] == 1 or factor.shape[along] == 1) and 1 <= pitch <= _LONGEST_PITCH:
            return bool(transposed), pitch
    return None


def _split_axes(product: View, seen: View) -> tuple[Shape, AxisMap]:
    """The product's batch axes and rows, cut wherever the epilogue starts a new axis, and then its columns."""
    *outer, (columns, _) = zip(product.shape, product.strides, strict=True)
    pieces = []
    for axis, (size, stride) in enumerate(outer):
        for cut in sorted(seen.strides, reverse=True):
            if 0 < stride < cut < size * stride and cut % stride == 0 and size * stride % cut == 0:
                pieces.append((size * stride // cut, axis, cut // stride))
                size = cut // stride
        if size > 1 or axis == len(outer) - 1:
            pieces.append((size, axis, int(size > 1)))
    pieces.append((columns, len(outer), int(columns > 1)))
    return tuple(size for size, _, _ in pieces), tuple((axis, step) for _, axis, step in pieces)


def _find_axes(product: View, seen: View) -> AxisMap | None:
    """Undoes the collapsing of the epilogue's axes. Each axis of the product must lie within one of them."""
    if seen.numel != prod(seen.shape):
        return None  # The epilogue broadcasts the product.
    axes = []
    for size, stride in zip(product.shape, product.strides, strict=True):
        within = [
            (axis, stride // step)
            for axis, (length, step) in enumerate(zip(seen.shape, seen.strides, strict=True))
            if step and stride % step == 0 and size * stride <= length * step
        ]
        if size > 1 and not within:
            return None
        axes.append(within[0] if size > 1 else (0, 0))
    return tuple(axes)


def _steps(view: View) -> tuple[Stride, ...]:
    """An operand that moves along every longer axis is taken to move along those of size 1 too."""
    is_whole = all(stride or size == 1 for size, stride in zip(view.shape, view.strides, strict=True))
    steps = [Stride.ANY if stride or is_whole else Stride.ZERO for stride in view.strides]
    return (*steps[:-1], Stride.UNIT if steps[-1] else Stride.ZERO)


class _Joiner:
    """Writes the epilogue's body behind the instructions that turn the cube core's sums into the product."""

    def __init__(self, product: View, sums: DType) -> None:
        self.product = product
        self.body = [Instr("load", sums, (), SUMS)]
        self.operands: dict[View, int] = {}
        self.stores: dict[View, int] = {}
        self._loads: dict[View, int] = {}

    def _add(self, prim: str, dtype: DType, *args: int, attr: int | str = 0) -> int:
        self.body.append(Instr(prim, dtype, args, attr))
        return len(self.body) - 1

    def _operand(self, view: View) -> int:
        return self.operands.setdefault(view, len(self.operands) + 1)

    def _load(self, view: View) -> int:
        if view not in self._loads:
            self._loads[view] = self._add("load", view.dtype, attr=self._operand(view))
        return self._loads[view]

    def add_product(self, addend: View | None, first_scalar: int) -> None:
        """As in eager's `addmm`, the result is rounded once, and with a beta of 0 even a NaN addend has no effect."""
        if addend is not None:
            beta, alpha = (self._add("scalar", F32, attr=first_scalar + index) for index in range(2))
            term = self._add("mul", F32, self._add("cast", F32, self._load(addend)), beta)
            is_unused = self._add("eq", BOOL, beta, self._add("const", F32, attr="0.0"))
            term = self._add("where", F32, is_unused, self._add("const", F32, attr="-0.0"), term)
            self._add("cast", self.product.dtype, self._add("add", F32, self._add("mul", F32, 0, alpha), term))
        self._loads[self.product] = len(self.body) - 1

    def add_epilogue(self, kernel: Kernel, views: Sequence[View], keep_product: bool) -> None:
        values: list[int] = []
        for instr in kernel.body:
            if instr.prim == "load":
                values.append(self._load(views[instr.slot]))
            else:
                values.append(self._add(instr.prim, instr.dtype, *(values[a] for a in instr.args), attr=instr.attr))
        if keep_product:
            self.stores[self.product] = self._loads[self.product]
        self.stores.update((views[operand], values[value]) for operand, value in kernel.stores)
        for view in self.stores:
            self._operand(view)

    def is_safe(self, factors: list[View]) -> bool:
        """Tiles finish in any order, so what one of them writes no other may touch."""
        written = {*self.stores, self.product}
        others = [*self.operands, *factors]
        return all(map(_is_tileable, self.operands)) and not any(
            one.buffer == other.buffer and (one != other or other in factors) and may_overlap(one, other)
            for one in written
            for other in others
        )


def _is_tileable(view: View) -> bool:
    """Whether one copy can take several rows of a tile: they are dense, and the gap between them is not negative."""
    row_stride, lane_stride = view.strides[-2:]
    width = view.shape[-1] if lane_stride else 1
    return lane_stride <= 1 and (not row_stride or width <= row_stride <= _LONGEST_GAP // view.dtype.size)
