"""Each kernel here breaks one rule when `broken` is set, and is its own correct twin when it is not."""

import pytest
import torch
from backends.ascend.simulator.harness import Bodies

from npufuse.backends.ascend.simulator.host import SimulationError

# `a` and `b` hold 1024 floats of input each, and `c` is uninitialised. They take 12 KiB of the unified buffer.
SETUP = """
    bool broken = option;
    auto x = global<float>(input), z = global<float>(output);
    auto a = local<float>(4096), b = local<float>(4096), c = local<float>(4096);
    auto bits = as<uint8_t>(c);
    DataCopy(a, x, 1024); DataCopy(b, x, 1024); settle();
    TQue<TPosition::VECIN, 1> in, other; TQue<TPosition::VECOUT, 1> out;
    DataCopyPadExtParams<float> plain;
    const auto LT = CMPMODE::LT; const auto BOTH = SELMODE::VSEL_TENSOR_TENSOR_MODE;
"""


def bytewise(nbytes):
    return f"DataCopyExtParams(1, {nbytes}, 0, 0, 0)"


def event(name):
    return f"if (!broken) sync<HardEvent::{name}>();"


def barrier(pipe):
    return f"if (!broken) PipeBarrier<PIPE_{pipe}>();"


def unless_broken(right, wrong):
    return f"if (broken) {{ {wrong}; }} else {{ {right}; }}"


def typed(call, right, wrong):
    """`call` on A, B and C, which view the tensors as the type T."""
    views = "using T = {}; auto A = as<T>(a), B = as<T>(b), C = as<T>(c); "
    return unless_broken(views.format(right) + call, views.format(wrong) + call)


def cast(to, source, mode):
    return f"Cast(as<{to}>(c), as<{source}>(a), RoundMode::CAST_{mode}, 64)"


def gather_mask(dst="c", pattern="1", count="128"):
    return f"uint64_t taken; GatherMask({dst}, a, {pattern}, true, {count}, GatherMaskParams(1, 1, 8, 0), taken);"


def transpose(dst="c", src="a", type="float", strides="1, 0, 0"):
    return f"""LocalTensor<{type}> to[16], from[16];
        for (int i = 0; i < 16; i++) to[i] = {dst}[i * 32 / sizeof({type})], from[i] = {src}[i * 32 / sizeof({type})];
        TransDataTo5HD(to, from, TransDataTo5HDParams(false, false, {strides}));"""


STORE_C = "settle(); DataCopy(z, c, 64);"
CYCLE = "auto t = in.AllocTensor<float>(); in.EnQue(t); t = in.DeQue<float>();"
ONE = "pipe.InitBuffer(in, 1, 256);"

