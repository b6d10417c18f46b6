"""Writes a kernel as Ascend C: the loop that takes tiles through the queues, and the pieces that it is made of."""

import textwrap
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from npufuse.backends.ascend.codegen.access import Access
from npufuse.backends.ascend.codegen.body import Body, Section
from npufuse.backends.ascend.codegen.buffers import Buffers
from npufuse.backends.ascend.codegen.footprint import INPUTS, OUTPUTS, TEMPORARIES, THIRDS, Area
from npufuse.backends.ascend.codegen.parameters import AXIS_FIELDS, WALK_FIELDS, declarations, numbers, takes_jobs
from npufuse.backends.ascend.codegen.vector import C_TYPES, IF, TILE, Room, Tensor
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
    parameters = declarations(kernel) + ([["GM_ADDR table"]] if takes_jobs(kernel) else [])
    headers = [*helpers(body), *(["jobs.h"] if takes_jobs(kernel) else [])]
    return prelude(*headers) + render_function("__vector__", kernel.name, parameters, lines)


def helpers(body: Body) -> Iterator[str]:
    """The parts of the prelude that only some bodies need."""
    if body.instructions & {"fillIota", "transposeTile"}:
        yield "lanes.h"
    if body.reductions or body.kernel.column_sums or IF in body.instructions:
        yield "folds.h"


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
    text = "\n".join((_PRELUDE / name).read_text() for name in ("walk.h", "tiles.h", *further))
    return (
        f'#include "kernel_operator.h"\n\nusing namespace AscendC;\n\nnamespace npufuse {{\n\n{text}\n'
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
    for third in range(len(THIRDS)):  # A TPipe lays its buffers one after another.
        for area in sorted(area for area in buffers.areas if area.third == third):
            size = f"walk.padded({_bytes(buffers.areas[area])})"
            if area.kind == TEMPORARIES:
                yield f"TBuf<TPosition::VECCALC> scratch{third};"
                yield f"pipe.InitBuffer(scratch{third}, {size});"
                yield f"const LocalTensor<uint8_t> {area} = scratch{third}.Get<uint8_t>();"
            else:
                yield f"TQue<TPosition::{'VECIN, 2' if area.kind == INPUTS else 'VECOUT, 1'}> {area}Queue;"
                yield f"pipe.InitBuffer({area}Queue, {area.copies}, {size});"
        if any(area.third > third for area in buffers.areas):
            yield f"TBuf<TPosition::VECCALC> unused{third};"
            yield f"if (walk.gap{third}) pipe.InitBuffer(unused{third}, static_cast<uint32_t>(walk.gap{third}));"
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
    areas = _areas(buffers, INPUTS)
    yield from (f"const LocalTensor<uint8_t> {area} = {area}Queue.AllocTensor<uint8_t>();" for area in areas)
    for access in body.streamed:
        yield _copy("read", access, visit, f"{visit}.reaches({access.level})" if access.level else "", buffers)
    yield from (f"{area}Queue.EnQue({area});" for area in areas)


def render_visit(body: Body, buffers: Buffers) -> Iterator[str]:
    """Computes the tile `visit` from the oldest fetch, and starts to write its results."""
    for kind, take in ((INPUTS, "DeQue"), (OUTPUTS, "AllocTensor")):
        yield from (f"LocalTensor<uint8_t> {area} = {area}Queue.{take}<uint8_t>();" for area in _areas(buffers, kind))
        yield from _views(buffers, kind)
    for index, section in enumerate(body.sections):
        statements = list(buffers.statements(section.code))
        if statements:
            conditions = section.conditions + [f"walk.moved(visit, {section.span}, held{index})"] * section.is_held
            yield from block(_guard(" && ".join(conditions)), [_extent(section), *statements])
    yield from (f"{area}Queue.FreeTensor({area});" for area in _areas(buffers, INPUTS))
    yield from _writes(body, buffers)


def _writes(body: Body, buffers: Buffers) -> Iterator[str]:
    areas = _areas(buffers, OUTPUTS)
    for area in areas:
        yield f"{area}Queue.EnQue({area});"
        yield f"{area} = {area}Queue.DeQue<uint8_t>();"
    is_due = f"visit.consumes({body.last_pass})" if body.kernel.reduced_mask else ""
    yield from (_copy("write", access, "visit", is_due, buffers) for access in body.element_stores)
    yield from (_copy("write", access, "visit", "visit.closes", buffers) for access in body.row_stores)
    yield from (f"{area}Queue.FreeTensor({area});" for area in areas)


def block(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *(f"  {line}" for line in lines), "}"]


def _areas(buffers: Buffers, kind: str) -> list[Area]:
    return sorted(area for area in buffers.areas if area.kind == kind)


def _views(buffers: Buffers, kind: str) -> Iterator[str]:
    for name, tensor in buffers.variables.items():
        if buffers.place(tensor.register)[0].kind == kind:
            yield f"const LocalTensor<{tensor.type}> {name} = {_view(tensor, buffers)};"


def _view(tensor: Tensor, buffers: Buffers) -> str:
    area, offset, is_skewed = buffers.place(tensor.register)
    return f"viewOf<{tensor.type}>({area}, {_bytes(offset)}{' + 256 * walk.skews' if is_skewed else ''})"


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
