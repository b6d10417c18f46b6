"""The vector math, for each compiler and instruction set, against wider arithmetic."""

import ctypes
import functools
import math

import numpy as np
import pytest
import torch
from backends.cpu.targets import TARGETS, Executable, assert_identical, bit_patterns
from backends.kernels import Builder

from npufuse.backends.interpreter import TORCH_DTYPES
from npufuse.ir.prims import F32, F64, PRIMITIVES

FUNCTIONS = ("exp", "expm1", "log", "log1p", "tanh", "erf", "erfc", "sin", "cos", "pow", "fmod")
MAX_ULP = 4
COUNT = 12_000


def kernel(prim, dtype):
    builder = Builder("k")
    builder.output(builder.op(prim, *(builder.input(dtype, "1") for _ in range(PRIMITIVES[prim].arity))), "1")
    return builder.kernel()


def function_kernels(dtypes):
    return {(prim, dtype): kernel(prim, dtype) for prim in FUNCTIONS for dtype in dtypes}


# Floats run at half the lanes beside doubles. That differs in more than width only where AVX-512 looks up tables.
@pytest.fixture(scope="module", params=TARGETS, ids=str)
def built(request, tmp_path_factory):
    wide_kernels = function_kernels([F64]) | {(prim, F32): kernel(prim, F32) for prim in ("tanh", "pow")}
    with (
        Executable(request.param, function_kernels([F32]), tmp_path_factory.mktemp("narrow"), wide=False) as narrow,
        Executable(request.param, wide_kernels, tmp_path_factory.mktemp("wide"), wide=True) as wide,
    ):
        yield narrow, wide


def special_values(dtype):
    info = torch.finfo(dtype)
    sizes = [0, info.tiny * info.eps, info.tiny, info.eps, 0.5, 1, 1.5, 2, 3, 1 / info.eps + 1, 2 / info.eps, info.max]
    sizes += [math.log(info.max), -math.log(info.tiny), -math.log(info.tiny) - math.log(info.eps), math.inf, math.nan]
    values = torch.tensor(sizes, dtype=dtype)
    values = torch.cat([values, values.nextafter(torch.zeros_like(values)), values.nextafter(values * 2)])
    return torch.cat([values, -values])


def arguments(prim, dtype, count=COUNT):
    generator = torch.Generator().manual_seed(0)

    def uniform(limit):
        return (torch.rand(count, dtype=torch.float64, generator=generator) * 2 - 1) * limit

    special, anything, exp_range = special_values(dtype), bit_patterns(dtype, count), math.log(torch.finfo(dtype).max)
    if PRIMITIVES[prim].arity == 1:
        turns = uniform(30).exp2().round() * (math.pi / 2)  # The reduction of sin and cos cancels most here.
        parts = [special, anything, uniform(1), uniform(4), uniform(11), uniform(1.2 * exp_range), turns]
        return [torch.cat([part.to(dtype) for part in (*parts, 1 + uniform(1) ** 9, uniform(30).exp2())])]
    pairs = [torch.cartesian_prod(special, special).unbind(1), (anything, bit_patterns(dtype, count, seed=1))]
    pairs += [(uniform(10), uniform(20).round()), (uniform(30).exp2(), uniform(3)), (anything, uniform(1.1))]
    if prim == "pow":  # Results over the whole range, from bases near 1 too.
        pairs += [(x, uniform(1.2 * exp_range) / x.log()) for x in (uniform(1).exp2(), 1 + uniform(1) ** 9 / 2)]
    else:  # Quotients that all but reach a whole number.
        divisor = uniform(9).exp2().to(dtype)
        pairs.append((divisor * uniform(60).exp2().round().to(dtype), divisor))
    return [torch.cat([part.to(dtype) for part in parts]) for parts in zip(*pairs, strict=True)]


def exact(prim, inputs):
    """The result in long doubles. NumPy has no erf, and ctypes rounds the C library's to a double."""
    if prim in ("erf", "erfc"):
        function = ctypes.CFUNCTYPE(ctypes.c_longdouble, ctypes.c_longdouble)((f"{prim}l", ctypes.CDLL(None)))
        return np.array([function(x) for x in inputs[0].tolist()], dtype=np.longdouble)
    with np.errstate(all="ignore"):
        function = np.power if prim == "pow" else getattr(np, prim)
        return function(*((tensor.numpy() * 1).astype(np.longdouble) for tensor in inputs))


@functools.cache
def case(prim, dtype):
    inputs = arguments(prim, TORCH_DTYPES[dtype])
    return inputs, exact(prim, inputs)


def ulp_errors(actual, expected):
    """Infinity counts as the number after the largest, and a NaN on one side only as an infinite error."""
    info, wide = np.finfo(actual.dtype), np.longdouble
    with np.errstate(all="ignore"):
        limit = np.ldexp(wide(1), info.maxexp)
        actual, expected = np.clip(actual.astype(wide), -limit, limit), np.clip(expected, -limit, limit)
        exponent = np.frexp(np.clip(np.abs(expected), info.tiny, info.max))[1]
        errors = np.abs(actual - expected) / np.ldexp(wide(1), exponent - info.nmant - 1)
    return np.where(np.isnan(errors), np.where(np.isnan(actual) & np.isnan(expected), 0, np.inf), errors)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("prim", FUNCTIONS)
def test_accuracy(built, prim, dtype):
    inputs, expected = case(prim, dtype)
    with np.errstate(all="ignore"):
        rounded = torch.from_numpy(expected.astype(inputs[0].numpy().dtype))
    at_a_limit = functools.reduce(torch.logical_or, [(x == 0) | ~x.isfinite() for x in inputs])
    must_be_exact = at_a_limit | (prim == "fmod")
    for executable in (each for each in built if (prim, dtype) in each.kernels):
        (actual,) = executable.map((prim, dtype), *inputs)
        errors = ulp_errors(actual.numpy(), expected)
        worst = errors.argmax()
        assert errors[worst] <= MAX_ULP, f"{prim}{[x[worst].item() for x in inputs]} gave {actual[worst].item()}"
        assert torch.equal(actual.signbit() & ~actual.isnan(), rounded.signbit() & ~rounded.isnan())
        assert_identical(actual[must_be_exact], rounded[must_be_exact], *(x[must_be_exact] for x in inputs))


@pytest.mark.parametrize("prim", ["sin", "cos", "fmod"])
def test_a_result_does_not_depend_on_its_neighbours(built, prim):
    inputs, _ = case(prim, F32)
    order = torch.randperm(len(inputs[0]), generator=torch.Generator().manual_seed(0))
    (in_order,), (shuffled,) = (built[0].map((prim, F32), *each) for each in (inputs, [x[order] for x in inputs]))
    assert_identical(shuffled, in_order[order])
