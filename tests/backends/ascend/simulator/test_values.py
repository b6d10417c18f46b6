"""The instructions compute what the device does, its departures from IEEE included."""

import math

import pytest
import torch
from backends.ascend.simulator.harness import Bodies

COUNT = 1024
NAN, INF = math.nan, math.inf
C_TYPES = {
    torch.float32: "float",
    torch.float16: "half",
    torch.bfloat16: "bfloat16_t",
    torch.uint8: "uint8_t",
    torch.int8: "int8_t",
    torch.int16: "int16_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
}
F32, F16, BF16, U8, I8, I16, I32, I64 = C_TYPES
MODES = ["NONE", "RINT", "FLOOR", "CEIL", "ROUND", "TRUNC", "ODD"]
COMPARISONS = ["lt", "gt", "eq", "le", "ge", "ne"]

# The two rows of input are in `a` and `b`, and the output, zeroed at first, in `c`.
SETUP = """
    auto a = local<float>(8192), b = local<float>(8192), c = local<float>(8192);
    auto scratch = local<uint8_t>(8192);
    DataCopy(a, global<float>(input), 2048); DataCopy(b, global<float>(input)[2048], 2048);
    Duplicate(c, 0.f, 2048); settle();
    const int n = 1024;
"""
FINISH = "settle(); DataCopy(global<float>(output), c, 2048);"

