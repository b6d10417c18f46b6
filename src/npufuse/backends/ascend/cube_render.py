"""Writes a mixed kernel as Ascend C: the cube core's loop over tiles, and the vector cores' loop over their rows."""

import textwrap
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from npufuse.backends.ascend.body import Body
from npufuse.backends.ascend.buffers import INPUTS, OUTPUTS, TEMPORARIES, Buffers
from npufuse.backends.ascend.cube_pairing import SUMS, MixedKernel
from npufuse.backends.ascend.parameters import declarations
from npufuse.backends.ascend.render import (
    _areas,
    _block,
    _copy,
    _walk,
    prelude,
    render_prologue,
    render_sections,
    render_views,
)
from npufuse.backends.ascend.vector import C_TYPES
from npufuse.ir.prims import BF16, F16, F32

_CONVERSIONS = {F16: "F322F16", BF16: "F322BF16", F32: "NoQuant"}
_SIDES = ("left", "right")


@cache
def _cube_prelude() -> str:
    helpers = (Path(__file__).with_name("prelude") / "cube.h").read_text()
    return f"namespace npufuse {{\n\n{helpers}\n}}  // namespace npufuse\n"


def render_mixed(kernel: MixedKernel, body: Body, buffers: Buffers) -> str:
    """The parameters are the epilogue's, then the factors' addresses, the depth and `MixedGeometry.factors`."""
    rank = body.kernel.rank
    lines = [
        *(line for line in _walk(body) if "takeShare" not in line),
        f"Visit<{rank}> tile = {{}};",
        *_block("if ASCEND_IS_AIC", _cube_part(kernel)),
        *_block("if ASCEND_IS_AIV", _vector_part(body, buffers)),
    ]
    groups = [*declarations(body.kernel), [*(f"GM_ADDR {side}" for side in _SIDES), "int64_t depth"]]
    for side in _SIDES:
        groups.append([*(f"int64_t {side}Stride{axis}" for axis in range(rank - 2)), f"int64_t {side}Pitch"])
    parameters = textwrap.indent(",\n".join(", ".join(group) for group in groups), "    ")
    head = f'extern "C" __global__ __mix__(1, 2) void {kernel.name}(\n{parameters})'
    return "\n".join([prelude(False), _cube_prelude(), *_block(head, lines), ""])


def _cube_part(kernel: MixedKernel) -> Iterator[str]:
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
    # These name the views, so they come before the declarations.
    prologue, sections = list(render_prologue(body, buffers)), list(render_sections(body, buffers))
    piece = [
        f"Visit<{rank}> visit = tile;",
        f"visit.origin[{rank - 2}] += row;",
        "visit.rows = smaller(walk.rows, end - row);",
        "LocalTensor<uint8_t> inputs = inputQueue.AllocTensor<uint8_t>();",
        *(_copy("read", each, "visit", "", body, buffers) for each in body.streamed),
        "inputQueue.EnQue(inputs);",
        "inputs = inputQueue.DeQue<uint8_t>();",
        "LocalTensor<uint8_t> outputs = outputQueue.AllocTensor<uint8_t>();",
        *render_views(buffers, INPUTS),
        *render_views(buffers, OUTPUTS),
        *sections,
        "inputQueue.FreeTensor(inputs);",
        "outputQueue.EnQue(outputs);",
        "outputs = outputQueue.DeQue<uint8_t>();",
        *(_copy("write", each, "visit", "", body, buffers) for each in body.element_stores),
        "outputQueue.FreeTensor(outputs);",
    ]
    yield from _areas(buffers)
    yield from render_views(buffers, TEMPORARIES)
    yield from prologue
    yield "const int64_t block = GetBlockIdx() / 2, side = GetBlockIdx() % 2;"
    yield "takeTiles(walk, block);"
    yield from _each_tile(
        "// The sums are indexed like the whole product, so their address is set back by the tile's origin.",
        f"const int64_t origin = tile.origin[{rank - 2}] * tileSide + tile.origin[{rank - 1}];",
        f"address{SUMS} = workspace + (slotOffset(block, number) - origin) * {size};",
        "const int64_t end = (side + 1) * tile.rows / 2;",
        "awaitTile(number);",
        *_block("for (int64_t row = side * tile.rows / 2; row < end; row += walk.rows)", piece),
        "releaseTile(number);",
    )


def _each_tile(*lines: str) -> list[str]:
    return _block("for (int64_t number = 0; number < walk.visits; ++number)", ["walk.locate(tile, number);", *lines])
