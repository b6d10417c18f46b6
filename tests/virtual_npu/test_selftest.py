"""The command for the first person with an NPU."""

import re

import torch
import torch.nn.functional as F

from npufuse.cli import main, npu_benchmark, selftest


def attention(query, key, value, is_causal):
    """The stand-in cannot compute the vendor's. Any function of the three will do."""
    return query @ key.mT @ value / 64


def test_the_selftest_trains_a_model_in_three_ways_and_measures_the_constants(vendor, monkeypatch, capsys):
    sizes = npu_benchmark.Sizes(1, 32, 2, 8, 24, steps=3, launches=20, cached_bytes=1024, uncached_bytes=4096)
    monkeypatch.setattr(npu_benchmark, "SIZES", sizes)
    monkeypatch.setattr(F, "scaled_dot_product_attention", attention)
    monkeypatch.setattr(selftest, "available_backends", lambda: ["npu"])
    monkeypatch.setattr(selftest, "_BLOCKS", [])
    assert main(["doctor", "--selftest"]) == 0
    output = capsys.readouterr().out
    rows = re.findall(r"^\| (eager|fusion\(\)|torch.compile) \| ([\d.]+) \| ([\d.]+) \| yes \|", output, re.MULTILINE)
    assert len(rows) == 3 and all(float(last) < float(first) for _, first, last in rows), output
    assert re.search(r"\| Bandwidth of memory, TB/s \| [\d.e-]+ \| 1.2 \|", output)
    torch.compiler.reset()


def test_the_selftest_fails_on_other_losses(monkeypatch, capsys):
    def train(sizes, device, way):
        return npu_benchmark._Run([3.0, float("nan") if way == "fusion()" else 2.0], [1.0, 1.0], 0)

    monkeypatch.setattr(npu_benchmark, "_train", train)
    monkeypatch.setattr(npu_benchmark, "_constants", lambda *_: [])
    monkeypatch.setattr(selftest, "_BLOCKS", [])
    assert main(["doctor", "--selftest"]) == 1
    assert "| nan | NO |" in capsys.readouterr().out
