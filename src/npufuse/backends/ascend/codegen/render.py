"""Writes a kernel as Ascend C: the loop that takes tiles through the queues, and the pieces that it is made of."""

import textwrap
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from npufuse.backends.ascend.codegen.access import Access
from npufuse.backends.ascend.codegen.body import Body, Section
from npufuse.backends.ascend.codegen.buffers import INPUTS, OUTPUTS, QUEUE_BUFFERS, TEMPORARIES, Buffers
from npufuse.backends.ascend.codegen.parameters import AXIS_FIELDS, WALK_FIELDS, declarations, numbers, takes_jobs
from npufuse.backends.ascend.codegen.vector import C_TYPES, TILE, Room, Tensor
from npufuse.ir.kernel import Kernel

_PRELUDE = Path(__file__).with_name("prelude")


def render(body: Body, buffers: Buffers) -> str:
    kernel = body.kernel
    fetch = ["walk.locate(ahead, number);", *render_fetch(body, buffers, "ahead")]
    loop = [
        f"const Visit<{kernel.rank}> visit = ahead;",
        *block("if (number < walk.visits)", fetch),
        "if (number == 0) continue;",
        *render_visit(body, buffers),
    ]
    lines = [
        "int64_t block = GetBlockIdx(), blocks = GetBlockNum();",
        *(block("if (table)", _job(kernel)) if takes_jobs(kernel) else ()),
        *render_walk(body),
        "walk.takeShare(block, blocks);",
        *render_setup(body, buffers),
        f"Visit<{kernel.rank}> ahead = {{}};",
        "// Each round starts to read the next tile, then computes the one that the round before it read.",
        *block("for (int64_t number = 0; number <= walk.visits; ++number)", loop),
    ]
    needs = {
        "jobs.h": takes_jobs(kernel),
        "lanes.h": bool(body.instructions & {"fillIota", "transposeTile"}),
        "folds.h": bool(body.reductions or kernel.column_sums),
    }
    parameters = declarations(kernel) + ([["GM_ADDR table"]] if takes_jobs(kernel) else [])
    helpers = prelude(*(name for name, is_needed in needs.items() if is_needed))
    return helpers + render_function("__vector__", kernel.name, parameters, lines)


def _job(kernel: Kernel) -> Iterator[str]:
    """Replaces the parameters by those of this block's job."""
    yield "JobTable job(table);"
    yield "block = job.block();"
    yield from (f"address{index} = job.address({index});" for index in range(len(kernel.operands)))
    yield from (f"scalarBits{index} = job.scalar({index});" for index in range(len(kernel.scalars)))
    names = ["blocks", *(name for group in numbers(kernel) for name in group)]
    yield from (f"{name} = job.number({index});" for index, name in enumerate(names))


@cache
def prelude(*further: str) -> str:
    """The helpers that the instructions call. They are part of the text, since the device compiles it from memory."""
    helpers = "\n".join((_PRELUDE / name).read_text() for name in ("walk.h", "tiles.h", *further))
    return (
        f'#include "kernel_operator.h"\n\nusing namespace AscendC;\n\nnamespace npufuse {{\n\n{helpers}\n'
        "}  // namespace npufuse\n\nusing namespace npufuse;\n\n"
    )


def render_function(cores: str, name: str, parameters: list[list[str]], lines: Iterable[str]) -> str:
    rows = (", ".join(group[start : start + 5]) for group in parameters for start in range(0, len(group), 5))
    listed = textwrap.indent(",\n".join(rows), "    ")
    return "\n".join([*block(f'extern "C" __global__ {cores} void {name}(\n{listed})', lines), ""])


def render_walk(body: Body) -> Iterator[str]:
    """Declares `walk` and fills in what the host has chosen."""
    yield f"TileWalk<{body.kernel.rank}> walk = {{}};"
    for axis, is_reduced in enumerate(body.kernel.reduced):
        fields = ", ".join(f"{name}{axis}" for name in AXIS_FIELDS)
        yield f"walk.axes[{axis}] = {{{fields}, {str(is_reduced).lower()}}};"
    yield from (f"walk.{name} = {name};" for name in WALK_FIELDS)


