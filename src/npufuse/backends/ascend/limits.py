"""What one kernel can hold on an Atlas A2 or A3 vector core."""

from functools import lru_cache

from npufuse.backends.ascend.codegen.body import Body
from npufuse.backends.ascend.codegen.buffers import CAPACITY, Buffers
from npufuse.backends.ascend.codegen.tiling import MAX_COLUMNS
from npufuse.ir.costs import Costs
from npufuse.ir.kernel import Kernel, Limits
from npufuse.ir.prims import BF16, BOOL, F16, F32, I32, I64, PRIMITIVES

# The vector unit has no float64 or 8-bit arithmetic, and shifts only by a count that all lanes share.
_COMPUTED = frozenset({F32, I32, I64, BOOL})
_PRIMS = {name: each.dtypes & _COMPUTED for name, each in PRIMITIVES.items() if name not in ("shl", "shr")}


@lru_cache(maxsize=256)
def _holds_row(kernel: Kernel, columns: int) -> bool:
    return columns <= MAX_COLUMNS and Buffers(Body(kernel)).footprint.bytes(1, columns) <= CAPACITY


# Those of a 910B3: 1.2 TB/s, and 40 cores at 1.8 GHz that each take 64 elements in a cycle.
COSTS = Costs(byte=1 / 1.2e12, addition=1 / (40 * 1.8e9 * 64), launch=1e-5, eager_op=1e-5, build=3.0)

LIMITS = Limits(
    dtypes=frozenset({F32, F16, BF16, I32, I64, BOOL}),
    prims=_PRIMS,
    max_rank=6,
    # Every operand has two tiles on chip, so more operands mean transfers too short to fill the memory bus.
    max_loads=16,
    max_stores=8,
    max_scalars=32,
    max_cost=300,  # The instruction cache holds 32 KiB.
    strided_lanes=False,  # A transfer moves contiguous runs; a gather would take 32 bytes on chip per element.
    iota=frozenset({I32, I64}),
    max_iota=2**31 - 1,  # There is no 64-bit arithmetic.
    transposes=True,
    max_jobs=1024,
    max_matrix_side=65280,
    max_column_sums=4,  # Each keeps a tile on chip.
    holds_row=_holds_row,
)
