"""Fits the polynomials of the CPU backend's vector math, and prints its `coefficients.h`.

python tools/fit_polynomials.py > src/npufuse/backends/cpu/include/coefficients.h
"""

import textwrap
from collections.abc import Callable, Sequence
from itertools import pairwise

import mpmath as mp
import numpy as np

mp.mp.dps = 50
F32, F64 = np.float32, np.float64
Curve = Callable[[mp.mpf], mp.mpf]


def minimax(basis: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Lawson's method: least squares, again and again, with more weight wherever the error is large."""
    scale = np.abs(basis).max(axis=0)
    weights = np.ones(len(target))
    for _ in range(60):
        root = np.sqrt(weights)
        solution = np.linalg.lstsq(basis / scale * root[:, None], target * root, rcond=None)[0] / scale
        weights *= np.abs(basis @ solution - target) + 1e-300
        weights /= weights.max()
    return solution


def fit(curve: Curve, weight: Curve, low: float, high: float, count: int, dtype: type) -> tuple[list, float]:
    """The coefficients, lowest first, that minimise the largest `|polynomial - curve| * weight`, and that error."""
    nodes = [(low + high) / 2 + (high - low) / 2 * mp.cos(mp.pi * (i + 0.5) / 160) for i in range(160)]
    values, weights = [curve(x) for x in nodes], [weight(x) for x in nodes]
    basis = np.array([[float(w * x**k) for k in range(count)] for x, w in zip(nodes, weights, strict=True)])
    terms = [mp.mpf(0)] * count

    def errors() -> np.ndarray:
        rows = zip(nodes, values, weights, strict=True)
        return np.array([float((y - mp.polyval(terms[::-1], x)) * w) for x, y, w in rows])

    # Each coefficient is rounded in turn, and the later ones make up for it.
    for k in range(count):
        for _ in range(2):
            terms[k:] = [term + step for term, step in zip(terms[k:], minimax(basis[:, k:], errors()), strict=True)]
        terms[k] = mp.mpf(float(dtype(float(terms[k]))))
    return [dtype(float(term)) for term in terms], np.abs(errors()).max()


def row(numbers: Sequence) -> str:
    return ", ".join(np.format_float_scientific(x, trim="0") + "f" * isinstance(x, F32) for x in numbers)


def wrapped(text: str) -> str:
    return textwrap.fill(text, 120, break_on_hyphens=False, initial_indent="    ", subsequent_indent="    ")


def polynomial(name: str, meaning: str, curve: Curve, weight: Curve, span: tuple, count: int, dtype: type) -> None:
    terms, error = fit(curve, weight, *span, count, dtype)
    print(f"\n// {meaning}, to {error:.1e}.")
    print(f"static const {'float' if dtype is F32 else 'double'} {name}[] = {{\n{wrapped(row(terms))}\n}};")


def pieces(name: str, curve: Curve, edges: Sequence[float]) -> None:
    """One quintic for each interval of an odd function that has rounded to 1 at the last edge."""
    columns, worst = [], 0.0
    for low, high in pairwise(edges):
        # The origin is a point whose value is all but exactly a float, so that the constant term adds no error.
        nearby = [F32((low + high) / 2 + step / 8192) for step in range(-200, 200)]
        origin = min(nearby, key=lambda x: abs(curve(float(x)) - float(F32(float(curve(float(x)))))))
        origin = F32(0) if low == 0 else F32(high) if high == edges[-1] else origin
        at = mp.mpf(float(origin))
        start = F32(float(curve(at)))
        terms, error = fit(
            lambda d, at=at, start=start: (curve(at + d) - float(start)) / d,
            lambda d, at=at: abs(d) / curve(at + d),
            low - float(at),
            high - float(at),
            5,
            F32,
        )
        columns.append([origin, start, *terms])
        worst = max(worst, error)
    print(f"\n// In each interval's column: an origin, then a polynomial in the distance from it, to {worst:.1e}.")
    print(f"static const float {name}[7][16] __attribute__((aligned(64))) = {{")
    print("\n".join(wrapped(f"{{{row(numbers)}}},") for numbers in zip(*columns, strict=True)) + "\n};")


def shared_by_both_types(dtype: type, suffix: str, exp_count: int, erf_count: int) -> None:
    polynomial(
        f"EXP_{suffix}",
        "exp(r) = 1 + r + r^2 P(r) for |r| <= log(2) / 2",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / abs(mp.expm1(r)),
        (-0.3467, 0.3467),
        exp_count,
        dtype,
    )
    polynomial(
        f"ERF_SMALL_{suffix}",
        "erf(x) = x + x P(x^2) for |x| <= 1",
        lambda s: mp.erf(mp.sqrt(s)) / mp.sqrt(s) - 1,
        lambda s: mp.sqrt(s) / mp.erf(mp.sqrt(s)),
        (0, 1),
        erf_count,
        dtype,
    )


def atanh(name: str, count: int) -> None:
    polynomial(
        name,
        "2 atanh(s) = 2 s + s^3 P(s^2) for |s| <= 1/5",
        lambda z: 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z / 2,
        (0, 0.04),
        count,
        F64,
    )


def trigonometric(dtype: type, suffix: str, sin_count: int, cos_count: int) -> None:
    polynomial(
        f"SIN_{suffix}",
        "sin(r) = r + r^3 P(r^2) for |r| <= 0.8",
        lambda s: (mp.sinc(mp.sqrt(s)) - 1) / s,
        lambda s: s / mp.sinc(mp.sqrt(s)),
        (0, 0.64),
        sin_count,
        dtype,
    )
    polynomial(
        f"COS_{suffix}",
        "cos(r) = 1 + r^2 P(r^2) for |r| <= 0.8",
        lambda s: (mp.cos(mp.sqrt(s)) - 1) / s,
        lambda s: s / mp.cos(mp.sqrt(s)),
        (0, 0.64),
        cos_count,
        dtype,
    )


def scaled_erfc(x: mp.mpf) -> mp.mpf:
    return mp.exp(x * x) * mp.erfc(x)


def erfc(dtype: type, suffix: str, pole: int, limit: float, count: int) -> None:
    def ratio(u: mp.mpf) -> mp.mpf:
        x = pole * u / (1 - u)
        return (1 + 2 * x) * scaled_erfc(x)

    polynomial(
        f"ERFC_{suffix}",
        f"(1 + 2 x) exp(x^2) erfc(x) = 1 + u P(u - 1/2) with u = x / (x + {pole}), for 0 <= x <= {limit}",
        lambda d: (ratio(d + 0.5) - 1) / (d + 0.5),
        lambda d: (d + 0.5) / ratio(d + 0.5),
        (-0.5, limit / (limit + pole) - 0.5),
        count,
        dtype,
    )


def main() -> None:
    print("// Written by tools/fit_polynomials.py. Terms run from the lowest power up, and errors are relative.")
    print("#pragma once")
    shared_by_both_types(F32, "F32", 5, 7)
    trigonometric(F32, "F32", 3, 4)
    polynomial(
        "LOG_F32",
        "log(1 + f) = f + f^2 P(f) for -1/4 <= f <= 1/2",
        lambda f: (mp.log1p(f) - f) / f**2,
        lambda f: f**2 / abs(mp.log1p(f)),
        (-0.25, 0.5),
        8,
        F32,
    )
    polynomial(
        "ERF_LARGE_F32",
        "erf(x) = 1 - 2^P(x - 1) for 1 <= x <= 4",
        lambda d: mp.log(mp.erfc(d + 1), 2),
        lambda d: mp.log(2) * mp.erfc(d + 1) / mp.erf(d + 1),
        (0, 3),
        7,
        F32,
    )
    erfc(F32, "F32", 2, 10.1, 9)
    atanh("POW_LOG_F32", 4)
    print("\n#ifdef NPUFUSE_AVX512", end="")
    quarters = [2 ** (1 + k // 4) * (1 + k % 4 / 4) for k in range(16)]
    pieces("TANH_PIECES", mp.tanh, [*((y - 2) / 3.25 for y in quarters), 9.125])
    pieces("ERF_PIECES", mp.erf, [*(k / 4 for k in range(16)), 3.9375])
    print("#endif\n\n#ifdef NPUFUSE_64_BIT", end="")
    shared_by_both_types(F64, "F64", 10, 12)
    trigonometric(F64, "F64", 6, 7)
    atanh("LOG_F64", 7)
    erfc(F64, "F64", 3, 27.3, 22)
    polynomial(
        "POW_LOG_F64",
        "2 atanh(s) = 2 s + 2 s^3 / 3 + s^5 P(s^2) for |s| <= 1/5",
        lambda z: 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1 - z / 3) / z**2,
        lambda z: z**2 / 2,
        (0, 0.04),
        8,
        F64,
    )
    polynomial(
        "ERF_LARGE_F64",
        "erf(x) = 1 - exp(-x^2) P(1 / (x + 2) - 1/4) for 1 <= x <= 6",
        lambda d: scaled_erfc(1 / (d + 0.25) - 2),
        lambda d: mp.exp(-((1 / (d + 0.25) - 2) ** 2)) / mp.erf(1 / (d + 0.25) - 2),
        (-1 / 8, 1 / 12),
        12,
        F64,
    )
    print("#endif")


if __name__ == "__main__":
    main()
