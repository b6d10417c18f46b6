"""A new kernel is compiled and tested in another process, and the cache keeps the outcome."""

import shutil
import subprocess
import sys

import pytest
import torch
import torch_npu
from virtual_npu.samples import bound_scale, row_sum, scale

import npufuse
from npufuse.backends import cache
from npufuse.backends.ascend.device import acl, checked, examiner, open_device
from npufuse.backends.base import BuildError
from npufuse.refusal import Refusal

pytestmark = pytest.mark.usefixtures("empty_cache")

NO_BARRIERS = {"miscompile": r"PipeBarrier<PIPE_V>\(\)", "miscompile_as": "(void)0"}


def build(make=scale):
    return open_device(0).backend.build(make())


def forbid_examining(monkeypatch):
    monkeypatch.setattr(examiner.Examiner, "examine", lambda *_: pytest.fail("the cache should have served this"))


def assert_the_device_works():
    x = torch.randn(100)
    there = x.npu()
    assert torch.equal(bound_scale(open_device(0), 100)(there, there, 2.0).cpu(), x * 2 + x)


def test_this_process_neither_compiles_nor_tries_a_kernel(cann):
    watched = "aclrtcCompileProg", "aclrtLaunchKernelWithHostArgs", "aclrtMemcpy"
    before = list(map(cann.calls, watched))
    assert build().compiled
    assert list(map(cann.calls, watched)) == before


def test_a_fault_on_a_core_would_stop_the_process_that_launched_it(cann):
    script = """
import torch
from virtual_npu.samples import scale, layout
from npufuse.backends.ascend.device import acl, checked, runtime
x, device = torch.ones(99).npu(), runtime.DeviceRuntime(0)
program = device.program(scale())
device.load([acl.compile_source(binary.source, checked.OPTIONS) for binary in device.binaries], True)
program.bind(layout(scale(), (99,)))([x.data_ptr()] * 3, [1.0])
with torch.npu.stream(torch.npu.Stream()):
    torch.npu.default_stream().record_event().synchronize()
    torch.ones(99).npu()
"""
    cann.set(**NO_BARRIERS)
    ended = subprocess.run([sys.executable, "-c", script], cwd="tests", capture_output=True, text=True)
    assert ended.returncode and "507035" in ended.stderr


def test_a_fault_on_a_core_harms_nothing_and_is_remembered(cann, monkeypatch):
    cann.set(**NO_BARRIERS)
    with pytest.raises(BuildError, match=r"faulted in its known-answer test.*code 507035: barrier"):
        build(row_sum)
    cann.reset()
    assert_the_device_works()
    forbid_examining(monkeypatch)
    with pytest.raises(BuildError, match=r"faulted.*keeps this verdict"):
        build(row_sum)


def test_a_kernel_that_hangs_is_given_up_and_remembered(cann, monkeypatch):
    cann.set(miscompile=r"TPipe pipe;", miscompile_as="for (volatile int i = 0;; i = 0); TPipe pipe;")
    with monkeypatch.context() as patch, pytest.raises(BuildError, match=r"did not finish .* in 0.5 s"):
        patch.setattr(examiner, "TRIAL_SECONDS", 0.5)
        build(row_sum)
    cann.reset()
    assert_the_device_works()
    forbid_examining(monkeypatch)
    with pytest.raises(BuildError, match="did not finish"):
        build(row_sum)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"compiler": "crashes"}, "ended with status -6"),
        ({"compiler": "hangs"}, "was not compiled within 1 s"),
        ({"failing": "aclrtMemcpy"}, r"(?s)could not be tested.*injected into aclrtMemcpy"),
    ],
    ids=["crash", "hang", "no copy"],
)
def test_trouble_that_may_pass_is_not_remembered(cann, monkeypatch, settings, cause):
    build(row_sum)  # The process is now running.
    cann.set(**settings)
    with monkeypatch.context() as patch, pytest.raises(BuildError, match=cause):
        patch.setattr(examiner, "COMPILE_SECONDS", 1 if "hangs" in settings.values() else 600)
        build()
    cann.reset()
    assert build().compiled


