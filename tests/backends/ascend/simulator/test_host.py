"""Building, launching and counting."""

import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from npufuse.backends.ascend.simulator.host import Counts, SimulationError, build
from npufuse.backends.base import BuildError

# Named after a function of the C library, which must not run in its place.
SOURCE = """
#include "kernel_operator.h"
using namespace AscendC;
extern "C" __global__ __vector__ void sync(GM_ADDR input, GM_ADDR output, int64_t size) {
  TPipe pipe;
  TQue<TPosition::VECIN, 1> in;
  TQue<TPosition::VECOUT, 1> out;
  pipe.InitBuffer(in, 2, 4096);
  pipe.InitBuffer(out, 2, 4096);
  GlobalTensor<float> x, z;
  x.SetGlobalBuffer((__gm__ float*)input);
  z.SetGlobalBuffer((__gm__ float*)output);
  float factor = x.GetValue(0);
  PipeBarrier<PIPE_ALL>();
  for (int64_t start = GetBlockIdx() * 1024; start < size; start += GetBlockNum() * 1024) {
    uint32_t count = size - start < 1024 ? size - start : 1024;
    DataCopyExtParams row{1, count * 4, 0, 0, 0};
    auto a = in.AllocTensor<float>();
    DataCopyPad(a, x[start], row, DataCopyPadExtParams<float>{});
    in.EnQue(a);
    a = in.DeQue<float>();
    auto result = out.AllocTensor<float>();
    Muls(result, a, factor, 1024);
    PipeBarrier<PIPE_V>();
    Add(result, result, a, 1024);
    out.EnQue(result);
    in.FreeTensor(a);
    result = out.DeQue<float>();
    DataCopyPad(z[start], result, row);
    out.FreeTensor(result);
  }
}
"""


@pytest.fixture(scope="module")
def kernel():
    return build(SOURCE, "sync")


def launch(kernel, x, z, blocks, overrun=0):
    arguments = struct.pack("QQq", x.data_ptr(), z.data_ptr(), len(x) + overrun)
    return kernel.launch(blocks, arguments, [(x.data_ptr(), x.nbytes)], [(z.data_ptr(), z.nbytes)])


def test_a_launch_computes_and_counts(kernel):
    x, z = torch.arange(2.0, 5002), torch.empty(5000)
    counts = launch(kernel, x, z, blocks=2)
    assert torch.equal(z, x * 3)
    assert counts == Counts(20008, 20000, 10, 10, 2, 16384, work=(4 + 8 * 2952, 4 + 8 * 2048))


def test_one_core_may_update_in_place(kernel):
    x = torch.full((1000,), 2.0)
    launch(kernel, x, x, blocks=1)
    assert torch.equal(x, torch.full((1000,), 6.0))


def test_a_second_build_comes_from_the_disk(kernel):
    again = build(SOURCE, "sync")
    assert not again.compiled


def test_threads_keep_their_results_and_errors_apart(kernel):
    def work(index):
        x, z = torch.full((200_000,), float(index)), torch.empty(200_000)
        for _ in range(5):
            with pytest.raises(SimulationError, match=r"^global-range: DataCopyPad on core 3"):
                launch(kernel, x, z, blocks=8, overrun=1)
            launch(kernel, x, z, blocks=8)
        return torch.equal(z, x * (index + 1))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


@pytest.mark.parametrize(("blocks", "arguments"), [(0, bytes(24)), (-1, bytes(24)), (65536, bytes(24)), (1, bytes(16))])
def test_a_bad_launch_is_refused(kernel, blocks, arguments):
    with pytest.raises(SimulationError, match=r"^launch: "):
        kernel.launch(blocks, arguments, [], [])


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("a, factor,", "a, 2.0,", "Muls"),
        ("int64_t size", "int32_t size", "8 bytes wide"),
        ("x.GetValue(0)", "(z.SetValue(0, 1.f), 0)", "SetValue"),
    ],
)
def test_what_a_device_cannot_take_does_not_compile(right, wrong, message):
    with pytest.raises(BuildError, match=message):
        build(SOURCE.replace(right, wrong), "sync")


def test_a_name_is_only_ever_an_identifier():
    with pytest.raises(ValueError, match="identifier"):
        build(SOURCE, "sync) int x; (")
