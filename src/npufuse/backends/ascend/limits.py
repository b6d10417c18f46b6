"""What one kernel can hold on an Atlas A2 or A3 vector core."""

from functools import lru_cache

from npufuse.backends.ascend.body import Body
from npufuse.backends.ascend.buffers import CAPACITY, Buffers
from npufuse.backends.ascend.tiling import MAX_COLUMNS
from npufuse.ir.kernel import Kernel, Limits
from npufuse.ir.prims import BF16, BOOL, F16, F32, I32, PRIMS, REDUCTIONS

# The vector unit has no 64-bit or 8-bit arithmetic, shifts only by a count that all lanes share, and reduces only
# floats.
_COMPUTED = frozenset({F32, I32, BOOL})
_PRIMS = {
    prim: types & ({F32} if prim in REDUCTIONS else _COMPUTED)
    for prim, (_, types) in PRIMS.items()
    if prim not in ("shl", "shr")
}


@lru_cache(maxsize=256)
def _holds_row(kernel: Kernel, columns: int) -> bool:
    return columns <= MAX_COLUMNS and Buffers(Body(kernel)).footprint.bytes(1, columns) <= CAPACITY


LIMITS = Limits(
    dtypes=frozenset({F32, F16, BF16, I32, BOOL}),
    prims=_PRIMS,
    max_rank=6,
    # Every operand has two tiles on chip, so more operands mean transfers too short to fill the memory bus.
    max_loads=16,
    max_stores=8,
    max_scalars=32,
    max_cost=300,  # The instruction cache holds 32 KiB.
    strided_lanes=False,  # A transfer moves contiguous runs; a gather would take 32 bytes on chip per element.
    max_matrix_side=65280,
    max_totals=4,  # Each keeps a tile on chip.
    holds_row=_holds_row,
)
