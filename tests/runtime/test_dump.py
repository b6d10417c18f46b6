import shutil

import pytest
import torch

import npufuse


def step(x):
    return ((x @ x).relu() * 2).sum(-1)


def test_each_distinct_graph_is_written_once(tmp_path, backend):
    folder, x = tmp_path / "a folder; with $odd 'name'", torch.randn(8, 8)
    fused = npufuse.fusion(dump_dir=folder, min_numel=0, backend=backend)(step)
    for _ in range(3):
        torch.testing.assert_close(fused(x), step(x))
    (text,), (picture,), (ir,) = (list(folder.glob(pattern)) for pattern in ("*.txt", "*.dot", "*.ir"))
    assert "aten.relu.default(b1:float32[8,8]/[8,1])" in text.read_text()
    assert "the vendor's GEMM: calls [0]" in text.read_text()
    assert "call1 -> call2" in picture.read_text()
    assert "reduce_sum" in ir.read_text()
    assert "npufuse_relu_mul_sum(" in ir.with_suffix(".c" if backend == "auto" else ".asc").read_text()


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_graphviz_draws_it(tmp_path):
    npufuse.fusion(dump_dir=tmp_path, min_numel=0)(step)(torch.randn(8, 8))
    (picture,) = tmp_path.glob("*.svg")
    assert "aten.relu.default" in picture.read_text()


def test_a_folder_that_goes_bad_loses_nothing(tmp_path, caplog):
    folder, x = tmp_path / "dump", torch.randn(8, 8)
    fused = npufuse.fusion(dump_dir=folder, min_numel=0)(step)
    folder.rmdir()
    folder.touch()
    torch.testing.assert_close(fused(x), step(x))
    assert fused.report.launches and "could not write to dump_dir" in caplog.text
