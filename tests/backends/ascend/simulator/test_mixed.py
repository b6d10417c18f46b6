"""The cube core and the flags between cores. Each kernel is its own correct twin when `broken` is not set."""

import pytest
import torch
from backends.ascend.simulator.harness import Bodies

from npufuse.backends.ascend.simulator.host import SimulationError

M, N, K = 20, 40, 24

# A product of M by K and K by N halves, in steps that a case can change or leave out. It lands at the output's start.
SETUP = """
    bool broken = option, cube = false;
    if ASCEND_IS_AIC cube = true;
    auto x = global<half>(input); auto z = global<float>(output);
    LocalTensor<half> a1, b1, a2, b2; LocalTensor<float> c, u;
    if (cube) {
      a1 = local<half, TPosition::A1>(2048); b1 = local<half, TPosition::B1>(3072);
      a2 = local<half, TPosition::A2>(2048); b2 = local<half, TPosition::B2>(3072);
      c = local<float, TPosition::CO1>(6144);
    } else {
      u = local<float>(1600);
    }
    Nd2NzParams left(1, 20, 24, 0, 24, 32, 1, 0), right(1, 24, 40, 0, 40, 32, 1, 0);
    MmadParams sizes(20, 40, 24, 0, false, true);
    FixpipeParamsV220 result(40, 20, 32, 40, false);
    auto load = [&] { DataCopy(a1, x, left); DataCopy(b1, x[480], right); };
    auto stage = [&] {
      for (int i = 0; i < 2; i++) {
        LoadData(a2[i * 512], a1[i * 256], LoadData2DParams(0, 2, 2, 0, 0, false, 0));
        LoadData(b2[i * 768], b1[i * 256], LoadData2DParams(0, 3, 2, 0, 0, true, 0));
      }
    };
    auto multiply = [&] { Mmad(c, a2, b2, sizes); };
    auto store = [&] { Fixpipe(z, c, result); };
    auto product = [&] { load(); settle(); stage(); settle(); multiply(); settle(); store(); };
    auto fetch = [&] { DataCopy(u, z[GetSubBlockIdx() * 400], 400); };
"""


def on_cube(body):
    return f"if (cube) {{ {body} }}"


def event(name):
    return f"if (!broken) sync<HardEvent::{name}>();"


READY = "CrossCoreSetFlag<2, PIPE_FIX>(0);"

