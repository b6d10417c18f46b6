"""Each primitive as Ascend C, on the simulator: special values exactly, and functions against float64."""

import itertools
import math
from functools import cache

import pytest
import torch
from backends.kernels import Builder, layout

from npufuse.backends.ascend.backend import AscendBackend
from npufuse.backends.ascend.codegen.primitives import PRIMITIVES
from npufuse.backends.ascend.limits import LIMITS
from npufuse.backends.ascend.simulator.runtime import SimulatedRuntime
from npufuse.backends.interpreter import TORCH_DTYPES, interpret
from npufuse.ir.prims import BOOL, F32, I32, I64, REDUCTIONS
from npufuse.ir.prims import PRIMITIVES as DECLARED

BACKEND = AscendBackend(SimulatedRuntime())
SAMPLES = 200_000
APPROXIMATE = ("exp", "expm1", "log", "log1p", "tanh", "erf", "erfc", "sin", "cos", "pow")

_SIZES = (0, 1e-45, 1e-39, 2**-126, 1e-20, 0.3, 0.5, 1 - 2**-24, 1, 1 + 2**-23, 1.5, 2, 2.5, 3, 7, 88, 104, 32768)
_SIZES += (2**23 + 1, 2**24 - 1, 2**24, 1e30, 3.4028234e38, math.inf)
_LOW_HALVES = (0, 1, 0xFFFF, 0x7FFFFFFF, 0x80000000, 0x9ABCDEF1, 0xFFFFFFFF)
SPECIAL = {
    F32: torch.tensor([math.nan] + [sign * float(size) for size in _SIZES for sign in (1, -1)]),
    I32: torch.tensor(
        [0, 1, -1, 2, 65536, 2**24, 2**24 + 1, 0x7F800001, 0x7FC00000, -0x400000, 2**31 - 2, 2**31 - 1, -(2**31)]
    ).int(),
    I64: torch.tensor(
        [high << 32 | low for high in (0, 1, -1, 0x12345678, 2**31 - 1, -(2**31)) for low in _LOW_HALVES]
    ),
    BOOL: torch.tensor([False, True]),
}


@cache
def build(prim, dtype):
    builder = Builder("k")
    dtypes = [BOOL, dtype, dtype] if prim == "where" else [dtype] * DECLARED[prim].arity
    builder.output(builder.op(prim, *(builder.input(each, "1") for each in dtypes)), "1")
    return builder.kernel(), BACKEND.build(builder.kernel())


def launch(kernel, program, inputs, scalars=()):
    """The outputs of a kernel of rank 1, and the interpreter's."""
    size = len(inputs[0])
    actual, expected = (
        [torch.zeros(size, dtype=TORCH_DTYPES[dtype]) for dtype, _ in kernel.operands[len(inputs) :]] for _ in range(2)
    )
    inputs = [each.contiguous() for each in inputs]
    assert program.bind(layout(kernel, (size,)))([each.data_ptr() for each in inputs + actual], scalars) == 1
    interpret(kernel, inputs + expected, scalars)
    return actual, expected


def assert_same(actual, expected, zero_signs=True, rtol=0.0, atol=0.0):
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    if zero_signs and actual.is_floating_point():
        assert torch.equal(actual.signbit()[~expected.isnan()], expected.signbit()[~expected.isnan()])


def any_floats(size=SAMPLES):
    return torch.randint(-(2**31), 2**31, (size,)).int().view(torch.float32)


def uniform(low, high):
    return torch.empty(SAMPLES).uniform_(low, high)


def special_pairs():
    return torch.cartesian_prod(SPECIAL[F32], SPECIAL[F32]).unbind(1)


def check_function(prim, *inputs, rtol, atol):
    (actual,), _ = launch(*build(prim, F32), inputs)
    assert_same(actual, getattr(torch, prim)(*(each.double() for each in inputs)).float(), not atol > 1e-30, rtol, atol)


