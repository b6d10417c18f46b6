"""Prints the table of docs/ops.md, by trying each declared op in each dtype on each backend."""

from collections import defaultdict

import torch
from ops import calls

from npufuse.lower import foreach, registry
from npufuse.torch_private import name_of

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


def table():
    """Ops that have the same forms and dtypes share a row."""
    by_name, rows = defaultdict(list), defaultdict(list)
    for form in calls.FORMS:
        by_name[registry.functional_name(name_of(form.op))].append(form)
    listed = {found.member for _, found in foreach.forms()}
    for name, forms in sorted(by_name.items()):
        declarations = {form.declaration for form in forms}
        level = "1" if forms[0].declaration.is_pointwise else "2"
        rows[level, _dtypes(declarations, "auto"), _dtypes(declarations, "ascend-sim"), _ways(forms, listed)].append(
            name
        )
    lines = ["| Ops | Level | CPU | Ascend | Other forms |", "|---|---|---|---|---|"]
    for cells, names in sorted(rows.items()):
        lines.append("| " + " | ".join([", ".join(f"`{name}`" for name in names), *cells]) + " |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