ARITHMETIC = {"Add": torch.add, "Sub": torch.sub, "Mul": torch.mul, "Max": torch.maximum, "Min": torch.minimum}
EXACT = {
    **{
        (f"{name}(C, A, B, n)", dtype): function
        for name, function in ARITHMETIC.items()
        for dtype in (F32, F16, I32, I16)
    },
    ("Div(C, A, B, n)", F32): torch.div,
    ("Div(C, A, B, n)", F16): torch.div,
    ("Adds(C, A, 3, n)", I32): lambda a, b: a + 3,
    ("Muls(C, A, half(3.f), n)", F16): lambda a, b: a * 3,
    ("Maxs(C, A, 1.f, n)", F32): lambda a, b: a.clamp(min=1),
    ("Mins(C, A, 1.f, n)", F32): lambda a, b: a.clamp(max=1),
    ("Abs(C, A, n)", F32): lambda a, b: a.abs(),
    ("Relu(C, A, n)", F32): lambda a, b: a.relu(),
    ("Relu(C, A, n)", I32): lambda a, b: a.relu(),
    ("Sqrt(C, A, n)", F32): lambda a, b: a.double().sqrt().float(),
    ("Floor(C, A, scratch, n)", F32): lambda a, b: a.floor(),
    ("And(C, A, B, n)", I16): torch.bitwise_and,
    ("Or(C, A, B, n)", I16): torch.bitwise_or,
    ("Not(C, A, n)", I16): lambda a, b: ~a,
    ("ShiftLeft(C, A, 5, n)", I32): lambda a, b: a << 5,
    ("ShiftRight(C, A, 5, n)", I32): lambda a, b: a >> 5,
    ("ShiftRight(as<uint32_t>(C), as<uint32_t>(A), 5u, n)", I32): lambda a, b: (a >> 5) & (2**27 - 1),
    ("DataCopy(C, B, n); settle(); Axpy(C, A, 2.f, n)", F32): lambda a, b: a * 2 + b,
    ("DataCopy(C, B, n); settle(); MulAddDst(C, A, A, n)", F32): lambda a, b: a * a + b,
    ("DataCopy(C, B, n); settle(); FusedMulAdd(C, A, A, n)", F32): lambda a, b: a * b + a,
    ("Duplicate(B, 3, n); settle(); Power(C, A, B, scratch, n)", I32): lambda a, b: a * a * a,
    ("CreateVecIndex(C, -5, n)", I32): lambda a, b: torch.arange(-5, COUNT - 5, dtype=I32),
    ("CreateVecIndex(C, 0.5f, n)", F32): lambda a, b: torch.arange(COUNT) + 0.5,
    ("Brcb(C, A, 16, BrcbRepeatParams())", F32): lambda a, b: a[:128].repeat_interleave(8),
    ("Copy(C, A, 64, 16, CopyRepeatParams(1, 1, 8, 0))", F32): lambda a, b: a[:64].repeat(16),
    ("Add(C, A, B, 64, 16, BinaryRepeatParams(1, 1, 0, 8, 8, 1))", F32): lambda a, b: (
        a.view(16, 8, 8) + b[:128].view(16, 1, 8)
    ).flatten(),
    ("Abs(C, A, 10, 16, UnaryRepeatParams())", F32): lambda a, b: a.abs().where(torch.arange(COUNT) % 64 < 10, 0),
    ("uint64_t mask[] = {0, 6}; Abs(C, A, mask, 8, UnaryRepeatParams())", F16): lambda a, b: a.abs().where(
        torch.isin(torch.arange(COUNT) % 128, torch.tensor([65, 66])), 0
    ),
    (
        """auto i = as<int32_t>(B); CreateVecIndex(i, 0, n); settle(); Muls(i, i, -4, n); settle();
        Adds(i, i, 4 * n - 4, n); settle(); Gather(C, A, as<uint32_t>(i), 0, n)""",
        F32,
    ): lambda a, b: a.flip(0),
    **{
        (
            """Compare(scratch, A, B, CMPMODE::LT, n); settle();
            Select(C, scratch, A, B, SELMODE::VSEL_TENSOR_TENSOR_MODE, n)""",
            dtype,
        ): lambda a, b: a.where(a < b, b)
        for dtype in (F32, F16)
    },
    (
        """CompareScalar(scratch, A, 0.f, CMPMODE::GT, n); settle();
        Select(C, scratch, B, 7.f, SELMODE::VSEL_TENSOR_SCALAR_MODE, n)""",
        F32,
    ): lambda a, b: b.where(a > 0, 7),
}
REDUCTIONS = {
    "WholeReduceSum(c, a, 50, 16, 1, 1, 8)": lambda a: a.view(16, 64)[:, :50].sum(1),
    "WholeReduceMax(c, a, 50, 16, 1, 1, 8, ReduceOrder::ORDER_ONLY_VALUE)": lambda a: a.view(16, 64)[:, :50].amax(1),
    "WholeReduceMin(c, a, 8, 100, 1, 1, 1, ReduceOrder::ORDER_ONLY_VALUE)": lambda a: a.view(-1, 8)[:100].amin(1),
    "BlockReduceSum(c, a, 16, 64, 1, 1, 8)": lambda a: a.view(-1, 8).sum(1),
    "BlockReduceMax(c, a, 16, 64, 1, 1, 8)": lambda a: a.view(-1, 8).amax(1),
    "ReduceSum(c, a, b, 1001)": lambda a: a[:1001].sum(0, keepdim=True),
    "ReduceMax(c, a, b, 1001)": lambda a: a[:1001].amax(0, keepdim=True),
    "ReduceMin(c, a, b, 1001)": lambda a: a[:1001].amin(0, keepdim=True),
}
CASTS = [(F32, to) for to in (F32, F16, BF16, I16, I32, I64)] + [(F16, F32), (F16, I8), (F16, U8), (BF16, F32)]
CASTS += [(U8, F16), (I32, F32), (I32, I16), (I32, I64), (I64, I32), (I64, F32)]
OTHERS = {
    **{name: f"{name}(c, a, n)" for name in ("Exp", "Ln", "Reciprocal", "Rsqrt")},
    **{name: f"{name}(c, a, scratch, n)" for name in ("Tanh", "Erf", "Sin", "Cos")},
    "Power": "Power(c, a, b, scratch, n)",
    "Compare": "Compare(as<uint8_t>(c), a, b, CMPMODE(option), n)",
    "indices": "WholeReduceMax(c, a, 64, 16, 1, 1, 8)",
    "padded": """DataCopyPad(c, global<float>(input), DataCopyExtParams(2, 12, 4, 1, 0),
        DataCopyPadExtParams<float>(true, 1, 2, 9.f))""",
}