def test_every_primitive_within_the_limits_has_instructions():
    assert set(PRIMITIVES) == set(LIMITS.prims) - REDUCTIONS


@pytest.mark.parametrize("dtype", [F32, I32, I64, BOOL])
def test_exact_primitives_on_every_pair_of_special_values(dtype):
    prims = [prim for prim in PRIMITIVES if dtype in LIMITS.prims[prim] and prim not in (*APPROXIMATE, "fmod", "sqrt")]
    x, y = torch.cartesian_prod(SPECIAL[dtype], SPECIAL[dtype]).unbind(1)
    for start in range(0, len(prims), LIMITS.max_stores):
        builder, chosen = Builder("k"), prims[start : start + LIMITS.max_stores]
        mask, a, b = (builder.input(each, "1") for each in (BOOL, dtype, dtype))
        for prim in chosen:
            args = {"where": (mask, a, b), "fma": (a, builder.const(0.0), b)}.get(prim, (a, b)[: DECLARED[prim].arity])
            builder.output(builder.op(prim, *args), "1")
        kernel = builder.kernel()
        actual, expected = launch(kernel, BACKEND.build(kernel), [torch.rand(len(x)) < 0.5, x, y])
        for prim, one, other in zip(chosen, actual, expected, strict=True):
            assert_same(one, other, zero_signs=prim not in ("max", "min"))


@pytest.mark.parametrize("dtype", [F32, I32, I64])
@pytest.mark.parametrize("side", [1, -1])
def test_a_scalar_on_either_side(dtype, side):
    prims = ["sub", "mul", "max", "min", "lt", "le", "where", "div" if dtype is F32 else "xor"]
    builder = Builder("k")
    mask, pair = builder.input(BOOL, "1"), (builder.input(dtype, "1"), builder.scalar(dtype))[::side]
    for prim in prims:
        builder.output(builder.op(prim, *(mask,) * (prim == "where"), *pair), "1")
    kernel, x = builder.kernel(), SPECIAL[dtype].repeat_interleave(2)
    program = BACKEND.build(kernel)
    for scalar in SPECIAL[dtype].tolist():
        actual, expected = launch(kernel, program, [torch.arange(len(x)) % 2 == 0, x], [scalar])
        for prim, one, other in zip(prims, actual, expected, strict=True):
            assert_same(one, other, zero_signs=prim not in ("max", "min"))


def test_constants_arrive_unchanged():
    builder = Builder("k")
    builder.output(builder.input(F32, "1"), "1")
    for number, dtype in [
        (-(2**31), I32),
        (-(2**40) - 1, I64),
        (1, BOOL),
        *itertools.product((-math.inf, math.nan, 0.1, -0.0, 1e-45), [F32]),
    ]:
        builder.output(builder.const(number, dtype), "1")
    kernel = builder.kernel()
    for one, other in zip(*launch(kernel, BACKEND.build(kernel), [SPECIAL[F32]]), strict=True):
        assert_same(one, other)


def test_casts_round_as_torch_does_and_saturate_to_int32():
    builder = Builder("k")
    x, n = builder.input(F32, "1"), builder.input(I32, "1")
    for value, dtype in [*((x, each) for each in sorted(LIMITS.dtypes - {I64})), (n, F32), (n, BOOL)]:
        builder.output(value, "1", dtype)
    kernel = builder.kernel()
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 65519.0, 65520.0, 2**-25])
    floats = torch.cat([SPECIAL[F32], ties, any_floats(5000)])
    for one, other in zip(*launch(kernel, BACKEND.build(kernel), [floats, floats.view(torch.int32)]), strict=True):
        saturated = floats.double().nan_to_num(0).clamp(-(2**31), 2**31 - 1).int()
        assert_same(one, saturated if one.dtype is torch.int32 else other)