def render_setup(body: Body, buffers: Buffers) -> Iterator[str]:
    """What comes once, before the first visit: the buffers, and the values that all tiles share."""
    yield "TPipe pipe;"
    for area, queue, position, depth in ((INPUTS, "inputQueue", "VECIN", 2), (OUTPUTS, "outputQueue", "VECOUT", 1)):
        if area in buffers.areas:
            yield f"TQue<TPosition::{position}, {depth}> {queue};"
            yield f"pipe.InitBuffer({queue}, {QUEUE_BUFFERS}, {_bytes(buffers.areas[area])});"
    if TEMPORARIES in buffers.areas:
        yield "TBuf<TPosition::VECCALC> scratch;"
        yield f"pipe.InitBuffer(scratch, {_bytes(buffers.areas[TEMPORARIES])});"
        yield f"const LocalTensor<uint8_t> {TEMPORARIES} = scratch.Get<uint8_t>();"
        yield from _views(buffers, TEMPORARIES)

    for index, dtype in enumerate(body.kernel.scalars):
        convert = "floatWithBits" if dtype.is_float else f"static_cast<{C_TYPES[dtype]}>"
        yield f"const {C_TYPES[dtype]} scalar{index} = {convert}(scalarBits{index});"
    yield from (f"{type} {name};" for name, type in body.uniforms.items())
    if body.prologue.code.calls:
        yield from block("", ["const int32_t rows = 1, count = laneGroup;", *buffers.statements(body.prologue.code)])
    yield from (f"int64_t held{index} = -1;" for index, section in enumerate(body.sections) if section.is_held)


def render_fetch(body: Body, buffers: Buffers, visit: str) -> Iterator[str]:
    """Starts to read the streamed operands of the `Visit` with that name."""
    if body.streamed:
        yield f"const LocalTensor<uint8_t> {INPUTS} = inputQueue.AllocTensor<uint8_t>();"
        for access in body.streamed:
            is_needed = f"{visit}.reaches({access.level})" if access.level else ""
            yield _copy("read", access, visit, is_needed, buffers)
        yield f"inputQueue.EnQue({INPUTS});"


def render_visit(body: Body, buffers: Buffers) -> Iterator[str]:
    """Computes the tile `visit` from the oldest fetch, and starts to write its results."""
    if body.streamed:
        yield f"LocalTensor<uint8_t> {INPUTS} = inputQueue.DeQue<uint8_t>();"
        yield from _views(buffers, INPUTS)
    if body.kernel.stores:
        yield f"LocalTensor<uint8_t> {OUTPUTS} = outputQueue.AllocTensor<uint8_t>();"
        yield from _views(buffers, OUTPUTS)
    for index, section in enumerate(body.sections):
        statements = list(buffers.statements(section.code))
        if statements:
            conditions = section.conditions + [f"walk.moved(visit, {section.span}, held{index})"] * section.is_held
            yield from block(_guard(" && ".join(conditions)), [_extent(section), *statements])
    if body.streamed:
        yield f"inputQueue.FreeTensor({INPUTS});"
    if body.kernel.stores:
        yield from _writes(body, buffers)


def _writes(body: Body, buffers: Buffers) -> Iterator[str]:
    yield f"outputQueue.EnQue({OUTPUTS});"
    yield f"{OUTPUTS} = outputQueue.DeQue<uint8_t>();"
    is_due = f"visit.consumes({body.last_pass})" if body.kernel.reduced_mask else ""
    yield from (_copy("write", access, "visit", is_due, buffers) for access in body.element_stores)
    yield from (_copy("write", access, "visit", "visit.closes", buffers) for access in body.row_stores)
    yield f"outputQueue.FreeTensor({OUTPUTS});"


def block(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *(f"  {line}" for line in lines), "}"]


def _views(buffers: Buffers, area: str) -> Iterator[str]:
    for name, tensor in buffers.variables.items():
        if buffers.place(tensor.register)[0] == area:
            yield f"const LocalTensor<{tensor.type}> {name} = {_view(tensor, buffers)};"


def _view(tensor: Tensor, buffers: Buffers) -> str:
    area, offset = buffers.place(tensor.register)
    return f"viewOf<{tensor.type}>({area}, {_bytes(offset)})"


def _copy(verb: str, access: Access, visit: str, condition: str, buffers: Buffers) -> str:
    view = _view(Tensor(access.register, C_TYPES[access.dtype]), buffers)
    function, *window = access.copy(verb, visit, f"walk.height({visit}, {access.span})")
    return f"{_guard(condition)} {function}({view}, {', '.join(window)});".lstrip()


def _extent(section: Section) -> str:
    lanes = "(rows - 1) * walk.pitch + visit.columns" if section.code.room == TILE else "rows"
    return f"const int32_t rows = walk.height(visit, {section.span}), count = roundUp({lanes}, laneGroup);"


def _bytes(room: Room) -> str:
    return f"walk.bytes({', '.join(map(str, room))})" if any(room) else "0"


def _guard(condition: str) -> str:
    return f"if ({condition})" if condition else ""
