// exp, expm1, log, log1p, tanh, erf, erfc, sin, cos, pow and fmod as inline vector code.
//
// Each is within 4 ulp, and treats NaN, infinities, subnormals and signed zeros as C does. fmod is exact.
#pragma once

#include "vector.h"

#include "coefficients.h"

float sinf(float), cosf(float), fmodf(float, float);
double sin(double), cos(double), fmod(double, double), pow(double, double);

#define JOIN(a, b) JOIN_EXPANDED(a, b)
#define JOIN_EXPANDED(a, b) a##b
#define HORNER(T, x, terms) JOIN(horner_, T)(x, terms, sizeof terms / sizeof *terms)
#define DEFINE_HORNER(T)                                                                                     \
    VECTOR_FN v_##T horner_##T(v_##T x, const s_##T* terms, int count) {                                     \
        v_##T sum = splat_##T(terms[count - 1]);                                                             \
        _Pragma("GCC unroll 32") for (int i = count - 2; i >= 0; i--) sum = fma_##T(sum, x, splat_##T(terms[i])); \
        return sum;                                                                                          \
    }

// ---- float

// This may be two registers wide, so it is for arithmetic only: GCC would scalarise a compare.
typedef double doubled_f32 __attribute__((vector_size(8 * LANES)));
#define DOUBLED(v) __builtin_convertvector(v, doubled_f32)

// a b + c with an unrounded product, on any hardware.
VECTOR_FN v_f32 exact_fma_f32(v_f32 a, v_f32 b, v_f32 c) {
#ifdef NPUFUSE_SSE2
    return __builtin_convertvector(DOUBLED(a) * DOUBLED(b) + DOUBLED(c), v_f32);
#else
    return fma_f32(a, b, c);
#endif
}

DEFINE_HORNER(f32)
#define T f32
#define WIDTH 32
#define X86 "ps"
#define MANTISSA 23
#define BIAS 127
#define CONSTANT(f32, f64) (f32)
#include "elementary_generic.h"

#ifdef NPUFUSE_AVX512
// Sixteen entries fit in registers, where one permute looks them up by the low four bits of each index.
VECTOR_FN v_f32 look_up(const float* table, v_u32 index) {
    const v_f32* entries = (const v_f32*)table;
#if LANES == 16
    return ASM2(v_f32, "vpermps %2, %1, %0", index, entries[0]);
#else
    return UPDATE2(v_f32, "vpermi2ps %2, %1, %0", index, entries[0], entries[1]);
#endif
}

VECTOR_FN v_f32 piecewise(const float pieces[7][16], v_u32 interval, v_f32 x) {
    v_f32 distance = x - look_up(pieces[0], interval), sum = look_up(pieces[6], interval);
#pragma GCC unroll 5
    for (int i = 5; i >= 1; i--) sum = fma_f32(sum, distance, look_up(pieces[i], interval));
    return sum;
}

// The intervals double in width after every four, as do the steps of a float's top two mantissa bits.
VECTOR_FN v_f32 tanh_f32(v_f32 x) {
    v_f32 size = at_most_f32(abs_f32(x), 9.125f);
    v_u32 interval = (v_u32)fma_f32(size, splat_f32(3.25f), splat_f32(2)) >> 21;
    return copysign_f32(piecewise(TANH_PIECES, interval, size), x);
}

VECTOR_FN v_f32 erf_f32(v_f32 x) {
    v_f32 size = at_most_f32(abs_f32(x), 3.9375f);
    return copysign_f32(piecewise(ERF_PIECES, (v_u32)(size + 4) >> 19, size), x);
}
#else
VECTOR_FN v_f32 tanh_f32(v_f32 x) { return tanh_from_expm1_f32(x); }

