"""Decides whether a matrix product and the pointwise kernel after it can be one cube kernel, and joins them."""

from math import prod
from typing import NamedTuple

from npufuse.ir.cube import SUMS, CubeGeometry, CubeKernel, CubeLimits
from npufuse.ir.kernel import Geometry, Instr, Kernel, Operand, Stride
from npufuse.ir.prims import BOOL, F32, DType
from npufuse.ir.stage import Vendor
from npufuse.ir.view import IOTA, AxisMap, Shape, View, may_overlap, same_elements
from npufuse.schedule.assemble import BodyBuilder, KernelCall
from npufuse.schedule.reindex import embed, split_at_strides

_TILES = IOTA - 1  # Stands for the memory through which the cube core passes its sums.


class CubeCall(NamedTuple):
    kernel: CubeKernel
    views: tuple[View, ...]  # The epilogue's operands after `SUMS`, then the two factors.
    scalars: tuple[int, ...]  # Positions in the table of launch scalars.
    geometry: CubeGeometry


def pair(product: Vendor, following: KernelCall, limits: CubeLimits, keep_product: bool = True) -> CubeCall | None:
    """One call with the effect of `product` and then of `following`, or None if the two do not qualify.

    Without `keep_product`, the product itself is not stored.
    """
    (left, right), result, kernel = product.loads[-2:], product.store, following.kernel
    is_plain = not any(kernel.reduced) and not any(instr.prim in ("iota", "take") for instr in kernel.body)
    layouts = _layout(left, limits), _layout(right, limits)
    loaded = [following.views[instr.slot] for instr in kernel.body if instr.prim == "load"]
    seen = next((view for view in loaded if view.buffer == result.buffer and same_elements(view, result)), None)
    if result.dtype not in limits.dtypes or not is_plain or layouts[0] is None or layouts[1] is None or seen is None:
        return None

    shape, own_axes = _split_rows(result, seen)
    if shape[-2] < result.shape[-2] and shape[-2] < limits.tile_side:
        return None  # Every tile would be short of rows.

    def as_product(view: View) -> View:
        return view.expand(result.shape).remap(shape, own_axes)

    stored = as_product(result)
    embedding = embed(stored, seen) if seen.numel == prod(seen.shape) else None
    if embedding is None or embedding.shape != shape:
        return None  # The epilogue broadcasts the product, or cuts its columns.
    views = [view.remap(shape, embedding.store_axes) for view in following.views]
    tile_strides = (*(0,) * (len(shape) - 2), limits.tile_side, 1)
    sums = View(_TILES, F32 if product.scalars else result.dtype, 0, shape, tile_strides)

    builder = BodyBuilder()
    head = _with_addend(result.dtype) if product.scalars else (Instr("load", result.dtype, (), SUMS),)
    addend = [as_product(view) for view in product.loads[:-2]]
    builder.write(stored, builder.append(head, [sums, *addend], product.scalars)[-1])
    values = builder.append(kernel.body, views, following.scalars)
    for operand, value in kernel.stores:
        builder.write(views[operand], values[value])
    written = [views[operand] for operand, _ in kernel.stores]
    stores = builder.stores([stored, *written] if keep_product else written)
    operands = builder.operands[1:]
    if not _is_safe([stored, *written], operands, [left, right], limits):
        return None

    epilogue = Kernel(
        reduced=(False,) * len(shape),
        operands=(Operand(sums.dtype, _strides(stored)), *(Operand(view.dtype, _strides(view)) for view in operands)),
        scalars=tuple(dtype for _, dtype in builder.scalars),
        body=tuple(builder.body),
        stores=stores,
        name=f"{kernel.name}_cube",
    )
    # A batch axis that was split off the rows moves the left factor, and not the right one.
    left_batch = as_product(left.narrow(len(left.shape) - 1, 0, 1)).strides[:-2]
    right_batch = as_product(right.narrow(len(right.shape) - 2, 0, 1)).strides[:-2]
    geometry = CubeGeometry(
        Geometry(shape, tuple(view.strides for view in builder.operands)),
        left.shape[-1],
        ((*left_batch, layouts[0][1]), (*right_batch, layouts[1][1])),
    )
    paired = CubeKernel(epilogue, result.dtype, (layouts[0][0], layouts[1][0]))
    return CubeCall(paired, (*operands, left, right), tuple(slot for slot, _ in builder.scalars), geometry)


def _with_addend(dtype: DType) -> tuple[Instr, ...]:
    """As in eager's `addmm`, the result is rounded once, and with a beta of 0 even a NaN addend has no effect."""
    sums, beta, alpha, addend, wide, scaled, zero, is_unused, nothing, term, product, total = range(12)
    return (
        Instr("load", F32, (), SUMS),
        Instr("scalar", F32, (), 0),
        Instr("scalar", F32, (), 1),
        Instr("load", dtype, (), 1),
        Instr("cast", F32, (addend,)),
        Instr("mul", F32, (wide, beta)),
        Instr("const", F32, (), "0.0"),
        Instr("eq", BOOL, (beta, zero)),
        Instr("const", F32, (), "-0.0"),
        Instr("where", F32, (is_unused, nothing, scaled)),
        Instr("mul", F32, (sums, alpha)),
        Instr("add", F32, (product, term)),
        Instr("cast", dtype, (total,)),
    )


def _layout(factor: View, limits: CubeLimits) -> tuple[bool, int] | None:
    """Whether a factor is transposed and how far apart its dense runs are, if the cube core can read it in place."""
    for transposed, (across, along) in enumerate(((-2, -1), (-1, -2))):
        pitch = factor.strides[across] if factor.shape[across] > 1 else 1
        if (factor.strides[along] == 1 or factor.shape[along] == 1) and 1 <= pitch <= limits.longest_pitch:
            return bool(transposed), pitch
    return None


def _split_rows(product: View, seen: View) -> tuple[Shape, AxisMap]:
    """The product's batch axes and rows, cut wherever the epilogue starts a new axis, and then its columns."""
    rows = product._replace(shape=product.shape[:-1], strides=product.strides[:-1])
    *batch, last = zip(*split_at_strides(rows, seen.strides), strict=True)
    pieces = [*[piece for piece in batch if piece[0] > 1], last, (product.shape[-1], (len(rows.shape), 1))]
    return tuple(size for size, _ in pieces), tuple((axis, step if size > 1 else 0) for size, (axis, step) in pieces)


def _strides(view: View) -> tuple[Stride, ...]:
    """An operand that moves along every longer axis is taken to move along those of size 1 too."""
    is_whole = all(stride or size == 1 for size, stride in zip(view.shape, view.strides, strict=True))
    strides = [Stride.ANY if stride or is_whole else Stride.ZERO for stride in view.strides]
    return (*strides[:-1], Stride.UNIT if strides[-1] else Stride.ZERO)


def _is_safe(written: list[View], operands: list[View], factors: list[View], limits: CubeLimits) -> bool:
    """Tiles finish in any order, so what one of them writes no other may touch."""
    return all(_is_tileable(view, limits) for view in operands) and not any(
        one.buffer == other.buffer and (one != other or other in factors) and may_overlap(one, other)
        for one in written
        for other in (*operands, *factors)
    )


def _is_tileable(view: View, limits: CubeLimits) -> bool:
    """Whether one copy can take several rows of a tile: they are dense, and the gap between them is not negative."""
    row_stride, lane_stride = view.strides[-2:]
    width = view.shape[-1] if lane_stride else 1
    return lane_stride <= 1 and (not row_stride or width <= row_stride <= limits.longest_gap // view.dtype.size)
