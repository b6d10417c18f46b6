// Casts and the simple primitives, on vectors of LANES elements.
//
// For each type T, `s_T` is an element in memory and `v_T` a vector in a register. A kernel that has 64-bit values
// defines NPUFUSE_64_BIT before it includes this file.
#pragma once

#include "access.h"

// ---- Primitives. `select_T` is `where_T` with a mask as wide as T, which is what a C comparison of two v_T gives.

VECTOR_FN v_bool mask_to_bool32(v_i32 mask) { return mask; }
VECTOR_FN v_i32 bool_to_mask32(v_bool mask) { return mask; }

#ifdef NPUFUSE_64_BIT
VECTOR_FN v_i32 cast_i64_i32(v_i64 v) { return __builtin_convertvector(v, v_i32); }
VECTOR_FN v_i64 cast_i32_i64(v_i32 v) {
#ifdef NPUFUSE_AVX
    return ASM1(v_i64, "vpmovsxdq %1, %0", v);  // GCC would convert the two halves apart.
#else
    return __builtin_convertvector(v, v_i64);
#endif
}
VECTOR_FN v_bool mask_to_bool64(v_i64 mask) { return cast_i64_i32(mask); }
VECTOR_FN v_i64 bool_to_mask64(v_bool mask) { return cast_i32_i64(mask); }
#endif

// `v` in the live lanes, and `other` in the rest.
#ifdef NPUFUSE_AVX512
#define LIVE_OR(T, B, t, v, other)                                                                           \
    __asm__("vpblendm" X86_WORD##B " %1, %2, %0%{%3%}" : "=v"(v) : "v"(v), "v"(other), "Yk"(t));              \
    return v;
#define X86_WORD32 "d"
#define X86_WORD64 "q"
#else
#define LIVE_OR(T, B, t, v, other)                                                                           \
    return IS_PARTIAL(t) ? where_##T((v_i32){EACH_LANE(LANE_INDEX)} < t, v, other) : v;
#endif

#define BIT_PRIMS(T)                                                                                         \
    VECTOR_FN v_##T and_##T(v_##T a, v_##T b) { return a & b; }                                              \
    VECTOR_FN v_##T or_##T(v_##T a, v_##T b) { return a | b; }                                               \
    VECTOR_FN v_##T xor_##T(v_##T a, v_##T b) { return a ^ b; }                                              \
    VECTOR_FN v_##T not_##T(v_##T a) { return ~a; }

// Arithmetic is done in the type `math`, which is unsigned for integers so that they wrap.
#define NUMBER_PRIMS(T, B, math)                                                                             \
    VECTOR_FN v_##T select_##T(v_i##B mask, v_##T a, v_##T b) {                                              \
        return (v_##T)((mask & (v_i##B)a) | (~mask & (v_i##B)b));                                            \
    }                                                                                                        \
    VECTOR_FN v_##T where_##T(v_bool c, v_##T a, v_##T b) { return select_##T(bool_to_mask##B(c), a, b); }   \
    VECTOR_FN v_##T live_or_##T(tail_t t, v_##T v, v_##T other) { LIVE_OR(T, B, t, v, other) }               \
    VECTOR_FN v_##T neg_##T(v_##T a) { return (v_##T)(-(math)a); }                                           \
    VECTOR_FN v_##T add_##T(v_##T a, v_##T b) { return (v_##T)((math)a + (math)b); }                         \
    VECTOR_FN v_##T sub_##T(v_##T a, v_##T b) { return (v_##T)((math)a - (math)b); }                         \
    VECTOR_FN v_##T mul_##T(v_##T a, v_##T b) { return (v_##T)((math)a * (math)b); }                         \
    VECTOR_FN v_bool eq_##T(v_##T a, v_##T b) { return mask_to_bool##B((v_i##B)(a == b)); }                  \
    VECTOR_FN v_bool lt_##T(v_##T a, v_##T b) { return mask_to_bool##B((v_i##B)(a < b)); }                   \
    VECTOR_FN v_bool le_##T(v_##T a, v_##T b) { return mask_to_bool##B((v_i##B)(a <= b)); }                  \
    VECTOR_FN v_bool cast_##T##_bool(v_##T v) { return mask_to_bool##B((v_i##B)(v != 0)); }                  \
    VECTOR_FN v_##T cast_bool_##T(v_bool v) { return (v_##T)(bool_to_mask##B(v) & (v_i##B)splat_##T(1)); }

#define INTEGER_PRIMS(T, B)                                                                                  \
    BIT_PRIMS(T)                                                                                             \
    NUMBER_PRIMS(T, B, v_u##B)                                                                               \
    VECTOR_FN v_##T abs_##T(v_##T a) { return select_##T((v_##T)(a < 0), neg_##T(a), a); }                   \
    VECTOR_FN v_##T max_##T(v_##T a, v_##T b) { return select_##T((v_##T)(a > b), a, b); }                   \
    VECTOR_FN v_##T min_##T(v_##T a, v_##T b) { return select_##T((v_##T)(a < b), a, b); }                   \
    VECTOR_FN v_##T shl_##T(v_##T a, v_##T n) {                                                              \
        return (v_##T)((v_u##B)a << (v_u##B)(n & (B - 1))) & (v_##T)((v_u##B)n < B);                         \
    }                                                                                                        \
    VECTOR_FN v_##T shr_##T(v_##T a, v_##T n) { return a >> ((n | (v_##T)((v_u##B)n >= B)) & (B - 1)); }

// x86's max and min give their second operand when either is NaN, so a NaN in the first has to be put back.
#if defined(NPUFUSE_AVX512)
#define EXTREME(T, B, name, x86, a, b)                                                                       \
    uint16_t ordered;                                                                                        \
    __asm__("vcmpord" x86 " %1, %1, %0" : "=Yk"(ordered) : "v"(a));                                          \
    __asm__("v" name x86 " %1, %0, %0%{%2%}" : "+v"(a) : "v"(b), "Yk"(ordered));                             \
    return a;
#elif defined(NPUFUSE_NEON)
#define EXTREME(T, B, name, x86, a, b) return BINARY(v_##T, B, "", "f" name, a, b);
#else
#define EXTREME(T, B, name, x86, a, b) return (v_##T)(BINARY(v_i##B, B, name x86, "", a, b) | (v_i##B)(a != a));
#endif

#if defined(NPUFUSE_SSE2)
// From `whole` upwards every float is an integer, so adding it to a smaller one rounds that.
#define ROUNDING_PRIMS(T, B, x86, whole)                                                                     \
    VECTOR_FN v_##T round_##T(v_##T a) {                                                                     \
        v_##T size = abs_##T(a);                                                                             \
        return select_##T((v_i##B)(size < whole), copysign_##T(size + whole - whole, a), a);                 \
    }                                                                                                        \
    VECTOR_FN v_##T floor_##T(v_##T a) {                                                                     \
        v_##T nearest = round_##T(a);                                                                        \
        return select_##T((v_i##B)(nearest > a), nearest - 1, nearest);                                      \
    }                                                                                                        \
    VECTOR_FN v_##T ceil_##T(v_##T a) { return -floor_##T(-a); }                                             \
    VECTOR_FN v_##T trunc_##T(v_##T a) { return copysign_##T(floor_##T(abs_##T(a)), a); }
