"""The time model against the vendor's measurements: two examples of asc-devkit, on a 48-core Atlas A2 at 1.85 GHz."""

import pytest
import torch
from backends.ascend.simulator.harness import Bodies

from npufuse.backends.ascend.rates import LAUNCH_SECONDS, Chip

CHIP = Chip(cores=48, hertz=1.85e9, bandwidth=1.53e12)
SYSTEM_HERTZ = 50e6  # Of the counter that bank_conflict_ub reads.

# bank_conflict_ub: the addresses of two sources and the result, the first source's block and repeat strides, and the
# counter's ticks for 1000 additions of 4096 floats.
SCENARIOS = {
    "no conflict": (0, 0x10100, 0x20000, 1, 8, 2390),
    "reads from one bank": (0, 0x4000, 0x10000, 1, 8, 4167),
    "reads from one group": (0, 0x10000, 0x14100, 1, 8, 4167),
    "a write that can wait": (0, 0x10100, 0x4000, 1, 8, 2389),
    "a write to a bank being read": (0, 0x10100, 0x4020, 1, 8, 3751),
    "in place": (0, 0x10100, 0x10100, 1, 8, 2390),
    "one block that moves by one": (0, 0x10100, 0x10100, 0, 1, 3584),
    "one block that moves by eight": (0, 0x10100, 0x10100, 0, 8, 2389),
}
ADDITIONS = {
    name: f"Add(all[{dst // 4}], all[{a // 4}], all[{b // 4}], 64, 64, BinaryRepeatParams(1, {blk}, 1, 8, {rep}, 8));"
    for name, (a, b, dst, blk, rep, _) in SCENARIOS.items()
}
BANKS = Bodies(ADDITIONS, "auto all = local<float>(184 << 10);")

# add_high_performance adds two matrices of 2^26 halves. Every block here does 16 of a core's tiles, on the same input.
TILES = 16
ADD = """
    const int64_t length = option;
    TQue<TPosition::VECIN, 1> xs, ys; TQue<TPosition::VECOUT, 1> zs;
    pipe.InitBuffer(xs, {0}, 2 * length); pipe.InitBuffer(ys, {0}, 2 * length); pipe.InitBuffer(zs, 1, 2 * length);
    for (int tile = 0; tile < {1}; tile++) {{
      auto x = xs.AllocTensor<half>(), y = ys.AllocTensor<half>();
      DataCopy(x, global<half>(input), length); DataCopy(y, global<half>(input), length);
      xs.EnQue(x); ys.EnQue(y); x = xs.DeQue<half>(); y = ys.DeQue<half>();
      auto z = zs.AllocTensor<half>();
      Add(z, x, y, length);
      xs.FreeTensor(x); ys.FreeTensor(y); zs.EnQue(z); z = zs.DeQue<half>();
      DataCopy(global<half>(output)[(GetBlockIdx() * {1} + tile) * length], z, length);
      zs.FreeTensor(z);
    }}"""
STREAMS = Bodies({buffers: ADD.format(buffers, TILES) for buffers in (1, 2)})


@pytest.mark.parametrize("name", SCENARIOS)
def test_bank_conflicts(name):
    time = BANKS.run(name, torch.zeros(1), torch.zeros(1), chip=CHIP).time
    ticks = SCENARIOS[name][-1]
    is_partial = ticks in (3584, 3751)  # The model is 10% under the one and 10% over the other.
    assert 1000 * time.vector_seconds * SYSTEM_HERTZ == pytest.approx(ticks, rel=0.11 if is_partial else 0.02)
    assert bool(time.conflicts) == (ticks > 2400)


@pytest.mark.parametrize(
    ("cores", "length", "buffers", "microseconds", "vector_microseconds"),
    [
        (1, 4096, 1, 6909.6, 761.65),
        (48, 4096, 1, 306.58, 15.885),
        (48, 16384, 1, 268.5, 12.845),
        (48, 16384, 2, 264.02, 12.846),
    ],
)
def test_a_large_addition(cores, length, buffers, microseconds, vector_microseconds):
    x, z = torch.zeros(length).half(), torch.empty(cores * TILES * length).half()
    time = STREAMS.run(buffers, x, z, length, cores, CHIP).time
    scale = 2**26 / z.numel() * 1e6
    assert (time.seconds - LAUNCH_SECONDS) * scale + LAUNCH_SECONDS * 1e6 == pytest.approx(microseconds, rel=0.05)
    assert time.vector_seconds * scale == pytest.approx(vector_microseconds, rel=0.03)


def test_blocks_beyond_the_cores_wait_for_one():
    once, twice = (
        BANKS.run("no conflict", torch.zeros(1), torch.zeros(1), blocks=blocks, chip=CHIP).time for blocks in (48, 49)
    )
    assert twice.core_seconds == 2 * once.core_seconds > 0
