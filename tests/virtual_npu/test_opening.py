"""Which machines are accepted, and what the others are told."""

import os
import subprocess
import sys

import pytest
import torch_npu
from virtual_npu.samples import scale

from npufuse.backends.ascend.device import describe, open_device
from npufuse.backends.base import BuildError
from npufuse.refusal import Refusal, Refused

pytestmark = pytest.mark.usefixtures("reopen")


def the_one_warning(caplog):
    for _ in range(2):
        with pytest.raises(Refused) as refused:
            open_device(0)
        assert refused.value.reason is Refusal.CHIP
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("npufuse", "WARNING")
    return record.getMessage()


def test_a_sound_machine_is_described():
    assert list(describe()) == [
        ("torch_npu", "2.13.0", ""),
        ("CANN", "8.5.0", ""),
        ("Ascend C compiler", "8.5.0", ""),
        ("chip", "Ascend910B3", ""),
        ("cube=True", None, "it needs CANN 9.1, and this is 8.5.0; nothing else needs that"),
    ]


@pytest.mark.parametrize("chip", ["Ascend910B1", "Ascend910B2C", "Ascend910B4-1", "Ascend910_9362", "Ascend910_9391"])
def test_a2_and_a3_open(cann, chip):
    cann.set(chip=chip)
    assert open_device(0).backend.name == "ascend"
    assert open_device(0) is open_device(0) is not open_device(1)


@pytest.mark.parametrize("chip", ["Ascend910B", "Ascend910ProB", "Ascend910A", "Ascend310P3", "Ascend950PR_9599"])
def test_other_chips_are_refused(cann, caplog, chip):
    cann.set(chip=chip)
    assert f"{chip} is not supported" in the_one_warning(caplog)


@pytest.mark.parametrize("version", ["8.5.0.alpha001", "9.0.0-beta.2", "10.0.0"])
def test_newer_cann_opens(monkeypatch, version):
    monkeypatch.setattr(torch_npu.utils, "get_cann_version", lambda package: version)
    assert open_device(0).has_streams


@pytest.mark.parametrize(
    ("versions", "cause"),
    [
        ({"CANN": "8.3.RC1", "COMPILER": "8.3.RC1"}, "8.3.RC1 is too old"),
        ({"CANN": "", "COMPILER": ""}, "no CANN version"),
    ],
)
def test_old_or_partial_cann_is_refused(monkeypatch, caplog, versions, cause):
    monkeypatch.setattr(torch_npu.utils, "get_cann_version", versions.get)
    assert cause in the_one_warning(caplog)


def test_a_cann_without_its_compiler_opens_but_compiles_nothing(monkeypatch, empty_cache):
    monkeypatch.setattr(torch_npu.utils, "get_cann_version", {"CANN": "8.5.0", "COMPILER": ""}.get)
    with pytest.raises(BuildError, match="no COMPILER version"):
        open_device(0).backend.build(scale())


@pytest.mark.parametrize("function", ["aclrtGetSocName", "aclrtGetDeviceInfo"])
def test_a_failed_query_is_passed_on(cann, caplog, function):
    cann.set(failing=function)
    assert f"EE9999: injected into {function}" in the_one_warning(caplog)


def test_torch_npu_without_cann_is_described_and_imported_only_then():
    script = """
import sys
from npufuse.backends.ascend.device import describe
assert "torch_npu" not in sys.modules
for finding in describe():
    print(finding.found, finding.advice)
"""
    environment = {**os.environ, "LD_LIBRARY_PATH": "", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    output = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    for library in ("libhccl.so", "libascendcl.so", "libacl_rtc.so"):
        assert f"None {library}: cannot open" in output.stdout
