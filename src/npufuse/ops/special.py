"""The special functions that probability distributions use: the gamma family, erfinv, logit and the entropy terms."""

import math
from functools import cache
from typing import NamedTuple

import torch

from npufuse import formula as f
from npufuse.ir.expr import Value, ValueLike, const
from npufuse.ir.prims import F32, DType
from npufuse.lowering.infer import require
from npufuse.lowering.pointwise import pointwise
from npufuse.ops.series import PRECISION, horner, series
from npufuse.refusal import Refusal

aten = torch.ops.aten
BINARY = (0, 1)

_EULER = 0.5772156649015329
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4, ...
_LOW, _HIGH = -0.75, 0.25  # The range of t in the series about 2 + t. It keeps the steps to there from cancelling.


def _digamma_taylor(n: int) -> float:
    """Of digamma(2 + t). The coefficients are zeta(n + 1) - 1, whose sum ends in the Euler-Maclaurin formula."""
    if n == 0:
        return 1 - _EULER
    s, end = n + 1, 200
    tail = end**-s * (end / n + 1 / 2 + s / (12 * end) - s * (s + 1) * (s + 2) / (720 * end**3))
    return (-1) ** s * math.fsum([tail, *(k**-s for k in range(2, end))])


def _lgamma_taylor(n: int) -> float:
    """Of lgamma(2 + t) / t."""
    return _digamma_taylor(n) / (n + 1)


def _sin_pi_taylor(n: int) -> float:
    return (-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1)


def _sin_pi(turns: Value) -> Value:
    """sin(pi turns), for up to half a turn either way."""
    return turns * series(turns * turns, _sin_pi_taylor, 0, 0.25)


class _GammaRoute(NamedTuple):
    """How gamma(x) is found: far below 0 from gamma(-x), far above it by Stirling's series, and else from gamma(2 + t).

    The way to 2 + t is by steps of 1, each of which divides or multiplies by one of `factors`.
    """

    is_reflected: Value
    y: Value  # x, or -x if it is reflected.
    is_large: Value
    t: Value
    direction: Value  # 1 if the factors divide, and -1 if they multiply.
    factors: list[tuple[Value, Value]]  # Each with whether its step is taken.
    bernoulli: tuple[float, ...]  # As many as the series needs.


def _route(x: Value) -> _GammaRoute:
    steps, terms = (5, 3) if x.dtype is F32 else (6, 8)
    is_reflected = x <= _LOW - 3
    y = f.where(is_reflected, -x, x)
    whole = f.round_even(y + _HIGH)
    count, direction = abs(whole - 2), f.copysign(1, 1.5 - whole)
    first = f.where(whole < 2, y, y - 1)
    factors = [(f.fma(direction, step, first) if step else first, count > step) for step in range(steps)]
    return _GammaRoute(is_reflected, y, count > steps, y - whole, direction, factors, _BERNOULLI[:terms])


@pointwise(aten.lgamma.default, integers_to_float=True)
def lgamma(x: Value) -> Value:
    is_reflected, y, is_large, t, direction, factors, bernoulli = _route(x)
    # Near the zeros between -4 and -2 the product is close to 1, so what its roundings lose must be put back.
    product, *others = [f.where(is_taken, factor, 1) for factor, is_taken in factors]
    lost = const(0, x.dtype)
    for factor in others:
        rounded = product * factor
        product, lost = rounded, f.fma(lost, factor, f.fma(product, factor, -rounded))
    logarithm = f.log(f.where(is_large, y, abs(product)))
    ratio = f.where(is_large, 1, lost) / f.where(is_large, y, product)
    small = f.fma(t, series(t, _lgamma_taylor, _LOW, _HIGH), (logarithm + ratio) * -direction)
    terms = [b / ((2 * n + 1) * (2 * n + 2)) for n, b in enumerate(bernoulli)]
    correction = f.fma(ratio, horner(ratio * ratio, terms), (math.log(2 * math.pi) - 1) / 2)
    direct = f.where(is_large, f.fma(y - 0.5, logarithm - 1, correction), small)
    nearest = f.round_even(x)
    reflected = -f.log(abs(_sin_pi(x - nearest)) * (y * (1 / math.pi))) - direct
    return f.where((x <= 0) & (x == nearest), math.inf, f.where(is_reflected, reflected, direct))