# fmt: off
CASES = {
    "capacity InitBuffer L1": on_cube("local<half, TPosition::B1>(broken ? 507 * 1024 : 506 * 1024);"),
    "capacity InitBuffer L0A": on_cube("local<half, TPosition::A2>(62 * 1024 + broken);"),
    "capacity InitBuffer L0B": on_cube("local<half, TPosition::B2>(61 * 1024 + broken);"),
    "capacity InitBuffer L0C": on_cube("local<float, TPosition::CO1>(122 * 1024 + broken);"),
    "core InitBuffer UB on the cube": "if (cube == broken) local<float>(32);",
    "core InitBuffer L1 on a vector core": "if (cube != broken) local<half, TPosition::A1>(32);",
    "core Duplicate on the cube": "if (cube == broken) Duplicate(cube ? c : u, 0.f, 8);",
    "core FetchEventID a cube event on a vector core": "if (cube != broken) sync<HardEvent::M_FIX>();",
    "position Mmad factors swapped": on_cube("Mmad(c, broken ? b2 : a2, b2, sizes);"),
    "position DataCopy straight to L0A": on_cube("DataCopy(broken ? a2 : a1, x, left);"),
    "alignment LoadData fractal":
        on_cube("LoadData(a2[broken ? 16 : 256], a1, LoadData2DParams(0, 1, 1, 0, 0, false, 0));"),
    "alignment Mmad result": on_cube("Mmad(c[broken ? 16 : 256], a2, b2, MmadParams(16, 16, 16, 0, false, true));"),
    "field DataCopy nValue": on_cube("if (broken) left.nValue = 16385; load();"),
    "field DataCopy a row stride that wraps": on_cube("left.srcDValue = broken ? uint16_t(65536) : 24; load();"),
    "field Mmad one row": on_cube("sizes.m = 2 - broken; multiply();"),
    "field Mmad depth": on_cube("if (broken) sizes.k = 4096; multiply();"),
    "field Fixpipe srcStride": on_cube("if (broken) result.srcStride = 20; product();"),
    "field CrossCoreSetFlag id": "if (cube) CrossCoreSetFlag<2, PIPE_FIX>(15 + broken); else CrossCoreWaitFlag(15);",
    "dtype Mmad mixed factors": on_cube("if (broken) Mmad(c, a2, as<bfloat16_t>(b2), sizes); else multiply();"),
    "dtype Mmad half result": on_cube("if (broken) Mmad(as<half>(c), a2, b2, sizes); else multiply();"),
    "cast-mode Fixpipe conversion": on_cube("if (broken) result.quantPre = QuantMode_t::F322F16; product();"),
    "overlap DataCopy strips": on_cube("left.dstNzC0Stride = 20 - broken; load();"),
    "overlap Fixpipe rows": on_cube("result.dstStride = 40 - broken; product();"),
    "local-range LoadData source": on_cube("LoadData(a2, a1, LoadData2DParams(broken, 4, 1, 0, 0, false, 0));"),
    "local-range Mmad result": on_cube("sizes.n = 48 + broken; multiply();"),
    "global-range DataCopy rows": on_cube("right.nValue = 24 + broken; load();"),
    "global-range Fixpipe rows": on_cube("result.dstStride = 40 + broken; product();"),
    "undefined Fixpipe depth rounded up": on_cube("if (broken) sizes.k = 32; product();"),
    "undefined Fixpipe accumulating on nothing": on_cube("sizes.cmatrixInitVal = !broken; product();"),
    "undefined Fixpipe beyond the rows": on_cube("sizes.m = 20 - broken; product();"),
    "undefined Fixpipe beyond the columns": on_cube("sizes.n = 40 - broken; product();"),
    "event LoadData after the load": on_cube(f"load(); {event('MTE2_MTE1')} stage();"),
    "event DataCopy over L1 in use": on_cube(f"stage(); {event('MTE1_MTE2')} load();"),
    "event Mmad after LoadData": on_cube(f"stage(); {event('MTE1_M')} multiply();"),
    "event LoadData over L0 in use": on_cube(f"multiply(); {event('M_MTE1')} stage();"),
    "event Fixpipe after Mmad": on_cube(f"load(); settle(); stage(); settle(); multiply(); {event('M_FIX')} store();"),
    "event Mmad over L0C in use": on_cube(f"product(); {event('FIX_M')} multiply();"),
    "barrier Mmad small products": on_cube("multiply(); if (!broken) PipeBarrier<PIPE_M>(); multiply();"),
    "flag SetFlag an id that the TPipe holds":
        on_cube("SetFlag<HardEvent::M_MTE1>(3 - broken); WaitFlag<HardEvent::M_MTE1>(3);"),
    "race DataCopy before the flag":
        f"""if (cube) {{ product(); {READY} }} else {{ if (broken) fetch(); CrossCoreWaitFlag(0);
        if (!broken) fetch(); }}""",
    "race DataCopy flag from the wrong pipe": f"""if (cube) {{
        product(); if (broken) CrossCoreSetFlag<2, PIPE_M>(0);
        else {READY} }} else {{ CrossCoreWaitFlag(0); fetch(); }}""",
    "race Fixpipe over a tile in use":
        f"""if (cube) {{ product(); {READY} CrossCoreWaitFlag(1); settle(); store(); }} else {{
        CrossCoreWaitFlag(0); fetch();
        if (broken) CrossCoreSetFlag<2, PIPE_V>(1); else CrossCoreSetFlag<2, PIPE_MTE2>(1); }}""",
    "race DataCopy the two vector cores":
        "if (!cube) { Duplicate(u, 0.f, 8); settle(); DataCopy(z[broken ? 0 : 8 * GetBlockIdx()], u, 8); }",
    "cross-core CrossCoreWaitFlag never set": f"if (cube) {{ {READY} }} else CrossCoreWaitFlag(broken);",
    "cross-core CrossCoreWaitFlag only one vector core answers":
        "if (cube) CrossCoreWaitFlag(0); else if (!broken || GetSubBlockIdx()) CrossCoreSetFlag<2, PIPE_MTE3>(0);",
    "cross-core the left set": f"if (cube) {{ {READY} }} else if (!broken || GetSubBlockIdx()) CrossCoreWaitFlag(0);",
    "cross-core CrossCoreSetFlag sixteen unanswered":
        f"for (int i = 0; i < 15 + broken; i++) if (cube) {{ {READY} }} else CrossCoreWaitFlag(0);",
    "cross-core CrossCoreSetFlag from the scalar pipe":
        f"if (!cube) CrossCoreWaitFlag(0); else if (broken) CrossCoreSetFlag<2, PIPE_S>(0); else {READY}",
}
# fmt: on

DOUBLED = f"""if (cube) {{ product(); {READY} }} else {{
    CrossCoreWaitFlag(0); fetch(); settle(); Add(u, u, u, 400); settle();
        DataCopy(z[GetBlockIdx() * 400], u, 400); }}"""
BODIES = Bodies({**CASES, "doubled": DOUBLED}, SETUP, kind="__mix__(1, 2)")


def launch(case, broken=False):
    memory = torch.randint(-4, 5, (4096,), generator=torch.Generator().manual_seed(0)).half()
    factors, output = memory[: M * K + K * N], memory[2048:].view(torch.float32)[: M * N]
    counts = BODIES.run(case, factors, output, broken)
    return factors[: M * K].view(M, K).float(), factors[M * K :].view(K, N).float(), output.view(M, N), counts


def test_a_product_with_tails_reaches_the_vector_cores():
    left, right, output, counts = launch("doubled")
    assert torch.equal(output, 2 * left @ right)
    assert counts.work == (2 * (M * K + K * N) + 3 * 4 * M * N,)


@pytest.mark.parametrize("case", CASES)
def test_a_broken_kernel_is_caught_and_its_twin_passes(case):
    rule, call = case.split()[:2]
    with pytest.raises(SimulationError, match=f"^{rule}: {call} "):
        launch(case, broken=True)
    assert launch(case)[-1].peak_ub_bytes >= 1600
