"""A 16-bit matrix product and its pointwise epilogue in one launch, on cube cores and their vector cores."""

import struct
from bisect import bisect_right
from collections.abc import Sequence
from math import prod

from npufuse.backends.ascend.backend import Runtime
from npufuse.backends.ascend.codegen import parameters
from npufuse.backends.ascend.codegen.body import Body
from npufuse.backends.ascend.codegen.buffers import Buffers
from npufuse.backends.ascend.codegen.tiling import Tiling
from npufuse.backends.ascend.cube.limits import TILE_SIDE
from npufuse.backends.ascend.cube.render import render_cube
from npufuse.backends.base import Launch
from npufuse.backends.sizes import divide_up
from npufuse.ir.cube import SUMS, CubeGeometry, CubeKernel
from npufuse.ir.view import Shape, contiguous_strides, extent

_TILE_SLOTS = 2  # `tileSlots` in prelude/cube.h.
_VECTORS_PER_CUBE = 2


def render(kernel: CubeKernel) -> str:
    body = Body(kernel.epilogue)
    return render_cube(kernel, body, Buffers(body))


class CubeProgram:
    """A cube kernel that is built and loaded. Building one raises `BuildError` if it cannot be had."""

    def __init__(self, kernel: CubeKernel, runtime: Runtime) -> None:
        self._kernel, self._body, self._runtime = kernel, Body(kernel.epilogue), runtime
        buffers = Buffers(self._body)
        heights = range(1, TILE_SIDE // _VECTORS_PER_CUBE + 1)
        fitting = bisect_right(heights, False, key=lambda rows: not buffers.footprint.fits(rows, TILE_SIDE))
        self._rows = 1 << fitting.bit_length() - 1  # A power of two cuts a vector core's half of a tile evenly.
        self._spacing = buffers.footprint.spacing(self._rows, TILE_SIDE)
        self._binary = runtime.build(render_cube(kernel, self._body, buffers), kernel.name)

    @property
    def compiled(self) -> bool:
        return self._binary.compiled

    def bind(self, geometry: CubeGeometry) -> Launch:
        """The launch takes the addresses of `CubeCall.views`, and the values of `CubeCall.scalars`."""
        body, runtime, binary = self._body, self._runtime, self._binary
        epilogue, sizes, strides = body.kernel, geometry.epilogue.sizes, geometry.epilogue.strides
        ((blocks, walk),) = parameters.launches(body, geometry.epilogue, self._tiling(sizes))
        numbers = (geometry.depth, *geometry.factors[0], *geometry.factors[1])
        pack, pack_factors = parameters.per_call_layout(epilogue).pack, struct.Struct(f"<2Q{len(numbers)}q").pack
        workspace_bytes = blocks * _TILE_SLOTS * TILE_SIDE**2 * epilogue.operands[SUMS].dtype.size
        lengths = [
            dtype.size * extent(sizes, each) for (dtype, _), each in zip(epilogue.operands, strides, strict=True)
        ]
        lengths[SUMS] = workspace_bytes
        lengths += self._factor_bytes(geometry)
        loaded = [access.operand for access in (*body.streamed, *body.held) if access.operand != SUMS] + [-2, -1]
        stored = [SUMS, *(store.operand for store in epilogue.stores)]

        def launch(addresses: Sequence[int], scalars: Sequence[float]) -> int:
            workspace = runtime.workspace(workspace_bytes)
            places = [workspace.data_ptr(), *addresses]
            binary.launch(
                blocks,
                pack(*places[:-2], places[SUMS], *scalars) + walk + pack_factors(*places[-2:], *numbers),
                [(places[operand], lengths[operand]) for operand in loaded],
                [(places[operand], lengths[operand]) for operand in stored],
            )
            return 1

        return launch

    def _tiling(self, sizes: Shape) -> Tiling:
        """The walk is over the cube core's tiles. Only its rows are those that a vector core takes at a time."""
        extents = (*(1,) * (len(sizes) - 2), TILE_SIDE, TILE_SIDE)
        tiles = tuple(divide_up(size, each) for size, each in zip(sizes, extents, strict=True))
        return Tiling(
            extents=extents,
            row_axis=len(sizes) - 2,
            rows=self._rows,
            pitch=TILE_SIDE,
            tiles=tiles,
            paces=contiguous_strides(tiles),
            jobs=prod(tiles),
            sweeps=1,
            teams=min(prod(tiles), max(self._runtime.vector_cores // _VECTORS_PER_CUBE, 1)),
            parts=1,
            spacing=self._spacing,
        )

    def _factor_bytes(self, geometry: CubeGeometry) -> list[int]:
        *batch, rows, columns = geometry.epilogue.sizes
        matrices = (rows, geometry.depth), (geometry.depth, columns)
        return [
            self._kernel.dtype.size * extent((*batch, *(matrix[::-1] if transposed else matrix)), (*strides, 1))
            for matrix, transposed, strides in zip(matrices, self._kernel.transposed, geometry.factors, strict=True)
        ]
