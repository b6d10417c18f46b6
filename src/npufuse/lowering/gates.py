"""Judges a lowered call by what a backend can run. Each gate is a function of metadata alone, and gives its reason."""

from collections.abc import Iterable

from npufuse.ir.axes import arrange, is_loadable, reduced_axes
from npufuse.ir.kernel import Limits
from npufuse.ir.prims import PRIMITIVES, cost
from npufuse.ir.stage import Node, Stage, Vendor
from npufuse.ir.view import IOTA
from npufuse.refusal import Refusal


def refuse(nodes: Iterable[Node], limits: Limits) -> Refusal | None:
    # The like members of a foreach call share their bodies, and one stands for all.
    for node in {id(node.body) if isinstance(node, Stage) else id(node): node for node in nodes}.values():
        if isinstance(node, Vendor) and not node.is_product:
            continue
        for view in (node.store, *node.loads):
            if view.dtype not in (limits.iota if view.buffer == IOTA else limits.dtypes):
                return Refusal.HARDWARE_DTYPE
            if view.buffer == IOTA and view.end // view.dtype.size - 1 > limits.max_iota:
                return Refusal.HARDWARE_DTYPE
        if isinstance(node, Vendor):
            reason = _refuse_sides(node, limits)
        else:
            reason = _refuse_dtypes(node, limits) or _refuse_size(node, limits) or _refuse_strides(node, limits)
        if reason:
            return reason
    return None


def _refuse_sides(product: Vendor, limits: Limits) -> Refusal | None:
    for view in product.loads[-2:]:
        is_transposed = view.strides[-2] == 1 and view.strides[-1] != 1
        if view.shape[-2 if is_transposed else -1] > limits.max_matrix_side:
            return Refusal.MATRIX_SHAPE
    return None


def _refuse_dtypes(stage: Stage, limits: Limits) -> Refusal | None:
    for prim, dtype, args, _ in stage.body:
        if dtype not in limits.dtypes:
            return Refusal.HARDWARE_DTYPE
        if prim == "take" and stage.body[args[0]].dtype not in limits.take:
            return Refusal.INDEXED_LOAD
        if prim in PRIMITIVES and stage.body[args[-1]].dtype not in limits.prims.get(prim, ()):
            return Refusal.HARDWARE_DTYPE
    return None


def _refuse_size(stage: Stage, limits: Limits) -> Refusal | None:
    fits = len(stage.loads) <= limits.max_loads and len(stage.scalars) <= limits.max_scalars
    return None if fits and sum([cost(instr.prim) for instr in stage.body]) <= limits.max_cost else Refusal.TOO_BIG


def _refuse_strides(stage: Stage, limits: Limits) -> Refusal | None:
    views, reduced = (stage.store, *stage.loads), reduced_axes(stage)
    if is_loadable(views, reduced, limits):
        return None
    return Refusal.RANK if len(arrange(views, reduced)[0]) > limits.max_rank else Refusal.INNER_STRIDE
