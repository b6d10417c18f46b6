"""Turns a Taylor series into the shortest polynomial that is as good on an interval, so that no table is needed."""

from collections.abc import Callable, Sequence
from functools import cache

from npufuse import formula as f
from npufuse.ir.expr import Value, const
from npufuse.ir.prims import F32, F64

PRECISION = {F32: 24, F64: 53}  # The bits of a significand.
_TERMS = 64  # Enough for float64, if each term is at most half of the one before.

Taylor = Callable[[int], float]  # Gives the coefficient of each power.


def horner(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = f.fma(total, x, coefficient)
    return total


def series(x: Value, taylor: Taylor, low: float, high: float) -> Value:
    """The series' sum for `x` from `low` to `high`, to an eighth of the spacing of floats at 1."""
    return horner(x, _economised(taylor, low, high, 2.0 ** -(PRECISION[x.dtype] + 2)))


def odd_series(x: Value, taylor: Taylor, bound: float) -> Value:
    """x + x^3 series(x^2), for |x| up to `bound`. The leading term is exact, which keeps a tiny `x` accurate."""
    square = x * x
    return f.fma(x, square * series(square, taylor, 0, bound**2), x)


@cache
def _economised(taylor: Taylor, low: float, high: float, tolerance: float) -> list[float]:
    """Cancels one leading term after another with the Chebyshev polynomial of its degree, which is the smallest."""
    centre, quarter = (low + high) / 2, (high - low) / 4
    chebyshev = [[2.0], [-centre, 1.0]]  # Scaled to lead with 1, so that the nth is at most 2 quarter^n in size.
    while len(chebyshev) < _TERMS:
        terms = zip([0.0, *chebyshev[-1]], [*chebyshev[-1], 0.0], [*chebyshev[-2], 0.0, 0.0], strict=True)
        chebyshev.append([raised - centre * last - quarter**2 * earlier for raised, last, earlier in terms])
    coefficients = [taylor(power) for power in range(_TERMS)]
    while (tolerance := tolerance - 2 * abs(coefficients[-1]) * quarter ** (len(coefficients) - 1)) > 0:
        leading = coefficients.pop()
        coefficients = [
            own - leading * its for own, its in zip(coefficients, chebyshev[len(coefficients)], strict=False)
        ]
    return coefficients
