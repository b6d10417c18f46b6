"""Writes the tables of docs/ops.md, by trying each declared op in each dtype on each backend."""

import re
from collections import defaultdict
from pathlib import Path

import torch
from ops import calls

from npufuse.lowering import registry
from npufuse.torch_private import name_of

PAGE = Path(__file__).parents[2] / "docs" / "ops.md"

_GROUPS = {
    "all": calls.DTYPES,
    "floats": [torch.float16, torch.bfloat16, torch.float32, torch.float64],
    "integers": [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64],
    "F": [torch.float16, torch.bfloat16, torch.float32],
}


def _dtypes(declarations, backend):
    left = [
        dtype
        for dtype in calls.DTYPES
        if any(not calls.declared_refusals(declaration, backend, dtype) for declaration in declarations)
    ]
    words = []
    for word, members in _GROUPS.items():
        if set(members) <= set(left):
            words.append(word)
            left = [dtype for dtype in left if dtype not in members]
    return ", ".join(words + [str(dtype).removeprefix("torch.") for dtype in reversed(left)]) or "none"


def _sort_key(name):
    return name.strip("_").removeprefix("native_"), name


def _quoted(names):
    return ", ".join(f"`{name}`" for name in names)


def _declared():
    """One row for all the ops that are fused at the same level and in the same dtypes."""
    by_name, rows = defaultdict(list), defaultdict(list)
    for form in calls.FORMS:
        by_name[registry.functional_name(name_of(form.op))].append(form)
    for name in sorted(by_name, key=_sort_key):
        declarations = {form.declaration for form in by_name[name]}
        level = "1" if by_name[name][0].declaration.is_pointwise else "2"
        rows[level, _dtypes(declarations, "auto"), _dtypes(declarations, "ascend-sim")].append(name)
    lines = ["| Level | CPU | Ascend | Ops |", "|---|---|---|---|"]
    return lines + [f"| {' | '.join(cells)} | {_quoted(names)} |" for cells, names in sorted(rows.items())]


def _written():
    rows = defaultdict(list)
    for name, ops in sorted(registry.by_name().items()):
        if ops != {name}:
            rows[ops].append(name)
    lines = ["| You write | It arrives as |", "|---|---|"]
    return lines + [f"| {_quoted(names)} | {_quoted(sorted(ops, key=_sort_key))} |" for ops, names in rows.items()]


def updated(page):
    """The page with each table, which is found by its heading row, made anew."""
    for lines in (_written(), _declared()):
        page, found = re.subn(rf"{re.escape(lines[0])}\n(\|.*\n)*", "\n".join([*lines, ""]), page)
        assert found == 1, f"the page has no table that starts with {lines[0]}"
    return page


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
