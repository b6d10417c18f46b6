"""The verdict says only what was measured, and following a piece of advice removes its cause."""

import dataclasses
import json
import re
import subprocess
import sys

import pytest
import torch

import npufuse
from npufuse import cli
from npufuse.refusal import Aside, Flush, Refusal
from npufuse.report import Report, advice


def report(*entries, **totals):
    made = Report(seconds=10.0, gemms=1, **totals)
    for op, reason, seconds in entries:
        made.charge((op, reason, None), seconds)
    return made


def test_shares_add_up_and_hold_no_estimate():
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
    assert made.shares == (1, 5, 0.5, 1, 0.25, 1.5, 0.75)
    assert "aten.cumsum.default: an unfused op needed" in str(made)
    assert made.flushes == {Flush.UNFUSED_OP: 1} and len(made.fallbacks) == 3
    assert json.loads(json.dumps(made.to_dict()))["shares"]["vendor"] == 5


def test_graph_nodes_are_not_called_products_if_there_was_none():
    assert Report(seconds=1, vendor_seconds=1).shares[:3] == (0, 0, 1)


def test_the_verdict_gives_measured_shares_and_no_speed():
    made = report(("Net.forward", Aside.SMALL_OPS, 7), kernel_seconds=2, ops_fused=40, launches=4)
    assert made.verdict.startswith("40 fused ops took 20% of the time. npufuse stepped aside for 70%")
    estimated = dataclasses.replace(made, modelled_seconds=99, capture_seconds=1, bytes_saved=9, bytes_moved=1)
    assert str(estimated) == str(made) and not re.search(r"\d\.\dx|faster|slower", str(made))


def test_the_verdict_without_kernels_or_their_times():
    assert Report().verdict.startswith("None") and report().verdict.startswith("Nothing was fused")
    assert "%" not in report(kernel_seconds=9, launches=1, times_kernels=False).verdict


@pytest.mark.parametrize(
    "entry",
    [
        ("aten.mm.default", Refusal.DISABLED, 9),
        ("aten.convolution.default", Refusal.UNSUPPORTED_OP, 9),
        ("aten.randn_like.default", Refusal.UNSUPPORTED_OP, 9),
        ("aten.cumsum.default", Flush.UNFUSED_OP, 9),
        ("item", Flush.HOST_READ, 9),  # One read is no habit.
        ("backward", Aside.SMALL_OPS, 9),
        ("aten.add.Tensor", Refusal.DISABLED, 0.4),
    ],
)
def test_no_advice_without_a_sure_remedy(entry):
    assert report(entry).advice == []


@pytest.fixture
def advice_for(monkeypatch):
    """All the advice for a call, however little time each cause took on this machine."""
    monkeypatch.setattr(advice, "LEAST_SHARE", 0)
    monkeypatch.setattr(advice, "MOST_ADVICE", 9)

    def run(function, **options):
        fused = npufuse.fusion(function, min_numel=0, **options)
        fused(torch.ones(8, 8))
        return " ".join(fused.report.advice)

    return run


@pytest.mark.parametrize(
    ("function", "options", "words", "followed"),
    [
        (lambda x: x * 2 + 1, {"disable_ops": "add"}, "Leave those options out", {}),
        (lambda x: x * 2 + 1, {"only_ops": "add"}, "Leave those options out", {}),
        (lambda x: (x * 2).sum(1), {"level": 1}, "pointwise ops. Use level=2", {"level": 2}),
        (lambda x: x[:, :4] * 2 + 1, {"level": 1}, "contiguous tensors. Use level=2", {"level": 2}),
    ],
)
def test_following_advice_on_options(advice_for, function, options, words, followed):
    assert words in advice_for(function, **options)
    assert words not in advice_for(function, **followed)


def test_following_advice_on_reads(advice_for):
    words = "Keep the values as tensors, and read them once"
    assert words in advice_for(lambda x: [(x * scale).sum().item() for scale in range(12)])
    assert words not in advice_for(lambda x: torch.stack([(x * scale).sum() for scale in range(12)]).tolist())


def test_following_advice_on_the_compiler(tmp_path, monkeypatch, capsys):
    def new_run():
        command = [sys.executable, "-m", "npufuse", "run", "--min-numel=0", "--json=report.json", "job.py"]
        subprocess.run(command, cwd=tmp_path, check=True)
        return " ".join(json.loads((tmp_path / "report.json").read_text())["advice"])

    (tmp_path / "job.py").write_text(
        "import torch\nfrom npufuse.report import advice\nadvice.LEAST_SHARE = 0\ny = (torch.ones(8) * 3).sum()"
    )
    monkeypatch.setenv("NPUFUSE_CACHE_DIR", str(tmp_path / "cache"))
    with monkeypatch.context() as broken:
        broken.setenv("CC", "no-such-compiler")
        assert "python -m npufuse doctor" in new_run()
        assert cli.main(["doctor"]) == 1 and "`no-such-compiler` was not found" in capsys.readouterr().out
    mended = new_run()
    assert "doctor" not in mended and "Run it again" in mended
    assert new_run() == ""


def test_every_field_is_added():
    names = [
        each.name for each in dataclasses.fields(Report) if each.name not in ("costs", "times_kernels", "slowest_ops")
    ]
    part, total = Report(**dict.fromkeys(names, 1), times_kernels=False), Report()
    total.add(part)
    total.include(part)
    assert {name: getattr(total, name) for name in names} == dict.fromkeys(names, 2) | {"seconds": 1}
    assert not total.times_kernels