#else
#ifdef NPUFUSE_AVX512
#define X86_ROUND "rndscale"
#else
#define X86_ROUND "round"
#endif
#define ROUNDING_PRIMS(T, B, x86, whole)                                                                     \
    VECTOR_FN v_##T round_##T(v_##T a) { return UNARY(v_##T, B, X86_ROUND x86 " $8,", "frintn", a); }        \
    VECTOR_FN v_##T floor_##T(v_##T a) { return UNARY(v_##T, B, X86_ROUND x86 " $9,", "frintm", a); }        \
    VECTOR_FN v_##T ceil_##T(v_##T a) { return UNARY(v_##T, B, X86_ROUND x86 " $10,", "frintp", a); }        \
    VECTOR_FN v_##T trunc_##T(v_##T a) { return UNARY(v_##T, B, X86_ROUND x86 " $11,", "frintz", a); }
#endif

// `at_most` and `at_least` are min and max in one instruction, for a limit that is not NaN.
#define FLOAT_PRIMS(T, B, x86, whole, mantissa, bias)                                                        \
    NUMBER_PRIMS(T, B, v_##T)                                                                                \
    VECTOR_FN v_##T div_##T(v_##T a, v_##T b) { return a / b; }                                              \
    VECTOR_FN v_##T abs_##T(v_##T a) { return (v_##T)((v_i##B)a & INT##B##_MAX); }                           \
    VECTOR_FN v_##T copysign_##T(v_##T a, v_##T b) { return select_##T(splat_i##B(INT##B##_MAX), a, b); }    \
    VECTOR_FN v_##T sqrt_##T(v_##T a) { return UNARY(v_##T, B, "sqrt" x86, "fsqrt", a); }                    \
    VECTOR_FN v_##T max_##T(v_##T a, v_##T b) { EXTREME(T, B, "max", x86, a, b) }                            \
    VECTOR_FN v_##T min_##T(v_##T a, v_##T b) { EXTREME(T, B, "min", x86, a, b) }                            \
    VECTOR_FN v_##T at_most_##T(v_##T a, s_##T limit) {                                                      \
        return BINARY(v_##T, B, "min" x86, "fmin", splat_##T(limit), a);                                     \
    }                                                                                                        \
    VECTOR_FN v_##T at_least_##T(v_##T a, s_##T limit) {                                                     \
        return BINARY(v_##T, B, "max" x86, "fmax", splat_##T(limit), a);                                     \
    }                                                                                                        \
    VECTOR_FN v_##T exponent_##T(v_##T a) {                                                                  \
        return (v_##T)((v_u##B)abs_##T(a) >> mantissa | (v_u##B)splat_##T(whole)) - (whole + bias);          \
    }                                                                                                        \
    VECTOR_FN v_##T pow2_##T(v_##T a) {                                                                      \
        v_##T rounded = at_most_##T(at_least_##T(a, 1 - bias), bias) + (whole + whole / 2);                  \
        return (v_##T)(((v_u##B)rounded + bias) << mantissa | (v_u##B)(a != a));                             \
    }                                                                                                        \
    ROUNDING_PRIMS(T, B, x86, whole)

BIT_PRIMS(bool)
INTEGER_PRIMS(i32, 32)
FLOAT_PRIMS(f32, 32, "ps", 0x1p23f, 23, 127)
#ifdef NPUFUSE_64_BIT
INTEGER_PRIMS(i64, 64)
FLOAT_PRIMS(f64, 64, "pd", 0x1p52, 52, 1023)
#endif

// ---- Casts. Float to integer is assembly because C leaves it undefined out of range, where eager gives whatever the
// instruction does: the lowest integer on x86, and saturation on Arm.

VECTOR_FN v_i32 cast_u8_i32(v_u8 v) { return v; }
VECTOR_FN v_i32 cast_i8_i32(v_i8 v) { return v; }
VECTOR_FN v_i32 cast_i16_i32(v_i16 v) { return v; }
VECTOR_FN v_u8 cast_i32_u8(v_i32 v) { return v & 0xff; }
VECTOR_FN v_i8 cast_i32_i8(v_i32 v) { return (v_i32)((v_u32)v << 24) >> 24; }
VECTOR_FN v_i16 cast_i32_i16(v_i32 v) { return (v_i32)((v_u32)v << 16) >> 16; }
VECTOR_FN v_f32 cast_i32_f32(v_i32 v) { return __builtin_convertvector(v, v_f32); }
VECTOR_FN v_i32 cast_f32_i32(v_f32 v) { return UNARY(v_i32, 32, "cvttps2dq", "fcvtzs", v); }
VECTOR_FN v_f32 cast_bf16_f32(v_bf16 v) { return (v_f32)v; }

// Ties go to even. This is integer code because the hardware's conversion flushes subnormals. A NaN survives it only if
// its low 16 bits are clear; rounding.py finds the values of which that is known.
VECTOR_FN v_u32 carry_into_bf16(v_f32 v) {
    v_u32 bits = (v_u32)v;
#ifdef NPUFUSE_AVX512
    uint16_t inexact_or_odd;
    __asm__("vptestmd %2, %1, %0" : "=Yk"(inexact_or_odd) : "v"(bits), "v"(splat_i32(0x17fff)));
    __asm__("vpaddd %1, %0, %0%{%2%}" : "+v"(bits) : "v"(splat_i32(0x8000)), "Yk"(inexact_or_odd));
    return bits;
#elif defined(NPUFUSE_AVX)
    // Half a unit is added unless the value is even, and exact or a tie. `psignd` gives 0 just for those.
    return bits + BINARY(v_u32, 32, "psignd", "", splat_i32(0x8000), bits & 0x17fff);
#else
    return (bits + 0x7fff) + (bits >> 16 & 1);
#endif
}

// A launch scalar, with the low bits of a NaN cleared.
VECTOR_FN v_f32 scalar_f32(double x) {
    v_f32 v = splat_f32(x);
    return (v_f32)((v_i32)v & ((v == v) | -0x10000));  // The conversion has made a NaN quiet, so it stays one.
}

// Each of these leaves the low 16 bits as they fall, which a store ignores. Any other use needs `clean_bf16` as well.
VECTOR_FN v_bf16 exact_f32_bf16(v_f32 v) { return (v_bf16)v; }
VECTOR_FN v_bf16 cut_f32_bf16(v_f32 v) { return (v_bf16)v; }
VECTOR_FN v_bf16 tame_f32_bf16(v_f32 v) { return (v_bf16)carry_into_bf16(v); }
VECTOR_FN v_bf16 cast_f32_bf16(v_f32 v) {
#ifdef NPUFUSE_AVX512
    const v_i32 quiet_any_nan = splat_i32(0x22);
    return UPDATE2(v_bf16, "vfixupimmps $0, %2, %1, %0", carry_into_bf16(v), v, quiet_any_nan);
#else
    return (v_bf16)carry_into_bf16(v) | (v != v);
#endif
}
VECTOR_FN v_bf16 clean_bf16(v_bf16 v) { return v & -0x10000; }

#if defined(NPUFUSE_AVX)
VECTOR_FN v_f32 cast_f16_f32(v_f16 v) { return ASM1(v_f32, "vcvtph2ps %1, %0", v); }
VECTOR_FN v_f16 cast_f32_f16(v_f32 v) { return ASM1(v_f16, "vcvtps2ph $0, %1, %0", v); }
#elif defined(NPUFUSE_NEON)
VECTOR_FN v_f32 cast_f16_f32(v_f16 v) { return UNPACK32(v_f32, ASM1(packed32, "fcvtl %0.4s, %1.4h", v)); }
VECTOR_FN v_f16 cast_f32_f16(v_f32 v) { return ASM1(v_f16, "fcvtn %0.4h, %1.4s", PACK32(v)); }
#else
// The exponent biases differ by 112. A subnormal half counts units of 2^-24, as do the low bits of 0.5f.
VECTOR_FN v_f32 cast_f16_f32(v_f16 v) {
    v_i32 half = widen_i16(v), size = half & 0x7fff;
    v_i32 normal = (size << 13) + (112 << 23) + ((size >= 0x7c00) & (112 << 23));
    return copysign_f32(select_f32(size < 0x400, cast_i32_f32(size) * 0x1p-24f, (v_f32)normal), (v_f32)half);
}
VECTOR_FN v_f16 cast_f32_f16(v_f32 v) {
    v_f32 size = at_most_f32(abs_f32(v), 65536);
    v_u32 bits = (v_u32)size;
    v_i32 normal = (v_i32)((bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
    v_i32 half = select_i32(size < 0x1p-14f, (v_i32)(size + 0.5f) & 0x7ff, normal);
    return narrow16(select_i32(v != v, splat_i32(0x7e00), half) | ((v_i32)v >> 31 & -0x8000));
}
#endif

#ifdef NPUFUSE_64_BIT
VECTOR_FN v_f32 cast_f64_f32(v_f64 v) { return __builtin_convertvector(v, v_f32); }
VECTOR_FN v_f32 cast_i64_f32(v_i64 v) { return __builtin_convertvector(v, v_f32); }
VECTOR_FN v_f64 cast_i64_f64(v_i64 v) { return __builtin_convertvector(v, v_f64); }
#if defined(NPUFUSE_AVX)
VECTOR_FN v_f64 cast_f32_f64(v_f32 v) { return ASM1(v_f64, "vcvtps2pd %1, %0", v); }
VECTOR_FN v_f64 cast_i32_f64(v_i32 v) { return ASM1(v_f64, "vcvtdq2pd %1, %0", v); }
VECTOR_FN v_i32 cast_f64_i32(v_f64 v) { return ASM1(v_i32, "vcvttpd2dq %1, %0", v); }
#else
VECTOR_FN v_f64 cast_f32_f64(v_f32 v) { return __builtin_convertvector(v, v_f64); }
VECTOR_FN v_f64 cast_i32_f64(v_i32 v) { return __builtin_convertvector(v, v_f64); }
VECTOR_FN v_i32 cast_f64_i32(v_f64 v) {
#ifdef NPUFUSE_NEON
    return UNPACK32(v_i32, ASM1(packed32, "fcvtzs %0.2d, %1.2d; sqxtn %0.2s, %0.2d", v));
#else
    return UNPACK32(v_i32, ASM1(packed32, "cvttpd2dq %1, %0", v));
#endif
}
#endif
VECTOR_FN v_i64 cast_f64_i64(v_f64 v) {
#if defined(NPUFUSE_AVX512) || defined(NPUFUSE_NEON)
    return UNARY(v_i64, 64, "cvttpd2qq", "fcvtzs", v);
#else
    v_f64 in_range = select_f64((v_i64)(abs_f64(v) < 0x1p63), v, splat_f64(-0x1p63));
    return __builtin_convertvector(in_range, v_i64);
#endif
}
VECTOR_FN v_i64 cast_f32_i64(v_f32 v) { return cast_f64_i64(cast_f32_f64(v)); }
#endif