BODIES = Bodies(
    {
        **{
            (call, dtype): f"using T = {C_TYPES[dtype]}; auto A = as<T>(a), B = as<T>(b), C = as<T>(c); {call};"
            for call, dtype in EXACT
        },
        **{call: f"{call};" for call in REDUCTIONS},
        **{
            (source, to): f"Cast(as<{C_TYPES[to]}>(c), as<{C_TYPES[source]}>(a), RoundMode(option), n);"
            for source, to in CASTS
        },
        **{name: f"{call};" for name, call in OTHERS.items()},
    },
    SETUP,
    FINISH,
)


def run(name, a, b=None, dtype=None, option=0):
    rows = torch.zeros(2, 8192, dtype=U8).view(a.dtype)
    rows[0, : len(a)] = a
    rows[1, : len(a)] = a if b is None else b
    output = torch.empty(8192, dtype=U8)
    BODIES.run(name, rows, output, option)
    return output.view(dtype or a.dtype)[: len(a)]


def samples(dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        return torch.randint(limits.min, limits.max, (COUNT,), dtype=dtype, generator=generator)
    values = torch.randn(COUNT, generator=generator) * 4
    values[:6] = torch.tensor([NAN, INF, -INF, 0, 1e-40, 1e-7]).roll(seed)
    return values.to(dtype)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def convert(values, to, mode):
    return run((values.dtype, to), values, dtype=to, option=MODES.index(mode))


@pytest.mark.parametrize(("call", "dtype"), EXACT, ids=lambda value: " ".join(str(value).split()))
def test_an_exact_instruction(call, dtype):
    a, b = samples(dtype, 0), samples(dtype, 1)
    assert_same(run((call, dtype), a, b), EXACT[call, dtype](a, b))


@pytest.mark.parametrize("call", REDUCTIONS)
@pytest.mark.parametrize("special", [1.0, NAN])
def test_a_reduction(call, special):
    a = torch.randperm(COUNT, generator=torch.Generator().manual_seed(0)).float() - 500  # Every sum is exact.
    a[70] = special
    expected = REDUCTIONS[call](a)
    assert_same(run(call, a)[: len(expected)], expected)


def test_whole_reduce_max_interleaves_indices_unless_told_not_to():
    a = torch.randn(COUNT, generator=torch.Generator().manual_seed(0))
    values, indices = a.view(16, 64).max(1)
    pairs = run("indices", a)[:32]
    assert_same(pairs[::2], values)
    assert pairs[1::2].view(I32).tolist() == indices.tolist()


@pytest.mark.parametrize("name", COMPARISONS)
def test_comparisons_follow_ieee_except_that_nan_is_not_unequal(name):
    a, b = samples(F32, 0).round(), samples(F32, 1).round()
    packed = run("Compare", a, b, U8, COMPARISONS.index(name))[: COUNT // 8]
    bits = (packed[:, None] >> torch.arange(8) & 1).flatten().bool()
    assert_same(bits, getattr(torch, name)(a, b) & ~(a.isnan() | b.isnan()))


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_every_16_bit_float_widens_and_every_midpoint_rounds_to_even(dtype):
    for narrow in torch.arange(-(2**15), 2**15, dtype=I16).view(dtype).split(COUNT):
        wide = narrow.float()
        assert_same(convert(narrow, F32, "NONE"), wide)
        midpoints = wide + (wide.roll(-1) - wide) / 2
        for values in (wide, midpoints, midpoints.nextafter(wide), midpoints.nextafter(wide.roll(-1))):
            assert_same(convert(values, dtype, "RINT"), values.to(dtype))


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("RINT", [0, 2, 2, -2, 3]),
        ("FLOOR", [0, 1, 2, -3, 2]),
        ("CEIL", [1, 2, 3, -2, 3]),
        ("ROUND", [1, 2, 3, -3, 3]),
        ("TRUNC", [0, 1, 2, -2, 2]),
        ("ODD", [1, 1, 3, -3, 3]),
    ],
)
def test_a_rounding_mode(mode, expected):
    values, expected = torch.tensor([0.5, 1.5, 2.5, -2.5, 2.75]), torch.tensor(expected)
    # From these offsets on, each type is spaced by one.
    assert_same(convert(values + 1024 * values.sign(), F16, mode), (expected + 1024 * values.sign()).half())
    if mode == "ODD":
        return
    assert_same(convert(values + 128 * values.sign(), BF16, mode), (expected + 128 * values.sign()).bfloat16())
    for to in (F32, I16, I32, I64):
        assert_same(convert(values, to, mode), expected.to(to))
    for source in (I32, I64):
        offset = 2**25 * values.sign().to(source)
        assert_same(convert((values * 4).to(source) + offset, F32, mode), (expected * 4 + offset).float())


