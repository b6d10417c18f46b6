"""What the report concludes from given times."""

import dataclasses
import json

import pytest

from npufuse.refusal import Aside, Flush, Refusal
from npufuse.report import Report


def report(*entries, **totals):
    made = Report(seconds=10.0, gemms=1, **totals)
    for op, reason, seconds in entries:
        made.charge((op, reason, None), seconds)
    return made


def test_shares_add_up_and_a_vendors_op_is_no_fallback():
    made = report(
        ("aten.convolution_backward.default", Refusal.UNSUPPORTED_OP, 2),
        ("aten.mm.default", Refusal.TOO_SMALL, 1),
        ("aten.upsample_bilinear2d.default", Refusal.UNSUPPORTED_OP, 0.5),
        ("aten.cumsum.default", Flush.UNFUSED_OP, 0.25),
        ("AdamW.step", Aside.SMALL_OPS, 1),
        kernel_seconds=1,
        vendor_seconds=2,
        capture_seconds=0.25,
        compile_seconds=1.5,
    )
    assert made.shares == (1, 5, 0.5, 1, 0.5, 1.5, 0.5)
    assert made.advice[0].startswith("60% went to AdamW.step, unfused, and to matrix") and len(made.advice) == 2
    assert "aten.cumsum.default: an unfused op needed" in str(made)
    assert made.flushes == {Flush.UNFUSED_OP: 1} and len(made.fallbacks) == 3
    assert json.loads(json.dumps(made.to_dict()))["shares"]["vendor"] == 5


def test_an_estimate_of_capture_gives_way_to_the_clock():
    assert report(kernel_seconds=9, capture_seconds=5).shares.overhead == 1


def test_saved_bytes_do_not_hide_a_loss():
    made = report(
        kernel_seconds=0.5, capture_seconds=6, bytes_saved=871 << 20, bytes_moved=871 << 19, modelled_seconds=1.5
    )
    assert made.verdict.startswith("Probably slower than eager") and "to 0.5x its speed" in made.verdict
    assert made.advice[0].startswith("60% was npufuse's overhead") and "MB" not in str(made)


def test_a_gain_is_given_apart_from_compiling():
    made = report(kernel_seconds=2, bytes_saved=3, bytes_moved=1, compile_seconds=4, compiles=9, vendor_seconds=3.9)
    made.modelled_seconds = 5
    assert made.verdict.startswith("Probably faster than eager (roughly 1.5x to 2.0x its speed), apart from 4.00 s")
    assert made.advice[0].startswith("40% went to compiling")


def test_a_slow_kernel_is_not_taken_for_a_gain():
    made = report(kernel_seconds=9, bytes_saved=8, bytes_moved=1, modelled_seconds=2)
    assert made.verdict.startswith("Unclear whether it beats eager (roughly 0.3x to 8.2x")


def test_graph_nodes_are_not_called_products_if_there_was_none():
    assert Report(seconds=1, vendor_seconds=1).shares[:3] == (0, 0, 1)


def test_stepping_aside():
    made = report(("Net.forward", Aside.SMALL_OPS, 9.8), capture_seconds=0.1)
    assert made.verdict.startswith("About eager's speed. npufuse stepped aside for 98%")
    (advice,) = made.advice
    assert "Net.forward" in advice and "torch.compile" in advice


def test_a_part_that_is_bound_by_products_is_not_sent_to_a_compiler():
    made = report(("backward", Aside.SMALL_OPS, 7), vendor_seconds=2, kernel_seconds=0.5)
    assert made.advice[0].startswith("90% went to backward, unfused, and to matrix products")
    assert "80% of the time of the ops" in made.advice[0] and "torch.compile" not in str(made)


def test_frequent_reads_are_named():
    assert "Each item runs the queue" in report(("item", Flush.HOST_READ, 6)).advice[0]


@pytest.mark.parametrize(
    "made", [Report(), report(kernel_seconds=9, bytes_saved=9, bytes_moved=1, times_kernels=False)]
)
def test_no_verdict_without_times(made):
    assert made.verdict.startswith("None") and "Verdict: None" in str(made)


def test_every_field_is_added():
    names = [each.name for each in dataclasses.fields(Report) if each.name not in ("costs", "times_kernels")]
    part, total = Report(**dict.fromkeys(names, 1), times_kernels=False), Report()
    total.add(part)
    total.include(part)
    assert {name: getattr(total, name) for name in names} == dict.fromkeys(names, 2) | {"seconds": 1}
    assert not total.times_kernels
