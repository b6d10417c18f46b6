"""torch_npu's task queue reports a failure once, and then drops every op. That one report must reach the program."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.usefixtures("empty_cache")

# A failure ends a device's queue for good, so each process serves one case on each of the two devices.
SCRIPT = """
import ctypes, os, sys, time
import torch, npufuse
from npufuse.backends.ascend.device import examiner

cann = ctypes.CDLL("libascendcl.so")
cann.virtualIdle(True)
examiner.Examiner.examine = lambda *_: examiner.Verdict([b"hollow"], None)

def fail(function, action):
    calls = cann.virtualCalls(function)
    cann.virtualSet(b"failing", function)
    action()
    while cann.virtualCalls(function) == calls:
        time.sleep(0.01)
    time.sleep(0.1)
    cann.virtualSet(b"failing", b"")

def before_a_product(x):
    step = npufuse.fusion(min_numel=0)(lambda: (x @ x) * 2 + 1)
    step(), torch.npu.synchronize()
    fail(b"aclnnInplaceCopy", lambda: x.t().contiguous())
    step()

def before_a_new_kernel(x, compile="blocking"):
    fail(b"aclnnInplaceCopy", lambda: x.t().contiguous())
    with npufuse.fusion(min_numel=0, compile=compile):
        return x * 2 + 1

def before_a_kernel_that_is_built_in_the_background(x):
    before_a_new_kernel(x, "background")

def in_our_own_launch(x):
    step = npufuse.fusion(min_numel=0)(lambda: x * 2 + 1)
    step(), torch.npu.synchronize()
    fail(b"aclrtLaunchKernelWithHostArgs", step)

for index, case in enumerate(sys.argv[1:]):
    torch.npu.set_device(index)
    x = torch.ones(64, 64).npu()
    x.t().contiguous(), torch.npu.synchronize()
    try:
        globals()[case](x)
        torch.npu.synchronize()
    except RuntimeError as error:
        print(case, "raised" if "The Inner error" in str(error) else error, flush=True)
os._exit(0)
"""


@pytest.mark.parametrize(
    "cases",
    [
        ("before_a_product", "before_a_new_kernel"),
        ("before_a_kernel_that_is_built_in_the_background", "in_our_own_launch"),
    ],
    ids=" and ".join,
)
def test_a_failure_on_the_task_queue_is_raised(cases):
    ended = subprocess.run([sys.executable, "-c", SCRIPT, *cases], capture_output=True, text=True, timeout=240)
    reports = [line for line in ended.stdout.splitlines() if line.startswith(cases)]
    assert reports == [f"{case} raised" for case in cases], ended.stderr[-2000:]
