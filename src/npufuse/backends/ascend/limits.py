"""What one kernel can hold on an Atlas A2 or A3 vector core, and what it costs there."""

from functools import lru_cache

from npufuse.backends.ascend.codegen.body import Body
from npufuse.backends.ascend.codegen.buffers import Buffers
from npufuse.backends.ascend.codegen.primitives import PRIMITIVES as INSTRUCTIONS
from npufuse.backends.ascend.codegen.tiling import MAX_COLUMNS
from npufuse.backends.ascend.codegen.vector import COLUMN, FLOAT, INT, MASK, TILE, Code
from npufuse.backends.ascend.rates import (
    HOST_LAUNCH_SECONDS,
    HOST_OP_SECONDS,
    INSTRUCTION_CYCLES,
    L2_BANDWIDTH,
    L2_BYTES,
    REPEAT_LANES,
    Chip,
)
from npufuse.ir.costs import Costs
from npufuse.ir.kernel import Kernel, Limits
from npufuse.ir.prims import BF16, BOOL, F16, F32, I32, I64, PRIMITIVES, REDUCTIONS, Kind

# The vector unit has no float64 or 8-bit arithmetic, and shifts only by a count that all lanes share.
_COMPUTED = frozenset({F32, I32, I64, BOOL})
_PRIMS = {name: each.dtypes & _COMPUTED for name, each in PRIMITIVES.items() if name not in ("shl", "shr")}


@lru_cache(maxsize=256)
def _holds_row(kernel: Kernel, columns: int) -> bool:
    return columns <= MAX_COLUMNS and Buffers(Body(kernel)).footprint.fits(1, columns)


_USUAL_REPEATS = 80  # In a tile. They share each instruction's fixed cost.
_FIXED = INSTRUCTION_CYCLES / _USUAL_REPEATS


def _additions(name: str) -> float:
    """How many times an addition's cycles the instructions of a primitive take."""
    code, primitive = Code(TILE, Code(COLUMN)), PRIMITIVES[name]
    args = [code.fresh(FLOAT if F32 in primitive.dtypes else INT) for _ in range(primitive.arity)]
    if primitive.kind is Kind.SELECTION:
        args[0] = code.fresh(MASK)
    INSTRUCTIONS[name](*args)
    return sum(call.cycles + _FIXED for call in code.usual_calls) / (1 + _FIXED)


_CHIP = Chip()
COSTS = Costs(
    byte=1 / _CHIP.bandwidth,
    addition=(1 + _FIXED) / (_CHIP.cores * _CHIP.hertz * REPEAT_LANES),
    launch=HOST_LAUNCH_SECONDS,
    eager_op=HOST_OP_SECONDS,
    build=3.0,  # A guess.
    cache_bytes=L2_BYTES,
    cached_byte=1 / L2_BANDWIDTH,
    reread_bytes=512 << 10,  # A guess, far below the second-level cache, because the results stream through it too.
    # Two vector cores share a cube unit. That products reach 3/4 of its peak is a guess.
    multiply_add=1 / (0.75 * _CHIP.cores / 2 * _CHIP.hertz * 16**3),
    # A reduction folds a tile, and its result is spread over one again.
    primitives={name: _additions(name) for name in INSTRUCTIONS} | dict.fromkeys(REDUCTIONS, 2.5),
    vendor_is_memory_bound=True,
    foreach_members=12,
)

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
    transposes=True,
    iota=frozenset({I32, I64}),
    max_iota=2**31 - 1,  # It is computed in 32 bits.
    # Only the scalar unit can give a transfer its address, so each index would be a stall and a transfer of its own.
    take=frozenset(),
    max_jobs=1024,
    reducing_jobs=True,
    transposes_products=True,
    max_matrix_side=65280,
    max_column_sums=4,  # Each keeps a tile on chip.
    min_column_sum_elements=1 << 18,
    # For each sum, some 40 cores write a row of floats that is read again. That is as many bytes as 160 16-bit rows.
    min_rows_per_column_sum=160,
    holds_row=_holds_row,
)
