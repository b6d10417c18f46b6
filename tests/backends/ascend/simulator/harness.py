"""Puts many small kernel bodies in one source, so that one compile serves a whole test module."""

import functools
import struct

import torch

from npufuse.backends.ascend.simulator.host import build

COMMON = """
#include "kernel_operator.h"
using namespace AscendC;

template <HardEvent event> __aicore__ void sync() {
  TEventID id = GetTPipePtr()->FetchEventID(event);
  SetFlag<event>(id);
  WaitFlag<event>(id);
}
template <class T> __aicore__ GlobalTensor<T> global(GM_ADDR address) {
  GlobalTensor<T> tensor;
  tensor.SetGlobalBuffer((__gm__ T*)address);
  return tensor;
}
template <class T, TPosition position = TPosition::VECCALC> __aicore__ LocalTensor<T> local(uint32_t bytes) {
  TBuf<position> buffer;
  GetTPipePtr()->InitBuffer(buffer, bytes);
  return buffer.template Get<T>();
}
template <class U, class T> __aicore__ LocalTensor<U> as(const LocalTensor<T>& tensor) {
  return tensor.template ReinterpretCast<U>();
}
__aicore__ inline void settle() { PipeBarrier<PIPE_ALL>(); }
"""


class Bodies:
    """Each body sees `input`, `output`, the integer `option`, a `pipe`, and whatever `setup` declares."""

    def __init__(self, bodies, setup="", finish="", kind="__vector__"):
        self.names = list(bodies)
        cases = "\n".join(f"case {index}: {{ {body} }} break;" for index, body in enumerate(bodies.values()))
        self.source = f"""{COMMON}
            extern "C" __global__ {kind} void bodies(GM_ADDR input, GM_ADDR output, int64_t which, int64_t option) {{
              TPipe pipe;
              {setup}
              switch (which) {{ {cases} }}
              {finish}
            }}"""

    @functools.cached_property
    def kernel(self):
        return build(self.source, "bodies")

    def run(self, name, input: torch.Tensor, output: torch.Tensor, option=0, blocks=1, chip=None):
        """`output` counts as uninitialised."""
        arguments = struct.pack("QQqq", input.data_ptr(), output.data_ptr(), self.names.index(name), option)
        return self.kernel.launch(
            blocks, arguments, [(input.data_ptr(), input.nbytes)], [(output.data_ptr(), output.nbytes)], chip
        )