def test_casts_from_and_to_int64_are_exact():
    builder = Builder("k")
    n, x = builder.input(I64, "1"), builder.input(F32, "1")
    computed, narrow = builder.op("not", n), builder.cast(n, I32)
    for value, dtype in [(n, F32), (computed, F32), (n, I32), (n, BOOL), (narrow, I64), (x, I64)]:
        builder.output(value, "1", dtype)
    kernel = builder.kernel()
    ties = torch.tensor([2**60 + 2**36, 2**60 + 2**36 + 1, 2**60 + 3 * 2**36 - 1])  # Rounding twice would miss these.
    longs = torch.cat([SPECIAL[I64], ties, ~ties, torch.randint(-(2**63), 2**63 - 1, (64, 64)).flatten()])
    longs = torch.cat([longs, longs >> torch.arange(len(longs)) % 64])
    for one, other in zip(*launch(kernel, BACKEND.build(kernel), [longs, longs.float() / 3]), strict=True):
        assert_same(one, other)


@pytest.mark.parametrize("prim", ["sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf"])
def test_functions_keep_their_relative_accuracy_everywhere(prim):
    x = torch.cat([SPECIAL[F32], any_floats(), uniform(-1, 1), uniform(-12, 12)])
    check_function(prim, x, rtol=1.3e-6, atol=2**-148)


def test_erfc_keeps_its_tail():
    check_function("erfc", torch.cat([SPECIAL[F32], any_floats(), uniform(-6, 6)]), rtol=1.3e-6, atol=1e-10)
    check_function("erfc", uniform(2, 9), rtol=1e-5, atol=0)  # The square in the exponent is rounded.


@pytest.mark.parametrize("prim", ["sin", "cos"])
def test_angles_of_any_size(prim):
    check_function(prim, torch.cat([SPECIAL[F32], any_floats(), uniform(-1e5, 1e5)]), rtol=0, atol=1e-6)
    check_function(prim, torch.cat([torch.tensor([0.0, -0.0, 1e-40]), uniform(-100, 100)]), rtol=1.3e-6, atol=0)


@pytest.mark.parametrize("prim", ["sin", "cos", "pow"])
def test_a_rare_argument_changes_no_other_lane(prim):
    inputs = [uniform(0.1, 9)[:5000] for _ in range(DECLARED[prim].arity)]
    (usual,), _ = launch(*build(prim, F32), inputs)
    for rare in (-1e30, math.nan):
        inputs[0][::100] = rare
        (mixed,), (expected,) = launch(*build(prim, F32), inputs)
        assert_same(mixed[::100], expected[::100], atol=1e-6)
        assert torch.equal(mixed.view(-1, 100)[:, 1:], usual.view(-1, 100)[:, 1:])


def test_functions_are_exact_where_their_value_is_one():
    for prim, x in [("cos", 0.0), ("sin", math.pi / 2), ("tanh", 10.0), ("erf", 4.0), ("erfc", 0.0)]:
        assert launch(*build(prim, F32), [torch.tensor([x])])[0][0].item() == 1, prim


def test_pow_up_to_overflow_and_with_negative_bases():
    near_one, wide = uniform(0.5, 2), any_floats().abs()
    pairs = [special_pairs(), (uniform(-9, 9), uniform(-30, 30).round()), (any_floats(), any_floats())]
    pairs += [(x, uniform(-100, 88) / x.log()) for x in (near_one, wide)]
    check_function("pow", *map(torch.cat, zip(*pairs, strict=True)), rtol=1.3e-6, atol=2**-148)


def test_fmod_is_exact_for_any_quotient():
    tiny = torch.randint(1, 1000, (SAMPLES,)).int().view(torch.float32)
    pairs = [special_pairs(), (any_floats(), any_floats()), (any_floats(), tiny), (uniform(-99, 99), uniform(-3, 3))]
    check_function("fmod", *map(torch.cat, zip(*pairs, strict=True)), rtol=0, atol=0)
