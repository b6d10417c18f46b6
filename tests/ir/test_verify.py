"""The verifier names each rule that a kernel breaks."""

from dataclasses import replace

import pytest

from npufuse.ir.kernel import Instr, Kernel, Operand, Store, Stride
from npufuse.ir.prims import BF16, F32, I32
from npufuse.ir.verify import InvalidKernel, verify, verify_use
from npufuse.ir.view import View

WHOLE, PER_ROW = Operand(F32, (Stride.ANY, Stride.UNIT)), Operand(F32, (Stride.UNIT, Stride.ZERO))
LOAD = Instr("load", F32, (), 0)
ROW_SUM = Kernel((False, True), (WHOLE, PER_ROW), (), (LOAD, Instr("reduce_sum", F32, (0,))), (Store(1, 1),))
ROWS, SUMS = View(0, F32, 0, (3, 4), (4, 1)), View(1, F32, 0, (3, 4), (1, 0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reduced": (True, False, True)}, "three patterns"),
        ({"reduced": (False, False)}, "v1 has the wrong"),
        ({"body": (LOAD, Instr("neg", F32, (1,)))}, "not an earlier one"),
        ({"body": (LOAD, Instr("add", F32, (0,)))}, "v1 has the wrong"),
        ({"body": (Instr("load", I32, (), 0), LOAD)}, "v0 has the wrong"),
        ({"body": (LOAD, Instr("cast", BF16, (0,)), Instr("neg", BF16, (1,)))}, "v2 has the wrong"),
        ({"body": (LOAD, Instr("take", F32, (0,), 0))}, "v1 has the wrong"),
        ({"body": (LOAD, Instr("scalar", F32, (), 0))}, "v1 has the wrong"),
        ({"stores": ()}, "nothing is stored"),
        ({"stores": (Store(1, 0),)}, "varies along the row"),
        ({"stores": (), "column_sums": (Store(1, 0),)}, "cannot hold column sums"),
    ],
)
def test_a_broken_kernel(change, message):
    with pytest.raises(InvalidKernel, match=message):
        verify(replace(ROW_SUM, **change))


def test_a_broken_use():
    verify_use(ROW_SUM, [ROWS, SUMS])
    with pytest.raises(InvalidKernel, match="may overlap"):
        verify_use(ROW_SUM, [ROWS, SUMS._replace(buffer=0)])
    with pytest.raises(InvalidKernel, match="not what the kernel was made for"):
        verify_use(ROW_SUM, [ROWS._replace(strides=(8, 2)), SUMS])
