import inspect
import json

import torch

import npufuse
from npufuse import Flush, Refusal
from npufuse.frontend.mode import eager as routes
from npufuse.report import Report
from npufuse.runtime import builds
from npufuse.runtime import source_line as origin


def test_a_fused_optimizer_is_not_called_unsupported():
    weight = torch.nn.Parameter(torch.ones(4))
    weight.grad = torch.ones(4)
    with npufuse.fusion() as report:
        torch.optim.AdamW([weight], fused=True).step()
    assert report.fallbacks["aten._fused_adamw_.default", Refusal.FUSED_OPTIMIZER] == 1


def test_counts():
    x = torch.randn(256, 256)
    with npufuse.fusion() as report:
        y = (x * 2 + 1).t()
        z = y.cumsum(0)
        torch.empty_like(z)
        x[:4] + 1
    assert (report.ops_fused, report.ops_eager, report.launches) == (2, 2, 1)
    assert report.bytes_saved == 2 * x.nbytes
    assert report.flushes == {Flush.UNFUSED_OP: 1}
    assert report.fallbacks == {
        ("aten.cumsum.default", Refusal.UNSUPPORTED_OP): 1,
        ("aten.add.Tensor", Refusal.TOO_SMALL): 1,
    }
    logged = json.loads(json.dumps(report.to_dict()))
    assert logged["launches"] == 1 and logged["flushes"][0]["reason"] == "unfused_op"
    assert {entry["explanation"] for entry in logged["fallbacks"]} == {Refusal.UNSUPPORTED_OP, Refusal.TOO_SMALL}


def test_compiles_count_only_what_a_compiler_built(monkeypatch, tmp_path):
    monkeypatch.setenv("NPUFUSE_CACHE_DIR", str(tmp_path / "cache"))
    compiles = []
    for size in (10, 11, 12):
        if size != 11:
            builds.start.cache_clear()
        with npufuse.fusion(min_numel=0) as report:
            kept = torch.ones(size, dtype=torch.int16) * 3
        compiles.append(report.compiles)
        assert report.launches == 1 and kept[0] == 3
    assert compiles == [1, 0, 0]


def test_the_printed_report_ranks_by_cost_and_fits_a_screen():
    report = Report()
    for index in range(100):
        report.charge((f"aten.op{index}.default", Refusal.UNSUPPORTED_OP, None), seconds=index, count=100 - index)
    for reason in Flush:
        report.charge((None, reason, None), 1.0)
    lines = str(report).splitlines()
    assert len(lines) <= 24
    assert "aten.op99.default: npufuse has no formula for this op" in lines[2]
    assert "95 more" in str(report)


def test_source_lines():
    x = torch.randn(64)
    with npufuse.fusion(min_numel=0, source_lines=True) as report:
        y = x + 1
        torch.nn.functional.normalize(y.cumsum(0), p=3, dim=0).tolist(), (line := inspect.currentframe().f_lineno)
    entries = report.to_dict()
    assert {entry["line"] for entry in entries["fallbacks"] + entries["flushes"]} == {f"api/test_report.py:{line}"}
    assert f"[api/test_report.py:{line}]" in str(report)


def test_no_frames_are_walked_unless_asked(monkeypatch):
    monkeypatch.setattr(routes, "user_line", None)
    monkeypatch.setattr(origin, "package_of", None)
    with npufuse.fusion(min_numel=0) as report:
        (torch.ones(4) + 1).cumsum(0)
    assert report.launches == 1


def test_nested_blocks_add_to_the_outer_report():
    with npufuse.fusion(min_numel=0) as outer:
        x = torch.ones(4)
        with npufuse.fusion(min_numel=0) as inner:
            y = x + 1
    assert (inner.ops_fused, outer.ops_fused, y[0]) == (1, 2, 2)


def test_kernels_appear_in_the_profiler():
    x = torch.randn(64)
    with torch.profiler.profile() as profile, npufuse.fusion(min_numel=0):
        y = (x * 2).sigmoid()
    assert "npufuse_mul_sigmoid" in {event.name for event in profile.events()}
    torch.testing.assert_close(y, (x * 2).sigmoid())


def test_bytes_not_kept_are_printed_when_there_are_any():
    assert "not kept" not in str(Report()) and "3.0 MiB not kept" in str(Report(bytes_not_kept=3 << 20))
