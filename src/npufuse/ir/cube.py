"""A matrix product and the pointwise kernel after it as one launch, on hardware that has matrix and vector cores."""

from typing import NamedTuple

from npufuse.ir.kernel import Geometry, Kernel
from npufuse.ir.prims import DType
from npufuse.ir.view import Shape

SUMS = 0  # The operand through which the epilogue reads the cube core's tiles.


class CubeLimits(NamedTuple):
    dtypes: frozenset[DType]  # Of the factors.
    tile_side: int
    longest_pitch: int  # In elements, between the dense runs of a factor.
    longest_gap: int  # In bytes, between the rows of an operand of the epilogue.


class CubeKernel(NamedTuple):
    """Like `Kernel`, it holds no sizes. The epilogue's axes are the batch axes, then the rows and the columns.

    A launch takes the addresses of the epilogue's operands after `SUMS`, then those of the two factors.
    """

    epilogue: Kernel
    dtype: DType  # Of the factors.
    transposed: tuple[bool, bool]  # Whether each factor's columns, rather than its rows, are dense.

    @property
    def name(self) -> str:
        return self.epilogue.name


class CubeGeometry(NamedTuple):
    epilogue: Geometry
    depth: int
    factors: tuple[Shape, Shape]  # For each, the strides of the batch axes and then that between its dense runs.
