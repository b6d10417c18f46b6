// 64-bit values in two registers each, for a kernel that has only a few of them and so keeps the lanes of a float.
// width.py lists what is here.
#pragma once

#include "vector.h"

#ifndef NPUFUSE_64_BIT

#define HALF (LANES / 2)
typedef uint64_t half_u64 __attribute__((vector_size(8 * HALF)));

// A `whole` is for conversions only: GCC would keep one in memory, and scalarise a compare.
#define PAIR_TYPES(T)                                                                                        \
    typedef s_##T half_##T __attribute__((vector_size(8 * HALF)));                                           \
    typedef half_##T unaligned_half_##T UNALIGNED;                                                           \
    typedef s_##T whole_##T __attribute__((vector_size(8 * LANES)));                                         \
    typedef struct { half_##T low, high; } v_##T;                                                            \
    typedef union { v_##T pair; whole_##T whole; s_##T lane[LANES]; } either_##T;
PAIR_TYPES(i64)
PAIR_TYPES(f64)

#define WIDEN(T, v) ((either_##T){.whole = __builtin_convertvector(v, whole_##T)}).pair
#define NARROW(T, To, v) __builtin_convertvector(((either_##T){v}).whole, v_##To)
#define BOTH(T, f, ...) (v_##T){(half_##T)(f(low, __VA_ARGS__)), (half_##T)(f(high, __VA_ARGS__))}
#define INFIX(half, math, a, op, b) (math)a.half op (math)b.half
#define PREFIX(half, math, op, a) op (math)a.half
#define BLEND(half, mask, a, b) (mask.half & (half_i64)a.half) | (~mask.half & (half_i64)b.half)
#define CONVERT(half, type, a) __builtin_convertvector(a.half, type)

#define PAIR_BINARY(T, name, math, op) \
    VECTOR_FN v_##T name##_##T(v_##T a, v_##T b) { return BOTH(T, INFIX, math, a, op, b); }
#define PAIR_COMPARISON(T, name, op)                                                                         \
    VECTOR_FN v_bool name##_##T(v_##T a, v_##T b) {                                                          \
        const v_i64 mask = BOTH(i64, INFIX, half_##T, a, op, b);                                             \
        return NARROW(i64, i32, mask);                                                                       \
    }

#define PAIR_PRIMS(T, math)                                                                                  \
    VECTOR_FN v_##T splat_##T(s_##T x) { return (v_##T){x - (half_##T){0}, x - (half_##T){0}}; }             \
    VECTOR_FN v_##T gather_##T(const s_##T *p, int64_t stride, tail_t t) {                                   \
        either_##T r = {splat_##T(0)};                                                                       \
        for (int i = 0; i < TAIL_COUNT(t); i++, p += stride) r.lane[i] = *OPAQUE(p);                         \
        return r.pair;                                                                                       \
    }                                                                                                        \
    VECTOR_FN void scatter_##T(s_##T *p, int64_t stride, v_##T v, tail_t t) {                                \
        const either_##T r = {v};                                                                            \
        for (int i = 0; i < TAIL_COUNT(t); i++, p += stride) *OPAQUE(p) = r.lane[i];                         \
    }                                                                                                        \
    VECTOR_FN v_##T load_##T(const s_##T *p, tail_t t) {                                                     \
        const unaligned_half_##T *const halves = (const void *)p;                                            \
        return RARELY(t != FULL_TAIL) ? gather_##T(p, 1, t) : (v_##T){halves[0], halves[1]};                 \
    }                                                                                                        \
    VECTOR_FN void store_##T(s_##T *p, v_##T v, tail_t t) {                                                  \
        unaligned_half_##T *const halves = (void *)p;                                                        \
        if (RARELY(t != FULL_TAIL)) scatter_##T(p, 1, v, t);                                                 \
        else halves[0] = v.low, halves[1] = v.high;                                                          \
    }                                                                                                        \
    VECTOR_FN void stream_##T(s_##T *p, v_##T v, tail_t t, int is_wanted) { store_##T(p, v, t); }            \
    VECTOR_FN v_##T where_##T(v_bool c, v_##T a, v_##T b) {                                                  \
        const v_i64 mask = WIDEN(i64, c);                                                                    \
        return BOTH(T, BLEND, mask, a, b);                                                                   \
    }                                                                                                        \
    VECTOR_FN v_##T neg_##T(v_##T a) { return BOTH(T, PREFIX, math, -, a); }                                 \
    PAIR_BINARY(T, add, math, +)                                                                             \
    PAIR_BINARY(T, sub, math, -)                                                                             \
    PAIR_BINARY(T, mul, math, *)                                                                             \
    PAIR_COMPARISON(T, eq, ==)                                                                               \
    PAIR_COMPARISON(T, lt, <)                                                                                \
    PAIR_COMPARISON(T, le, <=)                                                                               \
    VECTOR_FN v_##T max_##T(v_##T a, v_##T b) { return where_##T(lt_##T(b, a) | ~eq_##T(a, a), a, b); }      \
    VECTOR_FN v_##T min_##T(v_##T a, v_##T b) { return where_##T(lt_##T(a, b) | ~eq_##T(a, a), a, b); }      \
    VECTOR_FN v_##T cast_i32_##T(v_i32 v) { return WIDEN(T, v); }                                            \
    VECTOR_FN v_##T cast_bool_##T(v_bool v) { return WIDEN(T, v & 1); }                                      \
    VECTOR_FN v_bool cast_##T##_bool(v_##T v) { return ~eq_##T(v, splat_##T(0)); }                           \
    VECTOR_FN v_f32 cast_##T##_f32(v_##T v) { return NARROW(T, f32, v); }

PAIR_PRIMS(i64, half_u64)
PAIR_PRIMS(f64, half_f64)
PAIR_BINARY(i64, and, half_i64, &)
PAIR_BINARY(i64, or, half_i64, |)
PAIR_BINARY(i64, xor, half_i64, ^)
PAIR_BINARY(f64, div, half_f64, /)

#ifdef NPUFUSE_NEON
#define ROOT(half, a) ASM1(half_f64, "fsqrt %0.2d, %1.2d", a.half)
#elif defined(NPUFUSE_AVX)
#define ROOT(half, a) ASM1(half_f64, "vsqrtpd %1, %0", a.half)
#else
#define ROOT(half, a) ASM1(half_f64, "sqrtpd %1, %0", a.half)
#endif
VECTOR_FN v_f64 sqrt_f64(v_f64 a) { return BOTH(f64, ROOT, a); }
VECTOR_FN v_i32 cast_i64_i32(v_i64 v) { return NARROW(i64, i32, v); }
VECTOR_FN v_f64 cast_f32_f64(v_f32 v) { return WIDEN(f64, v); }
VECTOR_FN v_f64 cast_i64_f64(v_i64 v) { return BOTH(f64, CONVERT, half_f64, v); }

#endif
