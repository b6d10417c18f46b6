"""Fixtures that steer the virtual NPU."""

import ctypes
import functools

import pytest
import torch
import torch_npu
from virtual_npu.vendor import computing

from npufuse.backends.ascend import device
from npufuse.backends.ascend.device import examiner, shim
from npufuse.backends.ascend.simulator import host


class Cann:
    """The stand-in's controls. The settings are those that `setting` reads in cann/."""

    def __init__(self):
        self._library = ctypes.CDLL("libascendcl.so")
        self._changed = set()

    def set(self, **settings):
        self._changed.update(settings)
        for name, value in settings.items():
            self._library.virtualSet(name.encode(), str(value).encode())

    def reset(self):
        self.set(**dict.fromkeys(self._changed, ""))

    def calls(self, function):
        return self._library.virtualCalls(function.encode())

    def launches(self):
        """Those of npufuse and of torch_npu's ops so far."""
        torch.npu.synchronize()
        return self.calls("aclrtLaunchKernelWithHostArgs") + self._library.virtualOps()

    def idle(self, value):
        torch.npu.synchronize()
        self._library.virtualIdle(value)


@pytest.fixture(scope="session", autouse=True)
def cold_cache(tmp_path_factory):
    """A cached kernel would hide the stand-in's compiler, and one of its binaries must never reach a real device."""
    host.load_runtime()  # This much may come from the usual cache.
    shim.library()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NPUFUSE_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture(scope="session", autouse=True)
def used_devices():
    """torch_npu aborts in backward if a device has been waited for but never used."""
    for index in range(torch.npu.device_count()):
        torch.zeros(1).to(f"npu:{index}")


@pytest.fixture(autouse=True)
def cann(request):
    """Also seeds each test differently, so that memory left by an earlier one never holds the right answer."""
    torch.manual_seed(sum(index * byte for index, byte in enumerate(request.node.nodeid.encode())))
    controls = Cann()
    yield controls
    controls.reset()
    for index in range(torch.npu.device_count()):
        torch.npu.synchronize(index)  # Raises if a kernel broke one of the simulator's rules.


@pytest.fixture
def reopen(monkeypatch):
    """Gives the test devices of its own. Call it to forget them again, as a new process would.

    A call that an earlier test made with the same shapes and options still goes to that test's device.
    """
    monkeypatch.setattr(device, "_open", functools.cache(device._open.__wrapped__))
    return device._open.cache_clear


@pytest.fixture
def empty_cache(monkeypatch, tmp_path, reopen):
    monkeypatch.setenv("NPUFUSE_CACHE_DIR", str(tmp_path / "kernels"))


@pytest.fixture
def idle_device(cann, empty_cache, monkeypatch):
    """The device computes nothing, and kernels are rendered but not compiled. For counts of launches and of bytes.

    The test must use shapes that no other test does, since those calls keep its hollow kernels.
    """
    monkeypatch.setattr(examiner.Examiner, "examine", lambda _, kernel, sources, options: hollow(sources))
    cann.idle(True)
    yield
    cann.idle(False)
    torch.npu.empty_cache()


def hollow(sources):
    return examiner.Verdict([b"hollow"] * len(sources), None)


@pytest.fixture
def external_stream():
    """A stream that torch_npu did not make."""
    torch.npu.current_stream()  # Gives this thread its device.
    handle = ctypes.c_void_p()
    assert ctypes.CDLL("libascendcl.so").aclrtCreateStream(ctypes.byref(handle)) == 0
    return torch.npu.ExternalStream(handle.value)


@pytest.fixture
def vendor():
    """Without this, torch_npu's ops compute nothing but copies."""
    with computing():
        yield


@pytest.fixture
def cann_9_1(monkeypatch, cann, reopen):
    monkeypatch.setattr(torch_npu.utils, "get_cann_version", lambda package: "9.1.0")
    cann.set(compiler="has the light header")
