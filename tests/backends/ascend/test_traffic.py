"""The blocks of the time model's benchmark, at smaller sizes."""

import importlib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import npufuse
from npufuse.api import scope
from npufuse.backends.ascend.limits import COSTS
from npufuse.backends.ascend.rates import LAUNCH_SECONDS
from npufuse.backends.ascend.simulator.runtime import collect_counts
from npufuse.lowering.options import Options

# Each is shrunk only so far that all 40 cores still have several full tiles.
SHRINKS = {
    "gelu_in_cache": 1,
    "gelu": 16,
    "gelu_backward": 8,
    "rms_norm_bf16": 4,
    "rms_norm_backward": 2,
    "rotary_bf16": 1,
    "swiglu_bf16": 8,
    "gated_residual_and_modulate": 4,
    "masked_softmax": 4,
    "batch_norm_residual_channels_last": 8,
    "adamw_loop": 3,
    "adamw_foreach": 3,
}


@pytest.fixture
def traffic(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    return importlib.import_module("ascend_traffic")


def build(traffic, name, shrink):
    torch.manual_seed(0)
    return traffic.BLOCKS[name](lambda function: function, shrink)


def test_every_block_is_covered(traffic):
    assert SHRINKS.keys() == traffic.BLOCKS.keys()


@pytest.mark.parametrize("name", SHRINKS)
def test_counts_and_modelled_time(traffic, name):
    counts = traffic.measure(build(traffic, name, SHRINKS[name]))
    assert counts.eager_ops == 0
    assert counts.least_bytes <= counts.fused_bytes <= 1.1 * counts.least_bytes < counts.unfused_bytes
    assert counts.mean_transfer >= 8192
    assert counts.conflicts < 0.05
    assert counts.seconds < counts.unfused_seconds
    # At these sizes, filling the pipeline and the small launches at the end take a larger share.
    assert counts.seconds <= 1.15 * counts.memory_seconds + (counts.launches - 0.25) * LAUNCH_SECONDS
    assert counts.scalar_accesses <= counts.fused_bytes / 4096


@pytest.mark.parametrize("name", ["tanh", "sin", "pow"])
def test_the_schedulers_estimate_is_near_the_model(traffic, name):
    x = torch.rand(256, 4096).add(0.5).bfloat16()
    modelled = traffic.measure(lambda: traffic.OPS[name](x)).vector_seconds
    additions = 2 + COSTS.primitives[name]  # With the two casts.
    assert x.numel() * additions * COSTS.addition == pytest.approx(modelled, rel=0.25)


@pytest.mark.parametrize("name", SHRINKS)
def test_values(traffic, name):
    expected, step = build(traffic, name, 64)(), build(traffic, name, 64)
    with npufuse.fusion(backend="ascend-sim") as report:
        actual = step()
    assert report.launches
    torch.testing.assert_close(actual, expected)


def test_the_table_gives_counts_that_can_be_worked_out_by_hand(traffic, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["ascend_traffic.py", "-k", "in_cache"])
    traffic.main()
    # Eight ops on 1 MiB each: six read one tensor and two read two. A launch takes 2.7 us, and a MiB 0.874.
    # Only two of the 18 MiB come from memory. In the L2 cache a MiB takes 0.150.
    assert "| `gelu_in_cache` | 8 | 25.7 | 1 | 0 | 4.4 |" in capsys.readouterr().out


def test_an_unknown_block_is_named(traffic, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["ascend_traffic.py", "-k", "glue"])
    with pytest.raises(SystemExit):
        traffic.main()
    assert "no block has 'glue' in its name" in capsys.readouterr().err


CHAINS = {
    "a lone op": (False, torch.tanh),
    "bias and tanh gelu": (True, lambda x: F.gelu(x + x[0], approximate="tanh")),
    "bias and erf gelu": (False, lambda x: F.gelu(x + x[0])),
    "a power in a chain": (True, lambda x: (x * 2 + 1) ** 1.7),
    "two waves": (True, lambda x: (x * 3 + 1).sin().cos() * 2 + 1),
}


@pytest.mark.parametrize("name", CHAINS)
def test_the_defaults_choose_no_kernel_that_is_slower_than_its_ops_memory_time(traffic, name, monkeypatch):
    monkeypatch.setattr(Options, "fuses_all", property(lambda _: False))  # As on a device.
    monkeypatch.setattr(scope, "is_capturing_graph", lambda: True)  # So that the mode does not step aside.
    (has_kernel, chain), x = CHAINS[name], torch.rand(2048, 4096).bfloat16()
    with collect_counts() as launches, npufuse.fusion(backend="ascend-sim") as report:
        result = chain(x)
    torch.testing.assert_close(result, chain(x))
    assert bool(launches) == has_kernel
    # Each op here reads one tensor and writes another.
    memory_seconds = report.ops_fused * (LAUNCH_SECONDS + 2 * x.nbytes * COSTS.byte) if launches else 0
    assert sum(counts.time.seconds for counts in launches) <= memory_seconds


def test_adamw_over_96_tensors_takes_a_few_launches():
    parameters = [torch.nn.Parameter(torch.randn(shape)) for shape in [(60, 200), (200,), (7, 33)] * 32]
    twins = [torch.nn.Parameter(parameter.detach().clone()) for parameter in parameters]
    for parameter, twin in zip(parameters, twins, strict=True):
        parameter.grad = twin.grad = torch.randn_like(parameter)
    fused, eager = (torch.optim.AdamW(each, foreach=True) for each in (parameters, twins))
    for _ in range(2):
        eager.step()
        with collect_counts() as launches, npufuse.fusion(backend="ascend-sim"):
            fused.step()
    torch.testing.assert_close(parameters, twins)
    assert 1 <= len(launches) <= 4


def test_a_layer_norms_backward_reads_rows_of_4096_floats_once(traffic):
    x, gain, shift = (torch.randn(shape, requires_grad=True) for shape in [(640, 4096), 4096, 4096])
    y = F.layer_norm(x, (4096,), gain, shift)
    seed = torch.randn_like(y)
    counts = traffic.measure(lambda: torch.autograd.grad(y, (x, gain, shift), seed, retain_graph=True))
    assert counts.fused_bytes <= 1.15 * counts.least_bytes