@pytest.mark.parametrize(
    ("source", "to", "mode", "values", "expected"),
    [
        (F32, I32, "TRUNC", [3e9, -3e9, INF, NAN], [2**31 - 1, -(2**31), 2**31 - 1, 0]),
        (F32, I64, "TRUNC", [1e19, -INF, NAN], [2**63 - 1, -(2**63), 0]),
        (F16, I8, "NONE", [200, -200, NAN, 5], [127, -128, 0, 5]),
        (F16, U8, "TRUNC", [300, -1, 255], [255, 0, 255]),
        (I64, I32, "NONE", [2**40, -(2**40), -7], [2**31 - 1, -(2**31), -7]),
        (I32, I16, "NONE", [40000, -40000], [32767, -32768]),
        (I32, I64, "NONE", [-(2**31)], [-(2**31)]),
        (U8, F16, "NONE", [255], [255]),
        (F32, F16, "TRUNC", [1e6, INF], [65504, INF]),
    ],
)
def test_casts_saturate(source, to, mode, values, expected):
    assert convert(torch.tensor(values, dtype=source), to, mode).tolist() == expected


@pytest.mark.parametrize(
    ("name", "function"),
    {
        "Exp": torch.exp,
        "Ln": torch.log,
        "Tanh": torch.tanh,
        "Erf": torch.erf,
        "Sin": torch.sin,
        "Cos": torch.cos,
    }.items(),
)
def test_an_elementary_function(name, function):
    a = samples(F32, 0)
    torch.testing.assert_close(run(name, a), function(a), equal_nan=True)


def test_power():
    a, b = samples(F32, 0), (samples(F32, 1) / 4).round()
    torch.testing.assert_close(run("Power", a, b), a.pow(b), rtol=1e-5, atol=1e-30, equal_nan=True)


@pytest.mark.parametrize(("name", "function"), [("Reciprocal", torch.reciprocal), ("Rsqrt", torch.rsqrt)])
def test_reciprocals_are_only_approximate(name, function):
    a = torch.linspace(1, 100, COUNT)
    error = (run(name, a) / function(a) - 1).abs()
    assert 1e-3 < error.max() < 5e-3


def test_tanh_loses_tiny_values_and_the_library_clamps():
    assert run("Tanh", torch.tensor([1e-9])).item() == 0
    for name, limit in (("Tanh", 8.8), ("Erf", 3.92)):
        at_limit, beyond = run(name, torch.tensor([limit, INF]))
        assert at_limit == beyond


def test_padded_rows_take_whole_blocks_and_gaps_differ_in_unit():
    rows = run("padded", torch.arange(24.0)).view(3, 8)
    assert rows.tolist() == [[9, 0, 1, 2, 9, 9, 9, 9], [0] * 8, [9, 4, 5, 6, 9, 9, 9, 9]]
