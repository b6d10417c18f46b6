"""The float functions that have no instruction, or whose library version is too narrow or too coarse.

They rest on Exp, Ln, Div and exact integer arithmetic, and hold whether or not a multiply-add rounds its product. The
arguments that take most of the work, such as huge angles, are left to a branch that few tiles take.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

from npufuse.backends.ascend.codegen.vector import FLOAT, INT, Lanes

_LN2_HEAD = 0.693145751953125  # 15 bits, so its product with any exponent is exact.
_LARGEST_EXPONENT = 88.72283172607422  # The last float whose exponential is finite.
_PI_PARTS = (3.140625, 507 * 2.0**-19, 337 * 2.0**-29)  # At most 9 bits each.
_TURNS_PER_RADIAN = Fraction(0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410, 2**192)

# Interpolates erfc(x) * exp(x^2) / t at Chebyshev nodes in t = 1 / (1 + 0.4x), to 1e-7 for x from 0 to 10.1.
_ERFC = (
    0.225623499, 0.22664338, 0.200333705, 0.199946715, 0.0632899045, 0.113279868, 0.0606531569, -0.128488373,
    0.0387181842,
)  # fmt: skip
# Each is f(x) / x in powers of x^2, with the least relative error for its degree.
_TANH = (1, -0.333296982, 0.130380279)  # 1.3e-7 up to 0.2.
_SIN = (1, -0.166666567, 0.00833305653, -0.000198088458, 2.60401987e-06)  # Raised by 1e-7, so that its peak reaches 1.
_ERF = (1, -0.33333047, 0.0999445164, -0.0234713137, 0.00379922222)  # Times 2 / sqrt(pi). 5e-8 up to sqrt(1/2).
_ATANH = (1, 0.333333881, 0.199887792, 0.149356981)  # 9e-10 up to 0.172.


def _polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    *lower, second, leading = coefficients
    total = (x if leading == 1 else x * leading) + second
    for coefficient in reversed(lower):
        total = total.multiply_add(x, coefficient)
    return total


def _head(x: Lanes) -> Lanes:
    """The first 12 bits. The product of two such numbers is exact."""
    return x.masked(-1 << 12)


def _sign_bit(x: Lanes) -> Lanes:
    return x.viewed(INT).masked(1 << 31)


def _clamp(x: Lanes, bound: float) -> Lanes:
    return x.combine("Min", bound).combine("Max", -bound)


def copysign(x: Lanes, sign: Lanes) -> Lanes:
    return x.apply("Abs") | _sign_bit(sign)


def whole(mode: str, x: Lanes) -> Lanes:
    """Rounds to a whole number. Nothing promises that the instruction keeps the sign of a zero."""
    return x.cast(FLOAT, mode) | _sign_bit(x)


def exponent(x: Lanes) -> Lanes:
    return (x.apply("Abs") >> 23).cast(FLOAT, "RINT") - 127


def pow2(x: Lanes) -> Lanes:
    field = x.combine("Min", 127).combine("Max", -126).cast(INT, "RINT") + 127
    return x.eq(x).select((field << 23).viewed(FLOAT), x)


def expm1(x: Lanes) -> Lanes:
    series = x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 9)])
    return (x.apply("Abs") < 0.5).select(series, x.apply("Exp") - 1)


def log1p(x: Lanes) -> Lanes:
    """The logarithm of the rounded sum, scaled by how far that rounding moved `x`."""
    total = x + 1
    moved, logarithm = total - 1, total.apply("Ln")
    return moved.eq(0).select(x, moved.eq(x).select(logarithm, logarithm * (x / moved)))


def tanh(x: Lanes) -> Lanes:
    square = x * x
    growth = (x.combine("Min", 10) * 2).apply("Exp")
    return (square < 0.2**2).select(x * _polynomial(square, _TANH), (growth - 1) / (growth + 1))


def _tail(x: Lanes) -> Lanes:
    """erfc(|x|). The polynomial is in a multiple of t that makes its leading coefficient 1."""
    scale = _ERFC[-1] ** (1 / len(_ERFC))
    t = 2.5 * scale / (x.apply("Abs") + 2.5)
    scaled = [coefficient / scale ** (n + 1) for n, coefficient in enumerate(_ERFC[:-1])]
    return _polynomial(t, [*scaled, 1]) * t * (-(x * x)).apply("Exp")


def erfc(x: Lanes) -> Lanes:
    tail = _tail(x)
    return x.eq(0).select(x.like(1), (x < 0).select(2 - tail, tail))


def erf(x: Lanes) -> Lanes:
    series = x * _polynomial(x * x, [2 / math.sqrt(math.pi) * coefficient for coefficient in _ERF])
    return (x * x < 0.5).select(series, (1 - _tail(x)) | _sign_bit(x))


def _small_angle(x: Lanes) -> Lanes:
    """|x| or, from 2^15 on, an angle below pi that differs from it by whole turns."""
    return x.code.mended(x.apply("Abs"), lambda size: size, 2**15, _without_turns)


def _without_turns(size: Lanes) -> Lanes:
    """The small angle for a size of any magnitude.

    With size = m * 256^n for an m of at most 31 bits, 256^n radians are looked up in units of 2^-32 turns, so that the
    wrapping of an int32 product drops the whole turns.
    """
    units, fraction = size.code.constant(0, INT), size.like(0)
    for n in range(-1, 14):
        exact = _TURNS_PER_RADIAN * 2 ** (32 + 8 * n)
        is_below = size < 2.0 ** (23 + 8 * n)
        units = is_below.select(units, round(exact))
        fraction = is_below.select(fraction, float(exact - round(exact)))
    m = (((size.viewed(INT) + (2 << 23)) << 6 >> 6) + (150 << 23)).viewed(FLOAT)
    phase = m.cast(INT, "RINT") * units + (m * fraction).cast(INT, "RINT")
    angle = phase.cast(FLOAT, "RINT") * (2 * math.pi / 2**32) + size * 0  # An infinity has no angle.
    return (size < 2**15).select(size, angle)


def _shifted_sine(angle: Lanes, half_turns: Lanes, flips: Lanes) -> Lanes:
    """sin(angle - half_turns * pi), with the sign bit `flips` added."""
    for part in (*_PI_PARTS, math.pi - sum(_PI_PARTS)):
        angle = half_turns.multiply_add(-part, angle)
    sine = _clamp(angle * _polynomial(angle * angle, _SIN), 1)
    return (sine.viewed(INT) + flips).viewed(FLOAT)


def sin(x: Lanes) -> Lanes:
    angle = x.code.shared(_small_angle, x)
    half_turns = (angle * (1 / math.pi)).cast(INT, "RINT")
    return _shifted_sine(angle, half_turns.cast(FLOAT, "RINT"), (half_turns << 31) + _sign_bit(x))


def cos(x: Lanes) -> Lanes:
    angle = x.code.shared(_small_angle, x)
    half_turns = (angle * (1 / math.pi)).cast(INT, "FLOOR")
    return _shifted_sine(angle, half_turns.cast(FLOAT, "RINT") + 0.5, (half_turns + 1) << 31)


def _long_logarithm(x: Lanes) -> tuple[Lanes, Lanes]:
    """ln(x) to 28 bits, as a head of 12 and the rest. An exponent near 88 magnifies any error that many times."""
    is_subnormal = x < 2.0**-126
    bits = is_subnormal.select((x * 2.0**24).viewed(INT) - (24 << 23), x.viewed(INT))  # Its exponent may be negative.
    exponent = (bits - 0x3F3504F3).masked(-1 << 23)  # This leaves m between sqrt(1/2) and sqrt(2).
    m, twos = (bits - exponent).viewed(FLOAT), exponent.cast(FLOAT, "RINT") * 2.0**-23

    # ln(m) = 2 atanh(s), where s = (m - 1) / (m + 1).
    below, above = m - 1, m + 1
    s_head, above_head = _head(below / above), _head(above)
    s_rest = (below - s_head * above_head - s_head * (m - (above_head - 1))) / above
    s = s_head + s_rest
    series = s * (s * s) * _polynomial(s * s, [2 * coefficient for coefficient in _ATANH[1:]])
    rest = twos.multiply_add(math.log(2) - _LN2_HEAD, s_rest.multiply_add(2, series))
    whole_part, doubled = twos * _LN2_HEAD, s_head * 2
    head = _head(whole_part + doubled + rest)
    return head, whole_part - head + doubled + rest


def power(x: Lanes, y: Lanes) -> Lanes:
    size = x.apply("Abs")
    head, rest = _long_logarithm(size)
    bounded = _clamp(y, 2.0**35)  # Enough to overflow from the float next to 1.
    y_head = _head(bounded)
    large, small = y_head * head, (bounded - y_head) * head + bounded * rest
    exponent = (large + small).combine("Min", _LARGEST_EXPONENT)  # Past it, the correction overflows.
    usual = exponent.apply("Exp") * (_clamp(small - (exponent - large), 2.0**-16) + 1)

    def for_any_base(result: Lanes) -> Lanes:
        is_ordinary = (size > 0) & (size < math.inf)
        result = is_ordinary.select(result, (y * size.apply("Ln")).apply("Exp"))
        is_whole, half = y.cast(FLOAT, "TRUNC").eq(y), y * 0.5
        is_odd = is_whole & ~half.cast(FLOAT, "TRUNC").eq(half)
        result = is_odd.select(result | _sign_bit(x), result)
        result = (is_ordinary & (x < 0) & ~is_whole).select(x.like(math.nan), result)
        return y.eq(0).select(x.like(1), result)

    # The logarithm is finite just where the base is positive and finite.
    result = x.code.mended(usual, lambda _: x.apply("Ln").apply("Abs"), math.inf, for_any_base)
    return x.eq(1).select(x.like(1), y.eq(1).select(x, result))


def _decompose(size: Lanes) -> tuple[Lanes, Lanes]:
    """The integers m and e for which `size` is m * 2^(e - 150)."""
    exponent = (size >> 23).combine("Max", 1)
    return size.viewed(INT) - ((exponent - 1) << 23), exponent


def fmod(x: Lanes, y: Lanes) -> Lanes:
    """Exact for any quotient: m * 2^d modulo n, with 2^d raised by squaring."""
    dividend, divisor = x.apply("Abs"), y.apply("Abs")
    (m, x_exponent), (n, y_exponent) = _decompose(dividend), _decompose(divisor)
    modulus = n.cast(FLOAT, "RINT")

    def reduced(wrapped: Lanes, estimate: Lanes) -> Lanes:
        """A float estimates the quotient to within a few units, so the remainder is right although its terms wrap."""
        return wrapped - (estimate / modulus).cast(INT, "RINT") * n

    def nearest(a: Lanes) -> Lanes:
        return reduced(a, a.cast(FLOAT, "RINT"))

    def product(a: Lanes, b: Lanes) -> Lanes:
        return nearest(reduced(a * b, a.cast(FLOAT, "RINT") * b.cast(FLOAT, "RINT")))

    def two_to(exponent: Lanes) -> Lanes:
        return ((exponent + 127) << 23).viewed(FLOAT).cast(INT, "RINT")

    distance = x_exponent - y_exponent
    scale = nearest(two_to(distance >> 4))
    for _ in range(4):
        scale = product(scale, scale)
    remainder = product(product(scale, two_to(distance << 28 >> 28)), m).cast(FLOAT, "RINT")
    remainder = (remainder < 0).select(remainder + modulus, remainder) * 2.0**-23 * (y_exponent << 23).viewed(FLOAT)
    result = (dividend < divisor).select(dividend, remainder) | _sign_bit(x)
    return ((dividend < math.inf) & (divisor > 0)).select(result, math.nan)
