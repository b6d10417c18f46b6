"""Writes the tables of docs/ops.md, by trying each declared op in each dtype on each backend."""

import re
from collections import defaultdict
from pathlib import Path

import torch
from ops import calls

from npufuse.lowering import foreach, registry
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


def _ways(forms, listed):
    found = {
        "in place": any(form.target == "self" for form in forms),
        "`out=`": any(form.target not in (None, "self") for form in forms),
        "foreach": any(form.op in listed for form in forms),
    }
    return ", ".join(way for way, is_found in found.items() if is_found)


def _sort_key(name):
    return name.strip("_").removeprefix("native_"), name


def _quoted(names):
    return ", ".join(f"`{name}`" for name in names)


def _declared():
    """One row for each op. Its backward shares the row if the two are fused in the same dtypes."""
    by_name, rows = defaultdict(list), {}
    for form in calls.FORMS:
        by_name[registry.functional_name(name_of(form.op))].append(form)
    listed = {found.member for _, found in foreach.forms()}
    for name in sorted(by_name, key=_sort_key):
        forms = by_name[name]
        declarations = {form.declaration for form in forms}
        level = "1" if forms[0].declaration.is_pointwise else "2"
        cells = level, _dtypes(declarations, "auto"), _dtypes(declarations, "ascend-sim")
        stem = re.sub(r"_backward(_data)?$|_forward$", "", name)
        names, _ = rows.setdefault((stem, *cells), ([], _ways(forms, listed)))
        names.append(name)
    lines = ["| Op | Level | CPU | Ascend | Other forms |", "|---|---|---|---|---|"]
    return lines + [f"| {' | '.join([_quoted(names), *key[1:], ways])} |" for key, (names, ways) in rows.items()]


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
