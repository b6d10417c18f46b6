"""Writes a kernel as Ascend C: the loop that takes tiles through the queues, around the body's instructions."""

import textwrap
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from npufuse.backends.ascend.body import Access, Body, Section
from npufuse.backends.ascend.buffers import INPUTS, OUTPUTS, QUEUE_BUFFERS, TEMPORARIES, Buffers
from npufuse.backends.ascend.parameters import AXIS_FIELDS, WALK_FIELDS, declarations
from npufuse.backends.ascend.vector import C_TYPES, TILE, Room, Tensor

_PRELUDE = Path(__file__).with_name("prelude")


@cache
def prelude(with_folds: bool) -> str:
    """The helpers that the instructions call. They are part of the text, since the device compiles it from memory."""
    names = ("walk.h", "tiles.h", "folds.h") if with_folds else ("walk.h", "tiles.h")
    helpers = "\n".join((_PRELUDE / name).read_text() for name in names)
    return (
        f'#include "kernel_operator.h"\n\nusing namespace AscendC;\n\nnamespace npufuse {{\n\n{helpers}\n'
        "}  // namespace npufuse\n\nusing namespace npufuse;\n"
    )


def render(body: Body, buffers: Buffers) -> str:
    kernel = body.kernel
    # These name the views, so they come before the declarations.
    prologue = list(render_prologue(body, buffers))
    sections = list(render_sections(body, buffers))
    reads = [
        _copy("read", each, "ahead", f"ahead.reaches({each.level})" * bool(each.level), body, buffers)
        for each in body.streamed
    ]
    is_due = f"visit.consumes({body.last_pass})" * any(kernel.reduced)
    writes = [_copy("write", each, "visit", is_due, body, buffers) for each in body.element_stores]
    writes += [_copy("write", each, "visit", "visit.closes", body, buffers) for each in body.row_stores]

    fetch = ["walk.locate(ahead, number);"]
    visit = ["LocalTensor<uint8_t> outputs = outputQueue.AllocTensor<uint8_t>();", *render_views(buffers, OUTPUTS)]
    visit += sections
    if reads:
        fetch += [
            "const LocalTensor<uint8_t> inputs = inputQueue.AllocTensor<uint8_t>();",
            *reads,
            "inputQueue.EnQue(inputs);",
        ]
        visit = [
            "LocalTensor<uint8_t> inputs = inputQueue.DeQue<uint8_t>();",
            *render_views(buffers, INPUTS),
            *visit,
            "inputQueue.FreeTensor(inputs);",
        ]
    visit += [
        "outputQueue.EnQue(outputs);",
        "outputs = outputQueue.DeQue<uint8_t>();",
        *writes,
        "outputQueue.FreeTensor(outputs);",
    ]
    loop = [
        f"const Visit<{kernel.rank}> visit = ahead;",
        *_block("if (number < walk.visits)", fetch),
        "if (number == 0) continue;",
        *visit,
    ]
    lines = [
        *_walk(body),
        *_areas(buffers),
        *render_views(buffers, TEMPORARIES),
        *prologue,
        f"Visit<{kernel.rank}> ahead = {{}};",
        "// Each round starts to read the next tile, then computes the one that the round before it read.",
        *_block("for (int64_t number = 0; number <= walk.visits; ++number)", loop),
    ]
    parameters = ",\n".join(
        textwrap.fill(", ".join(each.replace(" ", "\0") for each in group), 116) for group in declarations(kernel)
    )
    head = f'extern "C" __global__ __vector__ void {kernel.name}(\n{textwrap.indent(parameters, "    ")})'
    return "\n".join([prelude(bool(body.reductions)), *_block(head.replace("\0", " "), lines), ""])


def render_prologue(body: Body, buffers: Buffers) -> Iterator[str]:
    """What comes once, before the first visit."""
    for index, dtype in enumerate(body.kernel.scalars):
        convert = "floatWithBits" if dtype.is_float else "static_cast<int32_t>"
        yield f"const {C_TYPES[dtype]} scalar{index} = {convert}(scalarBits{index});"
    yield from (f"{type} {name};" for name, type in body.uniforms.items())
    if body.prologue.code.calls:
        yield from _block("", ["const int32_t rows = 1, count = laneGroup;", *buffers.statements(body.prologue.code)])
    yield from (f"int64_t held{index} = -1;" for index, section in enumerate(body.sections) if section.is_held)


def render_sections(body: Body, buffers: Buffers) -> Iterator[str]:
    """The work of one visit."""
    for index, section in enumerate(body.sections):
        statements = list(buffers.statements(section.code))
        if statements:
            conditions = section.conditions + [f"walk.moved(visit, {section.span}, held{index})"] * section.is_held
            yield from _block(_guard(" && ".join(conditions)), [_extent(section), *statements])


def render_views(buffers: Buffers, area: str) -> Iterator[str]:
    """Declares the views of an area that the statements rendered so far use."""
    for name, tensor in {name: tensor for tensor, name in buffers.views.items()}.items():
        if buffers.place(tensor.register)[0] == area:
            yield f"const LocalTensor<{tensor.type}> {name} = {_view(tensor, buffers)};"


def _view(tensor: Tensor, buffers: Buffers) -> str:
    area, offset = buffers.place(tensor.register)
    return f"viewOf<{tensor.type}>({area}, {_bytes(offset)})"


def _walk(body: Body) -> Iterator[str]:
    yield f"TileWalk<{body.kernel.rank}> walk = {{}};"
    for axis, is_reduced in enumerate(body.kernel.reduced):
        fields = ", ".join(f"{name}{axis}" for name in AXIS_FIELDS)
        yield f"walk.axes[{axis}] = {{{fields}, {str(is_reduced).lower()}}};"
    yield from (f"walk.{name} = {name};" for name in WALK_FIELDS)
    yield "walk.takeShare();"


def _areas(buffers: Buffers) -> Iterator[str]:
    yield "TPipe pipe;"
    for area, queue, position, depth in ((INPUTS, "inputQueue", "VECIN", 2), (OUTPUTS, "outputQueue", "VECOUT", 1)):
        if area in buffers.areas:
            yield f"TQue<TPosition::{position}, {depth}> {queue};"
            yield f"pipe.InitBuffer({queue}, {QUEUE_BUFFERS}, {_bytes(buffers.areas[area])});"
    if TEMPORARIES in buffers.areas:
        yield "TBuf<TPosition::VECCALC> scratch;"
        yield f"pipe.InitBuffer(scratch, {_bytes(buffers.areas[TEMPORARIES])});"
        yield f"const LocalTensor<uint8_t> {TEMPORARIES} = scratch.Get<uint8_t>();"


def _copy(verb: str, access: Access, visit: str, condition: str, body: Body, buffers: Buffers) -> str:
    view = _view(Tensor(access.register, C_TYPES[access.dtype]), buffers)
    window = ", ".join(body.window(access, visit, f"walk.height({visit}, {access.span})"))
    return f"{_guard(condition)} {verb}{'Tile' if access.is_tile else 'Column'}({view}, {window});".lstrip()


def _extent(section: Section) -> str:
    lanes = "(rows - 1) * walk.pitch + visit.columns" if section.code.room == TILE else "rows"
    return f"const int32_t rows = walk.height(visit, {section.span}), count = roundUp({lanes}, laneGroup);"


def _bytes(room: Room) -> str:
    return f"walk.bytes({', '.join(map(str, room))})" if any(room) else "0"


def _guard(condition: str) -> str:
    return f"if ({condition})" if condition else ""


def _block(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *(f"  {line}" for line in lines), "}"]