@pytest.mark.parametrize(
    "function", sorted({*acl.COMPILER_FUNCTIONS} - {"aclrtcGetCompileLog", "aclrtcGetCompileLogSize"})
)
def test_an_error_in_any_call_of_the_compiler_is_passed_on(cann, function):
    cann.set(failing=function)
    with pytest.raises(BuildError, match=f"EE9999: injected into {function}"):
        build()


@pytest.mark.parametrize("failing", ["", "aclrtcGetCompileLogSize", "aclrtcGetCompileLog"])
def test_a_compile_error_brings_the_log_or_says_why_not(cann, failing):
    cann.set(miscompile='#include "kernel_operator.h"', miscompile_as='#include "absent.h"', failing=failing)
    with pytest.raises(BuildError, match=f"injected into {failing}" if failing else r"(?s)176003.*absent\.h"):
        build()


def test_a_python_that_cannot_be_started_is_named(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/nonexistent/python")
    with pytest.raises(BuildError, match=r"no process could be started.*/nonexistent/python"):
        examiner.Examiner(0).examine(scale(), [], checked.OPTIONS)


def test_the_compiler_is_asked_to_optimise():
    build()
    (entry,) = cache.directory().glob("*.json")
    assert b"--npu-arch=dav-2201 -O3" in checked._read(entry).images[0]


def test_the_light_header_is_used_from_cann_9(cann, monkeypatch):
    monkeypatch.setattr(torch_npu.utils, "get_cann_version", lambda package: "9.0.0")
    with pytest.raises(BuildError, match=r"kernel_basic_intf\.h"):  # So it was asked for.
        build()
    cann.set(compiler="has the light header")
    assert_the_device_works()


def test_the_cache_is_keyed_by_options_and_versions(reopen, monkeypatch):
    def compiles(**versions):
        reopen()
        monkeypatch.setattr(torch_npu.utils, "get_cann_version", lambda package: versions.get(package, "8.5.0"))
        return build().compiled

    assert [compiles(), compiles(), compiles(CANN="8.5.1"), compiles(COMPILER="8.5.1")] == [True, False, True, True]
    monkeypatch.setattr(checked, "OPTIONS", (*checked.OPTIONS, "-g"))
    assert compiles()


def test_a_copied_cache_serves_a_machine_with_no_compiler(reopen, monkeypatch, tmp_path):
    build()
    monkeypatch.setenv("NPUFUSE_CACHE_DIR", str(shutil.copytree(cache.directory(), tmp_path / "container")))
    monkeypatch.setattr(acl, "COMPILER_LIBRARY", "libacl_rtc_absent.so")
    monkeypatch.setattr(acl, "compiler", acl.compiler.__wrapped__)
    forbid_examining(monkeypatch)
    reopen()
    assert_the_device_works()
    with pytest.raises(BuildError, match=r"not in the cache, and there is no compiler: libacl_rtc_absent\.so"):
        build(row_sum)


def test_a_program_need_not_wait_for_its_kernels(vendor):
    x = torch.randn(500)
    there, reports = x.npu(), []
    for compile in ("background", "blocking", "background"):
        with npufuse.fusion(min_numel=0, compile=compile) as report:
            result = (there * 3).abs() - 1
        assert torch.equal(result.cpu(), (x * 3).abs() - 1)
        reports.append((report.launches, {reason for _, reason in report.fallbacks}))
    assert reports == [(0, {Refusal.STILL_BUILDING}), (1, set()), (1, set())]


def test_the_cube_needs_cann_9_1(vendor, caplog):
    x = torch.randint(-4, 5, (32, 32)).half()
    there = x.npu()
    for cube in (False, True):
        assert "cube" not in caplog.text
        with npufuse.fusion(min_numel=0, cube=cube) as report:
            result = torch.mm(there, there).abs()
    assert torch.equal(result.cpu(), (x @ x).abs()) and report.gemms == 1
    assert caplog.text.count("ignores cube=True: it needs CANN 9.1, and this is 8.5.0") == 1