# fmt: off
CASES = {
    # The key is the rule, the call that breaks it, and what is wrong.
    "capacity InitBuffer one byte too many": "local<float>(172 * 1024 + broken);",
    "capacity InitBuffer both halves count": "pipe.InitBuffer(in, 1 + broken, 100 * 1024);",
    "buffer-count InitBuffer nine at one position":
        "pipe.InitBuffer(in, 4, 32); pipe.InitBuffer(out, 8, 32); pipe.InitBuffer(other, 4 + broken, 32);",
    "buffer-count InitBuffer sixty-five": "for (int i = 0; i < 61 + broken; i++) local<float>(32);",

    "queue TPipe a second one": "if (broken) TPipe second;",
    "queue AllocTensor no InitBuffer": f"if (!broken) {ONE} {CYCLE} in.FreeTensor(t);",
    "queue AllocTensor none is free": """pipe.InitBuffer(in, 2 - broken, 32);
        auto s = in.AllocTensor<float>(), t = in.AllocTensor<float>(); in.FreeTensor(s); in.FreeTensor(t);""",
    "queue EnQue beyond the depth": """pipe.InitBuffer(in, 2, 32);
        auto s = in.AllocTensor<float>(), t = in.AllocTensor<float>(); in.EnQue(s); if (!broken) s = in.DeQue<float>();
        in.EnQue(t); t = in.DeQue<float>(); in.FreeTensor(s); in.FreeTensor(t);""",
    "queue DeQue empty": f"{ONE} {CYCLE} if (broken) in.DeQue<float>(); in.FreeTensor(t);",
    "queue FreeTensor another queue's":
        f"{ONE} pipe.InitBuffer(other, 1, 32); {CYCLE} (broken ? other : in).FreeTensor(t);",
    "queue Abs after FreeTensor": f"{ONE} {CYCLE} if (broken) in.FreeTensor(t); Abs(c, t, 8); in.FreeTensor(t);",
    "queue the never freed": f"{ONE} {CYCLE} if (!broken) in.FreeTensor(t);",

    "alignment Abs source": "Abs(c, a[broken ? 4 : 8], 8);",
    "alignment Abs destination": "Abs(c[broken ? 1 : 8], a, 8);",
    "alignment DataCopyPad load": f"DataCopyPad(c[broken ? 7 : 8], x[1], {bytewise(4)}, plain);",
    "alignment DataCopyPad store": f"DataCopyPad(z[1], a[broken ? 7 : 8], {bytewise(4)});",
    "alignment WholeReduceMax pairs": "WholeReduceMax(c[2 - broken], a, 64, 1, 1, 1, 8);",
    "alignment Gather offsets":
        "auto i = as<uint32_t>(b); Duplicate(i, 4u - broken, 8); settle(); Gather(c, a, i, 0, 8);",

    "field DataCopyPad blockCount":
        "DataCopyPad(local<float>(4096 * 32), x, DataCopyExtParams(4095 + broken, 4, 0, 0, 0), plain);",
    "field DataCopyPad blockLen in elements": f"DataCopyPad(c, x, {bytewise('broken ? 6 : 8')}, plain);",
    "field DataCopyPad blockLen too long": f"DataCopyPad(z, a, {bytewise('broken ? 1 << 21 : 8')});",
    "field DataCopyPad gap on chip": "DataCopyPad(z, a, DataCopyExtParams(1, 4, 65535 + broken, 0, 0));",
    "field DataCopyPad padding":
        f"DataCopyPad(c, x, {bytewise(4)}, DataCopyPadExtParams<float>(true, 0, 8 + broken, 0));",
    "field DataCopyPad wide padding value": f"""DataCopyPad(as<int64_t>(c), global<int64_t>(input), {bytewise(8)},
        DataCopyPadExtParams<int64_t>(true, 0, 1, broken));""",
    "field DataCopy no rows": "DataCopy(c, x, DataCopyParams(!broken, 1, 0, 0));",
    "field Abs repeats": "Abs(c, a, 64, 255 + broken, UnaryRepeatParams(1, 1, 0, 0));",
    "field Abs mask": "Abs(c, a, 64 + broken, 1, UnaryRepeatParams());",
    "field Abs mask bits": "uint64_t mask[] = {5, broken}; Abs(c, a, mask, 1, UnaryRepeatParams());",
    "field Abs count": "Abs(c, a, !broken);",
    "field ShiftLeft distance": "ShiftLeft(as<int32_t>(c), as<int32_t>(a), 32 + broken, 8);",
    "field SetFlag id": "SetFlag<HardEvent::V_S>(7 + broken); WaitFlag<HardEvent::V_S>(7);",
    "round-down DataCopy load": "DataCopy(c, x, 16 - broken);",
    "round-down DataCopy store": "DataCopy(z, a, 8 + broken);",

    "dtype Add bfloat16": typed("Add(C, A, B, 8)", "half", "bfloat16_t"),
    "dtype Mul int64": typed("Mul(C, A, B, 8)", "int32_t", "int64_t"),
    "dtype Maxs uint8": typed("Maxs(C, A, T(1), 8)", "int16_t", "uint8_t"),
    "dtype Div int32": typed("Div(C, A, B, 8)", "float", "int32_t"),
    "dtype Abs int32": typed("Abs(C, A, 8)", "half", "int32_t"),
    "dtype And int32": typed("And(C, A, B, 8)", "int16_t", "int32_t"),
    "dtype Duplicate uint8": typed("Duplicate(C, T(1), 8)", "bfloat16_t", "uint8_t"),
    "dtype Brcb int64": typed("Brcb(C, A, 1, BrcbRepeatParams())", "int32_t", "int64_t"),
    "dtype Compare int16": typed("Compare(bits, A, B, CMPMODE::EQ, 128)", "half", "int16_t"),
    "dtype Select int32": typed("Select(A, bits, A, B, BOTH, 64)", "float", "int32_t"),
    "dtype ReduceSum int32": typed("ReduceSum(C, A, B, 64)", "float", "int32_t"),
    "dtype Tanh bfloat16": typed("Tanh(A, B, bits, 64)", "half", "bfloat16_t"),
    "dtype Cast float to uint8": unless_broken(cast("uint8_t", "half", "RINT"), cast("uint8_t", "float", "RINT")),
    "dtype Cast bfloat16 to half":
        unless_broken(cast("float", "bfloat16_t", "NONE"), cast("half", "bfloat16_t", "NONE")),
    "cast-mode Cast to bfloat16":
        unless_broken(cast("bfloat16_t", "float", "RINT"), cast("bfloat16_t", "float", "NONE")),
    "cast-mode Cast to int32": unless_broken(cast("int32_t", "float", "TRUNC"), cast("int32_t", "float", "NONE")),
    "cast-mode Cast widening": unless_broken(cast("float", "half", "NONE"), cast("float", "half", "RINT")),
    "compare-count Compare float": "Compare(bits, a, b, LT, broken ? 32 : 64);",
    "compare-count CompareScalar half": "CompareScalar(bits, as<half>(a), half(0.f), LT, broken ? 64 : 128);",
    "compare-count Compare mask": "Compare(bits, a, b, LT, 64 - broken, 1, BinaryRepeatParams());",
    "compare-mode Compare int32": "Compare(bits, as<int32_t>(a), as<int32_t>(b), broken ? LT : CMPMODE::EQ, 64);",
    "select-mode Select register": "Select(a, bits, a, b, broken ? SELMODE::VSEL_CMPMASK_SPR : BOTH, 128);",
    "scratch Erf too small": "Erf(c, a, local<uint8_t>(broken ? 512 : 768), 64);",
    "scratch ReduceMax too small": "ReduceMax(c, a, local<float>(broken ? 96 : 128), 1024);",

    "overlap Add in part": "Add(a[broken ? 8 : 0], a, b, 64);",
    "overlap Cast widening": "Cast(broken ? a : c, as<half>(a), RoundMode::CAST_NONE, 64);",
    "overlap Abs an earlier repeat": "Abs(a[broken ? 128 : 0], a[64], 64, 2, UnaryRepeatParams());",
    "overlap Mul a broadcast block": "Mul(a, b, broken ? a : c, 64, 1, BinaryRepeatParams(1, 1, 0, 8, 8, 0));",
    "overlap Add accumulating in the first source": unless_broken(
        "Add(a, b, a, 64, 4, BinaryRepeatParams(1, 1, 1, 0, 8, 0))",
        "Add(a, a, b, 64, 4, BinaryRepeatParams(1, 1, 1, 0, 0, 8))"),
    "overlap Tanh in place": "Tanh(broken ? a : b, a, bits, 64);",
    "overlap Sin scratch": "Sin(b, a, broken ? as<uint8_t>(a) : bits, 64);",
    "overlap Brcb in place": "Brcb(broken ? a : c, a, 1, BrcbRepeatParams());",
    "overlap Compare bits": "Compare(broken ? as<uint8_t>(a) : bits, a, b, LT, 64);",
    "overlap WholeReduceSum a later repeat": "WholeReduceSum(a[broken ? 64 : 0], a, 64, 2, 1, 1, 8);",

    "undefined DataCopy never written": f"Duplicate(c, 1.f, 64 - broken); {STORE_C}",
    "undefined DataCopy computed": f"Duplicate(c, 1.f, 64 - broken); settle(); Add(c, c, a, 128); {STORE_C}",
    "undefined DataCopy cast": f"""Duplicate(as<half>(c[512]), half(1.f), 64 - broken); settle();
        Cast(c, as<half>(c[512]), RoundMode::CAST_NONE, 128); {STORE_C}""",
    "undefined DataCopy masked lane": f"""uint64_t mask[] = {{~uint64_t(0) - 4 * broken, 0}};
        Abs(c, a, mask, 1, UnaryRepeatParams()); {STORE_C}""",
    "undefined DataCopy chosen side": f"""auto m = local<uint16_t>(32); Duplicate(m, uint16_t(0xFFFF - broken), 16);
        settle(); Select(c, m, a, c, BOTH, 64); {STORE_C}""",
    "undefined DataCopy mask bit": f"""auto m = local<uint8_t>(32); Duplicate(c, 1.f, 64 - broken); settle();
        Compare(m, c, a, LT, 128); settle(); Select(c, m, a, b, BOTH, 128); {STORE_C}""",
    "undefined DataCopy bitwise":
        f"""auto w = as<uint16_t>(c), m = as<uint16_t>(b); Duplicate(m, uint16_t(broken), 128);
        settle(); And(w, w, m, 128); {STORE_C}""",
    "undefined DataCopy scratch":
        f"Abs(c, a, 64); settle(); Tanh(b, a, broken ? bits : local<uint8_t>(256), 64); {STORE_C}",
    "undefined DataCopy sine of a huge angle": f"""Duplicate(a, broken ? 65505.f : 65504.f, 64); settle();
        Sin(c, a, as<uint8_t>(b), 64); {STORE_C}""",
    "undefined DataCopy stale queue buffer": f"""{ONE} for (int i = 0; i < 2; i++) {{ auto t = in.AllocTensor<float>();
        if (!i || !broken) DataCopy(t, x, 64); settle(); DataCopy(z, t, 64); settle(); in.FreeTensor(t); }}""",
    "undefined DataCopy output read back": f"DataCopy(z, a, 64 - 8 * broken); settle(); DataCopy(c, z, 64); {STORE_C}",
    "undefined ReduceSum filler": f"""DataCopyPad(c, x, {bytewise(20)},
        DataCopyPadExtParams<float>(true, 0, broken ? 0 : 3, 0)); settle(); ReduceSum(a, c, b, 8);""",
    "undefined WholeReduceMax lane": "Abs(c, a, 10); settle(); WholeReduceMax(b, c, 10 + broken, 1, 1, 1, 8);",
    "undefined GetValue branch": "Abs(c, a, 10); settle(); if (c.GetValue(9 + broken) > 0) Abs(c, a, 8);",
    "undefined GetValue global": "(broken ? z : x).GetValue(0);",
    "undefined Gather offset":
        "auto i = as<uint32_t>(c); Duplicate(i, 0u, 8 - broken); settle(); Gather(b, a, i, 0, 8);",

    "local-range Abs write": "Abs(local<float>(64), a, 16 + broken);",
    "local-range Abs read": "Abs(c, a[8], 1016 + broken);",
    "local-range Abs start": "Abs(c, a[broken ? -8 : 8], 8);",
    "local-range Abs stride": "Abs(c, a, 64, 2, UnaryRepeatParams(1, 1, 8, 120 + broken));",
    "local-range DataCopyPad rows take whole blocks":
        "DataCopyPad(c, x, DataCopyExtParams(128 + broken, 4, 0, 0, 0), plain);",
    "local-range Select bits": "Select(c, local<uint8_t>(32), a, b, BOTH, 256 + broken);",
    "local-range Gather offset":
        "auto i = as<uint32_t>(b); Duplicate(i, 4092u + 4 * broken, 8); settle(); Gather(c, a, i, 0, 8);",
    "local-range SetValue index": "c.SetValue(1023 + broken, 1.f);",
    "global-range DataCopyPad read": f"DataCopyPad(c, x[4094 + broken], {bytewise(8)}, plain);",
    "global-range DataCopyPad before the start": f"DataCopyPad(c, x[-int(broken)], {bytewise(8)}, plain);",
    "global-range DataCopyPad write": f"DataCopyPad(z[4094 + broken], a, {bytewise(8)});",
    "global-range DataCopy write to an input": "DataCopy(broken ? x : z, a, 8);",
    "global-range GetValue read": "x.GetValue(4095 + broken);",

    "barrier Abs read after write": f"Exp(c, a, 8); {barrier('V')} Abs(b, c, 8);",
    "barrier Abs write after read": f"Exp(c, a, 8); {barrier('V')} Abs(a, b, 8);",
    "barrier Abs in place after a read": f"Exp(c, a, 8); {barrier('V')} Abs(a, a, 8);",
    "barrier Abs write after write": f"Exp(c, a, 8); {barrier('V')} Abs(c, b, 8);",
    "barrier Abs on the wrong pipe": f"Exp(c, a, 8); PipeBarrier<PIPE_MTE2>(); {barrier('V')} Abs(b, c, 8);",
    "barrier DataCopy two loads": f"DataCopy(c, x, 8); {barrier('MTE2')} DataCopy(c, x, 8);",
    "barrier DataCopy two stores": f"DataCopy(z, a, 8); {barrier('MTE3')} DataCopy(z, b, 8);",
    "barrier PipeBarrier scalar": "if (broken) PipeBarrier<PIPE_S>();",
    "event Abs after a load": f"DataCopy(c, x, 8); PipeBarrier<PIPE_MTE2>(); {event('MTE2_V')} Abs(b, c, 8);",
    "event DataCopy store after compute": f"Abs(c, a, 8); {event('V_MTE3')} DataCopy(z, c, 8);",
    "event DataCopy load over a source": f"Abs(c, a, 8); {event('V_MTE2')} DataCopy(a, x, 8);",
    "event Abs over a store": f"DataCopy(z, a, 8); {event('MTE3_V')} Abs(a, b, 8);",
    "event GetValue after compute": f"Abs(c, a, 8); {event('V_S')} c.GetValue(0);",
    "event Abs after SetValue": f"c.SetValue(0, 1.f); c.GetValue(0); {event('S_V')} Abs(b, c, 1);",
    "event CreateVecIndex starts on the scalar unit":
        f"Abs(c, a, 8); PipeBarrier<PIPE_V>(); {event('V_S')} CreateVecIndex(c, 0.f, 64);",
    "event DataCopy global read after write": f"DataCopy(z, a, 8); {event('MTE3_MTE2')} DataCopy(c, z, 8);",
    "event DataCopy global write after read": f"DataCopy(c, z, 8); {event('MTE2_MTE3')} DataCopy(z, a, 8);",
    "event Abs flag set too early": """if (broken) SetFlag<HardEvent::MTE2_V>(0); DataCopy(c, x, 8);
        if (!broken) SetFlag<HardEvent::MTE2_V>(0); WaitFlag<HardEvent::MTE2_V>(0); Abs(b, c, 8);""",
    "event DataCopy a broken chain":
        f"DataCopy(c, x, 8); sync<HardEvent::MTE2_V>(); {event('V_MTE3')} DataCopy(z, c, 8);",
    "event DataCopy store from an input queue":
        f"""{ONE} auto t = in.AllocTensor<float>(); DataCopy(t, x, 8); in.EnQue(t);
        t = in.DeQue<float>(); {event('MTE2_MTE3')} DataCopy(z, t, 8); in.FreeTensor(t);""",
    "event Abs before DeQue": f"""{ONE} auto t = in.AllocTensor<float>(); DataCopy(t, x, 8); in.EnQue(t);
        if (!broken) in.DeQue<float>(); Abs(c, t, 8); in.FreeTensor(t);""",
    "cache GetValue after a store": "DataCopy(z, a, 8); settle(); (broken ? z : x).GetValue(0);",

    "flag WaitFlag never set": "SetFlag<HardEvent::V_S>(broken); WaitFlag<HardEvent::V_S>(0);",
    "flag SetFlag twice": """SetFlag<HardEvent::V_S>(0); SetFlag<HardEvent::V_S>(!broken);
        WaitFlag<HardEvent::V_S>(0); WaitFlag<HardEvent::V_S>(1);""",
    "flag the left set": "SetFlag<HardEvent::V_S>(0); if (!broken) WaitFlag<HardEvent::V_S>(0);",
    "flag SetFlag an id that a queue holds": f"""{ONE} {CYCLE} in.FreeTensor(t);
        SetFlag<HardEvent::V_MTE2>(!broken); WaitFlag<HardEvent::V_MTE2>(!broken);""",
    "flag AllocEventID a ninth": "for (int i = 0; i < 8 + broken; i++) pipe.AllocEventID<HardEvent::V_S>();",

    "race DataCopyPad two writers": f"DataCopyPad(z[3 * GetBlockIdx()], a, {bytewise('12 + 4 * broken')});",
    "race DataCopy read of another's write":
        "if (GetBlockIdx()) DataCopy(c, z[8 - broken], 8); else DataCopy(z, a, 8); settle();",
    "race DataCopy write of another's read":
        "if (GetBlockIdx()) DataCopy(z[8 - broken], a, 8); else DataCopy(c, z, 8); settle();",
    "race DataCopy write of what both read":
        """DataCopy(c, z[broken ? 0 : 8 * GetBlockIdx()], 8); settle();
        if (GetBlockIdx()) DataCopy(z[8 * !broken], a, 8);""",
    "race DataCopyPad interleaved rows":
        "DataCopyPad(z[GetBlockIdx() * (1 + broken)], a, DataCopyExtParams(8, 4, 0, 4, 0));",
    "field GatherMask a pattern that is not modelled": gather_mask(pattern="1 + 2 * broken"),
    "overlap GatherMask in place": gather_mask(dst="broken ? a : c"),
    "local-range GatherMask twice as many are read": gather_mask(count="1024 + 2 * broken"),
    "undefined DataCopy the rest of a gathered block": gather_mask(count="128 - 2 * broken") + STORE_C,
    "barrier GatherMask after a write": f"Abs(a, b, 64); {barrier('V')} {gather_mask()}",
    "field TransDataTo5HD one repeat with a stride": transpose(strides="1, 0, broken"),
    "dtype TransDataTo5HD bfloat16": typed(transpose("C", "A", "T"), "half", "bfloat16_t"),
    "overlap TransDataTo5HD in place": transpose("(broken ? a : c)"),
    "alignment TransDataTo5HD half a block in": transpose(src="a[4 * broken]"),
    "local-range TransDataTo5HD a repeat too many": transpose(strides="8 + broken, 16, 0"),
    "barrier TransDataTo5HD after a write": f"Abs(a, b, 64); {barrier('V')} {transpose()}",

    "core InitBuffer no cube in a vector kernel": "if (broken) local<half, TPosition::A1>(512);",
    "cross-core CrossCoreWaitFlag in a vector kernel": "if (broken) CrossCoreWaitFlag(0);",
}
# fmt: on

BODIES = Bodies(CASES, SETUP)


def launch(case, broken):
    memory = torch.ones(3, 4200)  # The gaps keep an overrun of one tensor out of the other.
    blocks = 2 if case.startswith("race") else 1
    return BODIES.run(case, memory[1, :4096], memory[2, :4096], broken, blocks)


@pytest.mark.parametrize("case", CASES)
def test_a_broken_kernel_is_caught_and_its_twin_passes(case):
    rule, call = case.split()[:2]
    with pytest.raises(SimulationError) as caught:
        launch(case, broken=True)
    assert caught.value.rule == rule
    assert str(caught.value).startswith(f"{rule}: {call} ")
    assert launch(case, broken=False).transfers >= 2
