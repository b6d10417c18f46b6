"""A fault in the compiler, the cache or a launch loses no result, and is told at most once."""

import errno
import logging
import os
import shutil
import signal
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from hazards.harness import SIZE, block, restart, run_python, sample

from npufuse import Refusal
from npufuse.backends import compiler
from npufuse.backends.cpu.backend import CpuBackend
from npufuse.runtime import builds

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*fork")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NPUFUSE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(builds, "PATIENCE_SECONDS", 1e6)
    restart()
    yield tmp_path / "cache"
    restart()


def program(x, y):
    """Two flushes, with an intermediate that dies, an input that is overwritten, and two different kernels."""
    first = (x * 2 + 1)[:9].tolist()
    second = x * 2 + 1
    x.mul_(2).add_(1)
    return first, second, x, y.mul_(2).add_(1)


def run(**options):
    x, y = sample(), sample(SIZE + 7)
    expected = program(x.clone(), y.clone())
    with block(**options) as report:
        actual = program(x, y)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    return report


def told(caplog):
    assert {record.name for record in caplog.records} <= {"npufuse"}
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("body", "cause"),
    [(None, "was not found"), ("echo 'error: no licence'; exit 1", "no licence"), ("sleep 100", "did not finish")],
    ids=["missing", "failing", "hanging"],
)
def test_without_a_working_compiler_the_ops_run_eagerly(fake_cc, monkeypatch, caplog, body, cause):
    monkeypatch.setenv("CC", "no-such-cc")
    if body:
        fake_cc(body)
    if cause == "did not finish":
        monkeypatch.setenv("NPUFUSE_COMPILE_TIMEOUT", "0.1")
    for _ in range(2):
        report = run()
        assert (report.launches, report.ops_fused, report.ops_eager) == (0, 0, 8)
        assert {reason for _, reason in report.fallbacks} == {Refusal.BUILD_FAILED}
    (message,) = told(caplog)
    assert cause in message


def test_bad_timeout_loses_nothing(monkeypatch, caplog):
    monkeypatch.setenv("NPUFUSE_COMPILE_TIMEOUT", "soon")
    assert not run().launches
    (message,) = told(caplog)
    assert "NPUFUSE_COMPILE_TIMEOUT" in message


@pytest.mark.parametrize("fault", ["No space left", "Read-only", "other users can write"])
@pytest.mark.once
def test_unusable_cache_folder_still_gives_kernels(folder, monkeypatch, caplog, fault):
    folder.mkdir(0o700)
    if code := {"No space left": errno.ENOSPC, "Read-only": errno.EROFS}.get(fault):
        monkeypatch.setattr(os, "replace", mock.Mock(side_effect=OSError(code, os.strerror(code))))
    else:
        folder.chmod(0o777)
    assert run().launches
    (message,) = told(caplog)
    assert fault in message
    assert not any(folder.iterdir())


@pytest.mark.once
def test_cache_that_was_damaged_or_filled_on_another_cpu(folder, tmp_path, monkeypatch, caplog):
    def compiles_of_a_new_process(name):
        monkeypatch.setenv("NPUFUSE_CACHE_DIR", str(tmp_path / name))
        restart()
        report = run()
        assert report.launches
        return report.compiles

    kernels = compiles_of_a_new_process("cache")
    assert (kernels > 0, compiles_of_a_new_process("cache")) == (True, 0)

    for binary in shutil.copytree(folder, tmp_path / "damaged").glob("*.so"):  # The originals are mapped here.
        os.truncate(binary, 2000)
    assert compiles_of_a_new_process("damaged") == kernels

    (tmp_path / "cpuinfo").write_text("flags\t: sse2\n")
    monkeypatch.setattr(compiler, "_CPUINFO", tmp_path / "cpuinfo")
    assert compiles_of_a_new_process("cache") == kernels
    assert not told(caplog)


def in_children(count, action):
    """Forks, since a new interpreter would spend seconds importing torch. Returns the exit codes."""
    children = []
    for _ in range(count):
        children.append(os.fork())
        if not children[-1]:
            try:
                os._exit(0 if action() else 1)
            finally:
                os._exit(2)
    return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]


@pytest.mark.once
def test_process_killed_in_the_middle_of_a_build(fake_cc, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    fake_cc(f'cc "$@" || exit; if mkdir "{tmp_path}/killed"; then kill -9 $PPID; fi 2>/dev/null')
    assert in_children(1, run) == [-signal.SIGKILL]
    assert run().launches
    assert not told(caplog)


@pytest.mark.once
def test_eight_processes_build_the_same_kernel(fake_cc, tmp_path, caplog):
    def build():
        with block() as report:
            result = x * 2 + 1
        return report.launches == 1 and torch.equal(result, x * 2 + 1) and not told(caplog)

    x, arrivals = sample(), tmp_path / "arrivals"
    fake_cc(f'echo >> "{arrivals}"; until [ $(wc -l < "{arrivals}") -ge 8 ]; do sleep 0.05; done; cc "$@"')
    assert in_children(8, build) == [0] * 8
    with block() as report:
        result = x * 2 + 1
    assert (report.launches, report.compiles, torch.equal(result, x * 2 + 1)) == (1, 0, True)


def test_background_compile_runs_eagerly_until_the_kernels_are_there(monkeypatch, caplog):
    may_build, build, started = threading.Event(), CpuBackend.build, []
    monkeypatch.setattr(CpuBackend, "build", lambda *arguments: may_build.wait() and build(*arguments))
    with mock.patch.object(
        builds, "start", lambda *key, start=builds.start: started.append(start(*key)) or started[-1]
    ):
        try:
            report = run(compile="background")
        finally:
            may_build.set()
    assert (report.launches, {reason for _, reason in report.fallbacks}) == (0, {Refusal.STILL_BUILDING})
    builds.wait(started)
    report = run(compile="background")
    assert (report.ops_fused, report.ops_eager) == (8, 0)
    assert not told(caplog)


def test_background_compile_waits_when_algorithms_must_be_deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        report = run(compile="background")
    finally:
        torch.use_deterministic_algorithms(False)
    assert (report.ops_fused, report.ops_eager) == (8, 0)


@pytest.mark.once
def test_blocks_at_the_end_of_the_interpreter():
    result = run_python(Path(__file__).with_name("with_exit.py"))
    assert result.stdout.splitlines() == [f"{place} [3.0] 1" for place in ("thread", "open block", "new block")]
    assert not result.stderr
