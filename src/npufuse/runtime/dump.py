"""Writes a graph as text and as a picture, with each of its kernels' IR and source."""

import hashlib
import json
import logging
import subprocess
from pathlib import Path
from typing import Any

from npufuse.ir.expr import Array, Scalar
from npufuse.ir.view import View
from npufuse.runtime.batch import Batch
from npufuse.runtime.plan import Plan, backend_of
from npufuse.runtime.wiring import place
from npufuse.schedule import KernelCall
from npufuse.schedule.steps import Step

logger = logging.getLogger("npufuse")

MAX_DRAWN_CALLS = 500  # Graphviz takes minutes to lay out thousands of nodes.


def dump(folder: Path, batch: Batch, plan: Plan) -> None:
    """Files are named by their content, so processes can share a folder. A failure only warns."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        titles = [_title(folder, step, batch) for step in plan.schedule.steps]
        text = _text(batch, plan, titles)
        stem = folder / f"graph-{_digest(text)}"
        stem.with_suffix(".txt").write_text(text)
        stem.with_suffix(".dot").write_text(_picture(batch, plan, titles))
    except OSError as error:
        logger.warning("npufuse could not write to dump_dir: %s", error)
        return
    try:
        if len(batch.calls) <= MAX_DRAWN_CALLS:
            subprocess.run(["dot", "-Tsvg", "-o", f"{stem}.svg", f"{stem}.dot"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        logger.info("Graphviz did not draw %s.dot: %s", stem, error)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def _title(folder: Path, step: Step, batch: Batch) -> str:
    if step.kernel:
        return _write_kernel(folder, step.kernel, backend_of(step, batch.context))
    vendor: Any = step.parts[0]
    return f"the vendor's {'GEMM' if vendor.is_product else batch.calls[vendor.call].signature.name}"


def _write_kernel(folder: Path, kernel: Any, backend: Any) -> str:
    source = backend.render(kernel)
    stem = f"{kernel.name}-{_digest(source)}"
    (folder / f"{stem}{backend.source_suffix}").write_text(source)
    (folder / f"{stem}.ir").write_text(f"{getattr(kernel, 'epilogue', kernel)}\n")
    return stem


def _show(view: View) -> str:
    offset = f"{view.offset:+}B" if view.offset else ""
    return f"b{view.buffer}{offset}:{view.dtype}{list(view.shape)}/{list(view.strides)}".replace(" ", "")


def _calls_of(step: Step) -> list[int]:
    return sorted(
        {call for work in step.parts for call in (work.calls if isinstance(work, KernelCall) else [work.call])}
    )


def _text(batch: Batch, plan: Plan, titles: list[str]) -> str:
    lines = ["# A tensor is buffer:dtype[shape]/[strides]. Numbers are passed at launch.", "calls:"]
    for position, call in enumerate(batch.calls):
        signature, places = call.signature, batch.places(call)

        def show(arg: Any, places: Any = places) -> str:
            if isinstance(arg, Array):
                return _show(place(arg.view, places)) if arg.view.buffer in places else f"like{list(arg.shape)}"
            if isinstance(arg, list):
                return f"[{', '.join(map(show, arg))}]"
            return "number" if isinstance(arg, Scalar) else repr(arg)

        arguments = [*map(show, signature.args), *(f"{name}={show(arg)}" for name, arg in signature.kwargs.items())]
        results = ", ".join(_show(place(view, places)) for view in signature.stores)
        line = f"  # {call.line}" if call.line else ""
        lines.append(f"  {position}: {results} = {signature.op}({', '.join(arguments)}){line}")
    lines.append(f"still in use at the flush: {', '.join(f'b{slot}' for slot in sorted(batch.memory.storages))}")
    lines.append("steps:")
    lines += [f"  {title}: calls {_calls_of(step)}" for step, title in zip(plan.schedule.steps, titles, strict=True)]
    return "\n".join(lines) + "\n"


def _picture(batch: Batch, plan: Plan, titles: list[str]) -> str:
    """Each call is a node, in the box of the first step that it has a part in. A dropped call is in no box."""
    lines, writers = ["digraph npufuse {", "  node [shape=box, style=rounded, fontname=Helvetica];"], {}
    for position, call in enumerate(batch.calls):
        places = batch.places(call)
        lines.append(f"  call{position} [label={json.dumps(str(call.signature.op))}];")
        for use in call.signature.uses:
            slot = places[use.view.buffer][0]
            if slot not in writers:
                writers[slot] = f"b{slot}"
                lines.append(f"  b{slot} [shape=plaintext];")
            lines.append(f'  {writers[slot]} -> call{position} [label=" {use.view.dtype}{list(use.view.shape)}"];')
        writers.update({places[view.buffer][0]: f"call{position}" for view in call.signature.stores})
    for slot in sorted(batch.memory.storages):
        if writers[slot] != f"b{slot}":
            lines += [f"  stored{slot} [shape=plaintext, label=b{slot}];", f"  {writers[slot]} -> stored{slot};"]
    for index, (step, title) in enumerate(zip(plan.schedule.steps, titles, strict=True)):
        members = " ".join(f"call{position};" for position in _calls_of(step))
        lines.append(f"  subgraph cluster{index} {{ label={json.dumps(title)}; {members} }}")
    return "\n".join([*lines, "}", ""])
