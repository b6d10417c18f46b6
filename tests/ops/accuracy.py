"""Measures each unary op and activation backward against float64. As a program it prints docs/numerics.md's table."""

import argparse
import math
import sys
from typing import NamedTuple

import torch
from ops.calls import Scene, batch_of, fused_forms, in_float64, plain_numbers
from ops.oracle import SLACK_ULP, distance, excess, fused, same, ulp

from npufuse.torch_private import name_of, parameters_of

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
ELEMENTARY = ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "erfinv", "sin", "cos", "tan")
ELEMENTARY += ("asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh")
BOUNDS = dict.fromkeys(ELEMENTARY, SLACK_ULP) | {"sqrt": 0.5}
COMPOSITE_RANGE = 4
_COLUMNS = 3  # Of ops, side by side in the table.
_RUN = 2**19  # This many neighbouring float32 values make a sixteenth of a binade.


def sweep(dtype, samples):
    """Rows of neighbouring values: each 16-bit value alone, or `samples` from every run of float32 values."""
    if dtype is not torch.float32:
        return [torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[:, None]]
    starts = torch.arange(-(2**31), 2**31, _RUN)[:, None]
    offsets = (torch.arange(samples) * (_RUN // samples - 1)).int()
    return [(part.int() + offsets).view(dtype) for part in starts.split(max(2**17 // samples, 1))]


class _Swept(Scene):
    """Gives every op `x`. A backward then has it as its gradient too, until `unary_calls` puts ones there."""

    def __init__(self, x):
        super().__init__(x.shape, [x.dtype], numbers=plain_numbers(x.dtype))
        self.x = x

    def tensor(self, *_, **__):
        return self.x


def _is_unary(form):
    inputs = [each for each in parameters_of(form.op) if "Tensor" in each.type and each.name != "grad_output"]
    return form.declaration.is_probed and len(inputs) == 1 and str(form.op).endswith(".default")


def unary_calls(backend, x):
    ones = torch.ones_like(x)
    batch = batch_of(list(filter(_is_unary, fused_forms(backend, x.dtype))), _Swept(x))
    for call in batch:
        if "grad_output" in call.arguments:
            call.arguments["grad_output"] = ones
    return batch


def results(backend, dtype, samples):
    """For each op and each part of the sweep: its label, the input, and the fused, eager and float64 results."""
    for x in sweep(dtype, samples):
        batch = unary_calls(backend, x)
        with fused(backend) as report:
            ours = [call() for call in batch]
        assert report.launches and not report.fallbacks, report
        for call, result in zip(batch, ours, strict=True):
            label = name_of(call.op) + " (tanh)" * (call.arguments.get("approximate") == "tanh")
            yield label, x, result, call(), in_float64(call)


class Errors(NamedTuple):
    """The worst of a sweep, in ulp."""

    ours: float
    eager: float
    excess: float  # Of ours over eager's, within one row of neighbours.

    def meets_contract(self, label):
        return self.ours <= BOUNDS.get(label, math.inf) and self.excess <= SLACK_ULP


def measure(dtype, samples):
    """The errors of each op, and the ops that anywhere differ from eager."""
    table, differing = {}, set(BOUNDS)
    for label, x, ours, eager, exact in results("auto", dtype, samples):
        if not same(ours, eager).all():
            differing.add(label)
        if ours.dtype is dtype:
            size = exact.nan_to_num(0).abs()
            if label not in BOUNDS:  # Both sides lose a composite's far tails, and the digits at its roots.
                size = size.amax(-1, keepdim=True).masked_fill(~(x.abs() <= COMPOSITE_RANGE).all(-1, True), math.nan)
            unit = ulp(size, dtype).masked_fill(size.isnan(), math.inf)
            found = [(distance(side, exact) / unit).nan_to_num(0, math.inf).max().item() for side in (ours, eager)]
            found.append(excess(ours, eager, exact).max().item())
            table[label] = Errors(*map(max, found, table.get(label, found)))
    assert differing <= set(table), "a bool result differs from eager's"
    return table, differing


def _cell(error):
    return f"{error:.2f}" if error < 10 else f"{error:,.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=256, help="float32 values in each sixteenth of a binade")
    samples = parser.parse_args().samples
    tables, differing = zip(*(measure(dtype, samples) for dtype in DTYPES), strict=True)
    single, *halves = tables
    listed = [label for label in set().union(*differing) if single[label].ours != single[label].eager]
    cells = [
        f"`{label}` | {_cell(single[label].ours)} | {_cell(single[label].eager)}"
        for label in sorted(listed, key=lambda label: (label not in BOUNDS, label))
    ]
    rows = -(-len(cells) // _COLUMNS)
    print("| Op | float32 | eager " * _COLUMNS + "|\n" + "|---|--:|--:" * _COLUMNS + "|")
    for row in range(rows):
        print("|", " | ".join([*cells[row::rows], " | | "][:_COLUMNS]), "|")
    bounded = max(table[label].ours for table in halves for label in BOUNDS)
    further = max(errors.excess for table in halves for errors in table.values())
    print(f"\nIn 16 bits, the functions are within {bounded:.2f} ulp, and any op at most {further:.2f} beyond eager's.")
    worst = max(errors.excess for table in tables for errors in table.values())
    broken = [item for table in tables for item in table.items() if not item[1].meets_contract(item[0])]
    print(f"At most {worst:.2f} ulp further from float64 than eager. Outside the contract: {broken or 'nothing'}")
    return bool(broken)


if __name__ == "__main__":
    sys.exit(main())
