"""How the backend is reached, its options, and its reports."""

import os
import subprocess
import sys
import threading

import pytest
import torch
from compiled.harness import assert_as_eager, compiled, ops_left, random
from torch._dynamo.exc import BackendCompilerFailed

import npufuse
from npufuse import Refusal
from npufuse.backends.base import BuildError
from npufuse.backends.cpu.backend import CpuBackend
from npufuse.backends.cpu.program import CpuProgram


def chain(x):
    return (x * 2 + 1).tanh()


def test_it_needs_no_import():
    script = """
import sys, torch
run = torch.compile(lambda x: x * 2 + 1, backend="npufuse")
assert run(torch.ones(3)).tolist() == [3, 3, 3]
assert sys.modules["npufuse"].compiled_report().launches == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ)


def test_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x).tanh() - labels).square().mean()}

    def trained(**settings):
        torch.manual_seed(0)
        model, data = Model(4, 2), [{"x": torch.randn(4), "labels": torch.randn(2)} for _ in range(16)]
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=3, learning_rate=0.1, use_cpu=True, save_strategy="no", disable_tqdm=True, **settings
        )
        transformers.Trainer(model, arguments, train_dataset=data).train()
        return model.state_dict()

    npufuse.register_with_accelerate()
    npufuse.register_with_accelerate()
    torch.testing.assert_close(trained(torch_compile_backend="npufuse"), trained())
    assert npufuse.compiled_report().launches


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"poison": True}}, "'poison' belongs to fusion"),
        ({"options": {"enabled": False}}, "'enabled' belongs to fusion"),
        ({"options": {"verfy": True}}, "verify"),
        ({"options": {"level": 7}}, "level"),
        ({"mode": "max-autotune"}, "mode='max-autotune' belongs to Inductor"),
    ],
)
def test_bad_options_are_refused_by_name(settings, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        torch.compile(chain, backend="npufuse", **settings)(torch.ones(3))


def test_options_choose_what_fuses():
    report = assert_as_eager(chain, random((5, 7)), disable_ops="tanh", source_lines=True)
    (cause,) = [cause for cause in report.costs if cause[1] is Refusal.DISABLED]
    assert (
        cause[0] == "aten.tanh.default" and cause[2] == f"compiled/test_entrance.py:{chain.__code__.co_firstlineno + 1}"
    )
    report = assert_as_eager(chain, random((5, 7)), fuses=False, min_numel=36)
    assert ops_left(report) == {"mul", "add", "tanh"} and not report.launches


def test_the_environment_switches_it_off(monkeypatch):
    monkeypatch.setenv("NPUFUSE_DISABLE", "1")
    assert assert_as_eager(chain, random((5, 7)), exact=True, fuses=False) == npufuse.Report()


def test_the_report_outside_a_block():
    run, x = compiled(lambda x: chain(x @ x).cumprod(0)), torch.randn(8, 8)
    for _ in range(3):
        run(x)
    report = npufuse.compiled_report(reset=True)
    assert (report.ops_fused, report.ops_eager, report.gemms, report.launches) == (9, 6, 3, 3)
    assert report.fallbacks == {("aten.cumprod.default", Refusal.UNSUPPORTED_OP): 3}
    assert report.seconds > report.kernel_seconds + report.vendor_seconds > report.kernel_seconds > 0
    assert npufuse.compiled_report() == npufuse.Report()


@pytest.mark.parametrize("steps_aside", [False, True])
def test_in_a_block_it_sees_pending_values_and_counts_there(steps_aside):
    run = compiled(chain)
    for _ in range(3):
        x = torch.randn(5, 7, requires_grad=True)
        with npufuse.fusion(min_numel=0) as report:
            pending = x * 3 - 1
            with npufuse.eager() if steps_aside else torch.enable_grad():
                y = run(pending)
            (gradient,) = torch.autograd.grad(y, x, torch.ones(5, 7))
        expected = chain(x * 3 - 1)
        torch.testing.assert_close((y, gradient), (expected, *torch.autograd.grad(expected.sum(), x)))
        assert report.launches >= 4 and not report.fallbacks
    assert npufuse.compiled_report() == npufuse.Report()


def test_in_a_block_it_waits_for_pending_readers_of_what_it_mutates():
    run = compiled(lambda x: x.mul_(2).add_(1))
    for _ in range(2):
        x = torch.ones(8)
        with npufuse.fusion(min_numel=0):
            before = x * 5 + 1
            run(x)
        assert before.tolist() == [6] * 8 and x.tolist() == [3] * 8


def test_threads():
    run, inputs = compiled(lambda x: chain(chain(x @ x) @ x)), [torch.randn(16, 16) for _ in range(3)]
    expected, wrong = [run(x) for x in inputs], []

    def work(x, y):
        wrong.extend(1 for _ in range(200) if not torch.equal(run(x), y))

    threads = [threading.Thread(target=work, args=pair) for pair in zip(inputs, expected, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong and npufuse.compiled_report().launches > 600


def test_a_failed_build_runs_the_graph_eagerly(monkeypatch):
    def fail(*_):
        raise BuildError("no compiler")

    def function(x):  # No other test may have built this kernel.
        return x.mul_(1.5).sin().neg().exp().neg().abs().neg() + x

    monkeypatch.setattr(CpuBackend, "build", fail)
    report = assert_as_eager(function, random((5, 7)), exact=True, fuses=False)
    assert not report.launches and {reason for _, reason in report.fallbacks} == {Refusal.BUILD_FAILED}


def test_a_background_build_is_used_once_it_has_ended(monkeypatch):
    build, may_end = CpuBackend.build, threading.Event()
    monkeypatch.setattr(CpuBackend, "build", lambda *args: may_end.wait(60) and build(*args))

    def function(x):  # No other test may have built this kernel.
        return x.cos().neg().abs().neg().exp().neg() * x

    run, x = compiled(function, compile="background"), torch.randn(5, 7)
    try:
        assert torch.equal(run(x), function(x))
        assert {reason for _, reason in npufuse.compiled_report().fallbacks} == {Refusal.STILL_BUILDING}
    finally:
        may_end.set()
    with npufuse.fusion(min_numel=0):  # It waits for the same kernel.
        y = function(x)
    assert torch.equal(run(x), y) and npufuse.compiled_report().launches == 1


def test_the_profiler_names_the_kernels():
    run, x = compiled(chain), torch.randn(5, 7)
    run(x), run(x)
    with torch.profiler.profile() as profile:
        run(x)
    assert "npufuse_mul_add_tanh" in [event.name for event in profile.events()]


def test_dump_dir(tmp_path):
    compiled(chain, dump_dir=tmp_path)(torch.randn(5, 7))
    assert {".c", ".ir", ".txt", ".dot"} <= {path.suffix for path in tmp_path.iterdir()}


def test_verify_checks_every_call(monkeypatch):
    bind, skips = CpuProgram.bind, []

    def faulty(program, geometry):
        launch = bind(program, geometry)
        return lambda addresses, scalars: launch(addresses, [0.5] * len(scalars) if skips else scalars)

    monkeypatch.setattr(CpuProgram, "bind", faulty)
    run, x = compiled(chain, verify=True), torch.randn(13, 17)
    torch.testing.assert_close(run(x), chain(x))
    skips.append(True)
    with pytest.raises(npufuse.VerificationError, match=r"aten.mul.Tensor at compiled/test_entrance.py"):
        run(x)
