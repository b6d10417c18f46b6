"""Writes a cube kernel as Ascend C: the cube core's loop over tiles, and the vector cores' loop over their rows."""

from collections.abc import Iterator

from npufuse.backends.ascend.codegen.body import Body
from npufuse.backends.ascend.codegen.buffers import Buffers
from npufuse.backends.ascend.codegen.parameters import declarations
from npufuse.backends.ascend.codegen.render import (
    block,
    helpers,
    prelude,
    render_fetch,
    render_function,
    render_setup,
    render_visit,
    render_walk,
)
from npufuse.backends.ascend.codegen.vector import C_TYPES
from npufuse.ir.cube import SUMS, CubeKernel
from npufuse.ir.prims import BF16, F16, F32

_CONVERSIONS = {F16: "F322F16", BF16: "F322BF16", F32: "NoQuant"}
_SIDES = ("left", "right")


def render_cube(kernel: CubeKernel, body: Body, buffers: Buffers) -> str:
    """The parameters are the epilogue's, then the factors' addresses, the depth and `CubeGeometry.factors`."""
    rank = body.kernel.rank
    lines = [
        *render_walk(body),
        f"Visit<{rank}> tile = {{}};",
        *block("if ASCEND_IS_AIC", _cube_part(kernel)),
        *block("if ASCEND_IS_AIV", _vector_part(body, buffers)),
    ]
    groups = [*declarations(body.kernel), [*(f"GM_ADDR {side}" for side in _SIDES), "int64_t depth"]]
    for side in _SIDES:
        groups.append([*(f"int64_t {side}Stride{axis}" for axis in range(rank - 2)), f"int64_t {side}Pitch"])
    return prelude(*helpers(body), "cube.h") + render_function("__mix__(1, 2)", kernel.name, groups, lines)


def _cube_part(kernel: CubeKernel) -> Iterator[str]:
    sums, batch = kernel.epilogue.operands[SUMS].dtype, range(kernel.epilogue.rank - 2)
    dense_lines = ", ".join(str(flag).lower() for flag in (not kernel.transposed[0], kernel.transposed[1]))
    factors = [
        side + "".join(f" + tile.origin[{axis}] * {side}Stride{axis} * {kernel.dtype.size}" for axis in batch)
        for side in _SIDES
    ]
    yield "TPipe pipe;"
    yield f"Cube<{C_TYPES[kernel.dtype]}, {C_TYPES[sums]}, QuantMode_t::{_CONVERSIONS[sums]}, {dense_lines}> cube;"
    yield "cube.open(pipe);"
    yield "takeTiles(walk, GetBlockIdx());"
    yield from _each_tile(
        f"cube.multiply(tile, {factors[0]}, leftPitch,",
        f"              {factors[1]}, rightPitch, depth);",
        "cube.publish(tile, workspace, number);",
    )
    yield "cube.close(walk.visits);"


def _vector_part(body: Body, buffers: Buffers) -> Iterator[str]:
    rank, size = body.kernel.rank, body.kernel.operands[SUMS].dtype.size
    piece = [
        f"Visit<{rank}> visit = tile;",
        f"visit.origin[{rank - 2}] += row;",
        "visit.rows = smaller(walk.rows, end - row);",
        *block("", render_fetch(body, buffers, "visit")),
        *render_visit(body, buffers),
    ]
    yield from render_setup(body, buffers)
    yield "const int64_t block = GetBlockIdx() / 2, side = GetBlockIdx() % 2;"
    yield "takeTiles(walk, block);"
    yield from _each_tile(
        "// The sums are indexed like the whole product, so their address is set back by the tile's origin.",
        f"const int64_t origin = tile.origin[{rank - 2}] * tileSide + tile.origin[{rank - 1}];",
        f"address{SUMS} = workspace + (slotOffset(block, number) - origin) * {size};",
        "const int64_t end = (side + 1) * tile.rows / 2;",
        "awaitTile(number);",
        *block("for (int64_t row = side * tile.rows / 2; row < end; row += walk.rows)", piece),
        "releaseTile(number);",
    )


def _each_tile(*lines: str) -> list[str]:
    return block("for (int64_t number = 0; number < walk.visits; ++number)", ["walk.locate(tile, number);", *lines])