@pointwise(aten.digamma.default, integers_to_float=True)
def digamma(x: Value) -> Value:
    is_reflected, y, is_large, t, direction, factors, bernoulli = _route(x)
    above, below = const(0, x.dtype), const(1, x.dtype)  # The sum of the factors' inverses, as a fraction.
    for factor, is_taken in factors:
        above, below = f.where(is_taken, f.fma(above, factor, below), above), f.where(is_taken, below * factor, below)
    small = f.fma(above / below, -direction, series(t, _digamma_taylor, _LOW, _HIGH))
    inverse, terms = 1 / y, [b / (2 * n + 2) for n, b in enumerate(bernoulli)]
    direct = f.where(is_large, f.log(y) - inverse * f.fma(inverse, horner(inverse * inverse, terms), 0.5), small)
    turns = x - f.round_even(x)
    reflected = f.fma(_sin_pi(0.5 - abs(turns)) / _sin_pi(turns), -math.pi, direct + inverse)
    return f.where((x < 0) & (turns == 0), math.nan, f.where(is_reflected, reflected, direct))


def _trigamma(x: Value) -> Value:
    """The sum of 1 / (x + k)^2: a few terms, and an asymptotic series for the rest."""
    count = PRECISION[x.dtype] // 6
    y = f.where(x < 0.5, 1 - x, x)
    inverse = 1 / (y + (count + 1))
    total = f.fma(inverse * inverse, f.fma(inverse, horner(inverse * inverse, _BERNOULLI[:count]), 0.5), inverse)
    for step in reversed(range(count + 1)):
        total = total + (y + step) ** -2
    return f.where(x < 0.5, math.pi**2 / f.sin(x * math.pi) ** 2 - total, total)


@pointwise(aten.polygamma.default, operands=(1,), integers_to_float=True, constants=(0, 1))
def polygamma(order: ValueLike, x: Value) -> Value:
    """Order 1 is the derivative of digamma."""
    require(not isinstance(order, Value), Refusal.ARGUMENTS)
    return _trigamma(x) if order else digamma(x)


@cache
def _erfinv_recurrence(n: int) -> float:
    earlier = _erfinv_recurrence
    return sum(earlier(k) * earlier(n - 1 - k) / ((k + 1) * (2 * k + 1)) for k in range(n)) if n else 1.0


def _erfinv_taylor(n: int) -> float:
    """Of erfinv(x) / x, in powers of x^2."""
    return _erfinv_recurrence(n) / (2 * n + 1) * (math.sqrt(math.pi) / 2) ** (2 * n + 1)


@pointwise(aten.erfinv.default, integers_to_float=True)
def erfinv(x: Value) -> Value:
    """Beyond 1/2, Winitzki's estimate gives two to three digits, and each of Halley's steps triples them."""
    size, shape = abs(x), 0.147
    depth = -f.log((1 - size) * (1 + size))
    middle = f.fma(depth, -0.5, 2 / (math.pi * shape))
    y = f.sqrt(f.sqrt(f.fma(middle, middle, depth * (1 / shape))) - middle)
    for _ in range(PRECISION[x.dtype] // 24):
        step = ((1 - size) - f.erfc(y)) * f.exp(y * y) * (math.sqrt(math.pi) / 2)
        y = y - step / f.fma(y, step, 1)
    far = f.copysign(f.where(size == 1, math.inf, y), x)
    return f.where(size < 0.5, x * series(x * x, _erfinv_taylor, 0, 0.25), far)


def _logit_bounds(eps: Value, dtype: DType) -> tuple[Value, Value]:
    """Eager rounds both to the tensor's dtype."""
    return eps.rounded(dtype), (1 - eps.rounded(dtype)).rounded(dtype)


@pointwise(aten.logit.default, integers_to_float=True)
def logit(x: Value, eps: Value | None, *, dtype: DType) -> Value:
    """A negative `eps` is the same as none."""
    if eps is not None:
        low, high = _logit_bounds(eps, dtype)
        x = f.where(low < 0, x, f.where(x < low, low, f.where(x > high, high, x)))
    return f.log(x / (1 - x))


@pointwise(aten.logit_backward.default, operands=BINARY)
def logit_backward(grad: Value, x: Value, eps: Value | None, *, dtype: DType) -> Value:
    slope = f.where((x >= 0) & (x <= 1), grad / (x * (1 - x)), math.nan)
    if eps is None:
        return slope
    low, high = _logit_bounds(eps, dtype)
    return f.where((low < 0) | (x >= low) & (x <= high), slope, 0)


@pointwise(aten.special_entr.default, integers_to_float=True)
def entr(x: Value) -> Value:
    return f.where(x < 0, -math.inf, f.where(x == 0, 0, -x * f.log(x)))


@pointwise(
    *(getattr(aten.special_xlog1py, name) for name in ("default", "self_scalar", "other_scalar")),
    operands=BINARY,
    integers_to_float=True,
)
def xlog1py(x: Value, y: Value) -> Value:
    return f.where((x == 0) & ~f.isnan(y), 0, x * f.log1p(y))
