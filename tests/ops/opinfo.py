"""Runs PyTorch's own op samples, eagerly and fused. As a program it runs all of them: see docs/ops.md."""

import argparse
import itertools
import random
import re
import sys
from collections import Counter
from functools import partial

import numpy
import torch
from ops.trial import Trial, is_plain
from torch.testing._internal import common_methods_invocations as databases
from torch.testing._internal.common_utils import noncontiguous_like
from torch.utils._pytree import tree_map_only

import npufuse.ops  # noqa: F401  # Importing it declares the ops.
from npufuse.lowering import foreach, registry

FOREACH = [
    op
    for family in ("unary", "binary", "pointwise", "reduce", "other")
    for op in getattr(databases, f"foreach_{family}_op_db")
]
EVERY_OP = [*databases.op_db, *FOREACH]

# The OpInfos that reach a declared op under another name.
_PUBLIC_NAMES = {"true_divide", "rms_norm", "getitem", "upsample_nearest", "take_along_dim", "l1_loss"}


def fused_ops():
    names = {name.strip("_") for name in registry.by_name().keys() | foreach.names()} | _PUBLIC_NAMES
    return [op for op in EVERY_OP if re.sub(r"^nn\.functional\.|_?_$|^__?", "", op.name).replace(".", "_") in names]


def _with_gaps(tensor, backend):
    """The same values, not contiguous. Ascend loads only whole rows, so there the gaps are between the rows."""
    if not (is_plain(tensor) and tensor.dim() and tensor.is_contiguous()):
        return tensor
    if backend == "auto":
        return noncontiguous_like(tensor)
    padded = tensor.new_ones((*tensor.shape[:-1], tensor.shape[-1] + 1))
    return padded[..., :-1].copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def _samples(op, dtype, with_grad, limit):
    """Numbered samples. They are seeded once, since OpInfo's own seeding of each costs more than running it."""
    for seed in (torch.default_generator.manual_seed, random.seed, numpy.random.seed):
        seed(0)
    samples = list(enumerate(op.sample_inputs("cpu", dtype, requires_grad=with_grad, set_seed=False)))
    return random.Random(f"{op.full_name} {dtype}").sample(samples, min(limit, len(samples))) if limit else samples


class Sweep:
    def __init__(self, backend):
        self.backend, self.counts, self.mismatches = backend, Counter(), []
        self.excused = Counter()  # By op and rule, the calls that a plain comparison with eager did not settle.

    def run(self, op, dtype, limit=None):
        """Each sample runs as given and with gaps, forward and backward, and then in place and with out=."""
        if dtype not in op.supported_dtypes("cpu"):
            return
        with_grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu") and dtype.is_floating_point
        for index, sample in _samples(op, dtype, with_grad, limit):
            self.counts["samples"] += 1
            check = partial(self._check, op, f"{dtype} sample {index}")
            given = (sample.input, *sample.args), sample.kwargs
            gapped = tree_map_only(torch.Tensor, partial(_with_gaps, backend=self.backend), given)
            function = op.method_variant if op in FOREACH else op.op
            results = check("as given", function, given, with_grad).get("results")
            check("with gaps", function, gapped, with_grad)
            args, kwargs = gapped if index % 2 else given
            if op.inplace_variant:
                check("in place", op.inplace_variant, (args, kwargs))
            if op.supports_out and results is not None and op not in FOREACH:
                out = tree_map_only(torch.Tensor, lambda y: torch.ones_like(y) if is_plain(y) else y.detach(), results)
                check("out=", function, (args, {**kwargs, "out": tuple(out) if isinstance(out, tuple) else out}))

    def run_errors(self, op):
        for index, error in enumerate(op.error_inputs("cpu") if op.error_inputs_func else ()):
            self.counts["error inputs"] += 1
            sample, function = error.sample_input, op.method_variant if op in FOREACH else op.op
            self._check(op, f"error input {index}", "as given", function, ((sample.input, *sample.args), sample.kwargs))

    def _check(self, op, sample, variant, function, arguments, with_grad=False):
        trial = Trial(function, arguments, with_grad)
        self.counts.update({"calls": 1, "calls that raise": "error" in trial.expected})
        try:
            # Ops that return uninitialised memory have only a layout to compare. Torch 2.9 does not mark them yet.
            is_uninitialised = getattr(op, "has_nondeterministic_output", "empty" in op.name)
            report = trial.check(self.backend, values=not is_uninitialised)
        except Exception as error:
            self.mismatches.append(f"{op.full_name} {sample}, {variant}: {type(error).__name__}: {error}")
        else:
            own_ops = max(report.ops_fused + report.gemms - trial.inputs.count, 0)
            self.counts.update({"ops fused": own_ops, "launches": report.launches, "compiles": report.compiles})
            self.counts.update(f"calls {rule}" for rule in trial.rules)
            self.excused.update((op.full_name, rule) for rule in trial.rules)
        return trial.expected


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="auto", choices=["auto", "ascend-sim"])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16", "int32"])
    parser.add_argument("--fused-only", action="store_true", help="only the ops that npufuse declares")
    parser.add_argument("--match", default="", help="only the ops whose name matches this regular expression")
    parser.add_argument("--limit", type=int, help="at most this many samples of each op and dtype")
    options = parser.parse_args()
    torch.set_num_threads(1)
    sweep = Sweep(options.backend)
    ops = [op for op in (fused_ops() if options.fused_only else EVERY_OP) if re.search(options.match, op.full_name)]
    for position, op in enumerate(ops, 1):
        known = len(sweep.mismatches)
        for dtype in options.dtypes:
            sweep.run(op, getattr(torch, dtype), options.limit)
        sweep.run_errors(op)
        print(f"{position}/{len(ops)} {op.full_name}", *sweep.mismatches[known:], sep="\n  ", flush=True)
    for (name, rule), count in sweep.excused.items():
        print(f"{name}: {count:,} {rule}")
    counts = itertools.chain([("ops", len(ops))], sweep.counts.items(), [("mismatches", len(sweep.mismatches))])
    print(", ".join(f"{count:,} {name}" for name, count in counts))
    return bool(sweep.mismatches)


if __name__ == "__main__":
    sys.exit(main())
