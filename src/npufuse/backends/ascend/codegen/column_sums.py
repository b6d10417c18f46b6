"""A kernel leaves partial rows in place of each column sum, and an ordinary column reduction then adds them up.

Atomic additions would save that launch, but their order, and so the last bits, would differ from run to run.
"""

from collections.abc import Callable, Sequence

import torch

from npufuse.backends.ascend.codegen.vector import LANE_GROUP
from npufuse.backends.base import Launch
from npufuse.backends.sizes import round_up
from npufuse.ir.kernel import Geometry, Instr, Kernel, Operand, Store, Stride
from npufuse.ir.prims import F32


def closing_kernel(count: int) -> Kernel:
    """Its operands are the partial rows of `count` column sums, and then the sums."""
    loads = [Instr("load", F32, (), index) for index in range(count)]
    sums = [Instr("reduce_sum", F32, (index,)) for index in range(count)]
    return Kernel(
        reduced=(True, False),
        operands=(Operand(F32, (Stride.ANY, Stride.UNIT)),) * count
        + (Operand(F32, (Stride.ZERO, Stride.UNIT)),) * count,
        scalars=(),
        body=(*loads, *sums),
        stores=tuple(Store(index, index) for index in range(count, 2 * count)),
        name="npufuse_column_sums",
    )


class PartialRows:
    """As `addToColumnSums` in prelude/folds.h lays them out. Each starts on 512 bytes, so runs share no block."""

    def __init__(self, sums: Sequence[Store], runs: int, columns: int) -> None:
        pitch = round_up(columns, LANE_GROUP)
        self._operands = [store.operand for store in sums]
        self.nbytes = runs * pitch * F32.size  # For one column sum.
        self.geometry = Geometry((runs, columns), ((pitch, 1),) * len(sums) + ((0, 1),) * len(sums))

    def around(self, sweep: Launch, close: Launch, allocate: Callable[[int], torch.Tensor]) -> Launch:
        """Runs `sweep` with the address of its partial rows for that of each sum, and then the closing kernel."""
        operands, nbytes = self._operands, self.nbytes

        def launch(addresses: Sequence[int], scalars: Sequence[float]) -> int:
            memory = allocate(len(operands) * nbytes)
            rows = {operand: memory.data_ptr() + index * nbytes for index, operand in enumerate(operands)}
            launches = sweep([rows.get(operand, address) for operand, address in enumerate(addresses)], scalars)
            return launches + close([*rows.values(), *[addresses[operand] for operand in operands]], ())

        return launch
