"""A kernel's parameters: their declarations, and their values for each launch. Each is 8 bytes wide."""

import struct

from npufuse.backends.ascend.codegen.body import Body
from npufuse.backends.ascend.codegen.footprint import Spacing
from npufuse.backends.ascend.codegen.tiling import Tiling
from npufuse.backends.ascend.codegen.vector import LANE_GROUP
from npufuse.backends.sizes import round_up
from npufuse.ir.kernel import Geometry, Kernel, Stride

# The fields of `LoopAxis` and `TileWalk` in prelude/walk.h that come from the host, in their order there.
AXIS_FIELDS = ("size", "extent", "tiles", "pace")
WALK_FIELDS = (
    *("rowAxis", "rows", "pitch", *Spacing._fields, "jobs", "sweeps", "parts"),
    *("runs", "partials", "firstPass", "passes", "closing"),
)


def declarations(kernel: Kernel) -> list[list[str]]:
    """The parameters in order, in groups that belong together."""
    addresses = [f"GM_ADDR address{index}" for index in range(len(kernel.operands))] + ["GM_ADDR workspace"]
    groups = [[f"scalarBits{index}" for index in range(len(kernel.scalars))], *numbers(kernel)]
    return [addresses, *([f"int64_t {name}" for name in group] for group in groups if group)]


def numbers(kernel: Kernel) -> list[list[str]]:
    """The parameters that follow from the geometry."""
    strides = [
        [f"stride{operand}_{axis}" for axis in axes] + [f"rowStride{operand}"] for operand, axes in _strided(kernel)
    ]
    return [*strides, *([f"{name}{axis}" for name in AXIS_FIELDS] for axis in range(kernel.rank)), list(WALK_FIELDS)]


def takes_jobs(kernel: Kernel) -> bool:
    """Whether it has one last parameter: the address of a table of jobs, or 0."""
    return not kernel.column_sums


def per_call_layout(kernel: Kernel) -> struct.Struct:
    """Packs the addresses of the operands and the workspace, and the scalars, which all the rest follow."""
    return struct.Struct(f"<{len(kernel.operands) + 1}Q{scalar_format(kernel)}")


def scalar_format(kernel: Kernel) -> str:
    return "".join("f4x" if dtype.is_float else "q" for dtype in kernel.scalars)


def launches(body: Body, geometry: Geometry, tiling: Tiling) -> list[tuple[int, bytes]]:
    """For each launch, its number of blocks and the parameters that follow the scalars."""
    row_axis, parts = tiling.row_axis, tiling.parts
    shared: list[int] = []
    for operand, axes in _strided(body.kernel):
        strides = geometry.strides[operand]
        shared += [strides[axis] for axis in axes] + [0 if row_axis is None else strides[row_axis]]
    for axis in zip(geometry.sizes, tiling.extents, tiling.tiles, tiling.paces, strict=True):
        shared += axis
    shared += [0 if row_axis is None else 1 << row_axis, tiling.rows, tiling.pitch, *tiling.spacing, tiling.jobs]

    def launch(sweeps: int, cores: int, first_pass: int, passes: int, closing: bool) -> tuple[int, bytes]:
        numbers = [*shared, sweeps, cores, tiling.runs, parts if parts > 1 else 0, first_pass, passes, closing]
        return tiling.teams * cores, struct.pack(f"<{len(numbers)}q", *numbers)

    passes = body.last_pass + 1
    if parts == 1:
        return [launch(tiling.sweeps, 1, 0, passes if tiling.sweeps > 1 else 1, True)]
    # Results of whole rows are stored last and by one core, since the others may still read what they replace.
    closing = [launch(1, 1, body.depth + 1, 1, True)] if body.row_stores else []
    return [launch(tiling.sweeps, parts, number, 1, False) for number in range(passes)] + closing


def workspace_bytes(body: Body, tiling: Tiling) -> int:
    """The room for the slots that prelude/folds.h lays out."""
    lanes = tiling.rows if body.kernel.reduced[-1] else tiling.pitch
    slots = body.reductions * tiling.jobs * tiling.parts if tiling.parts > 1 else 0
    return slots * round_up(lanes, LANE_GROUP) * 4


def _strided(kernel: Kernel) -> list[tuple[int, list[int]]]:
    """The operands that have strides among the parameters, each with the axes of those."""
    moving = (
        [axis for axis, step in enumerate(steps) if step is Stride.ANY or (step and axis < kernel.rank - 1)]
        for _, steps in kernel.operands
    )
    return [(operand, axes) for operand, axes in enumerate(moving) if axes]