VECTOR_FN v_f32 erf_f32(v_f32 x) {
    v_f32 size = at_most_f32(abs_f32(x), 4);
    v_f32 exponent = HORNER(f32, size - 1, ERF_LARGE_F32);
    v_f32 sum = exponent + (0x1.8p23f + 127);  // Its low bits are the nearest integer, as an exponent field.
    v_f32 rest = exp_small_f32((exponent - (sum - (0x1.8p23f + 127))) * 0.693147182f);
    v_f32 large = fma_f32(-rest, (v_f32)((v_u32)sum << 23), splat_f32(1));
    return copysign_f32(select_f32(size > 1, large, erf_small_f32(size)), x);
}
#endif

VECTOR_FN v_f32 pow_f32(v_f32 x, v_f32 y) {
    factors_f32 base = factor_f32(abs_f32(x));
    doubled_f32 m = DOUBLED(base.m), s = (m - 1) / (m + 1), z = s * s;
    doubled_f32 series = (POW_LOG_F32[0] + z * POW_LOG_F32[1]) + z * z * (POW_LOG_F32[2] + z * POW_LOG_F32[3]);
    doubled_f32 product = DOUBLED(y) * (DOUBLED(base.e) * 0.69314718055994531 + s * (2 + z * series));
    v_f32 high = __builtin_convertvector(product, v_f32);
    return finish_pow_f32(x, y, high, __builtin_convertvector(product - DOUBLED(high), v_f32));
}

// ---- double

#ifdef NPUFUSE_64_BIT
VECTOR_FN v_f64 exact_fma_f64(v_f64 a, v_f64 b, v_f64 c) { return fma_f64(a, b, c); }  // SSE2 never uses the result.

DEFINE_HORNER(f64)
#define T f64
#define WIDTH 64
#define X86 "pd"
#define MANTISSA 52
#define BIAS 1023
#define CONSTANT(f32, f64) (f64)
#include "elementary_generic.h"

VECTOR_FN v_f64 tanh_f64(v_f64 x) { return tanh_from_expm1_f64(x); }

VECTOR_FN v_f64 erf_f64(v_f64 x) {
    v_f64 size = at_most_f64(abs_f64(x), 6);
    v_f64 large = fma_f64(-exp_f64(-size * size), HORNER(f64, 1 / (size + 2) - 0.25, ERF_LARGE_F64), splat_f64(1));
    return copysign_f64(select_f64((v_i64)(size > 1), large, erf_small_f64(size)), x);
}

// log|x| = e log(2) + 2 s + 2 s^3 / 3 + ... with s = (m - 1) / (m + 1). Each `_low` is what rounding took from a value.
VECTOR_FN v_f64 pow_f64(v_f64 x, v_f64 y) {
#ifdef NPUFUSE_SSE2
    return patch2_f64(x, ~(v_i64){0}, pow, x, y);
#else
    factors_f64 base = factor_f64(abs_f64(x));
    v_f64 above = base.m - 1, below = base.m + 1, inverse = 1 / below, s = above * inverse;
    v_f64 s_low = (fma_f64(-s, below, above) - s * (base.m - (below - 1))) * inverse;
    v_f64 z = s * s, cube = z * s, cube_low = fma_f64(fma_f64(s, s, -z), s, fma_f64(z, s, -cube));
    v_f64 two_thirds = splat_f64(2.0 / 3), cubic = cube * two_thirds;
    v_f64 cubic_low = fma_f64(cube, two_thirds, -cubic) + fma_f64(cube_low, two_thirds, cube * (0x1p-53 / 3));

    v_f64 whole = base.e * 0x1.62e42ffp-1, linear = whole + 2 * s, sum = linear + cubic;
    v_f64 rest = ((whole - linear) + 2 * s) + ((linear - sum) + cubic) + cubic_low;
    rest = fma_f64(2 * s_low, fma_f64(z, z, z + 1), fma_f64(base.e, splat_f64(-4.2009150726810846e-11), rest));
    rest = fma_f64(cube * z, HORNER(f64, z, POW_LOG_F64), rest);
    v_f64 log = select_f64((v_i64)(abs_f64(whole) < 1024), sum + rest, whole), log_low = (sum - log) + rest;
    v_f64 high = y * log;
    return finish_pow_f64(x, y, high, fma_f64(y, log_low, fma_f64(y, log, -high)));
#endif
}
#endif
