// Vector types, and the single instructions that GCC's vector extensions cannot express.
//
// The intrinsics headers take longer to parse than a whole kernel takes to compile, and the builtins behind them change
// between compilers and versions. Inline assembly does not, and one mnemonic serves every register width.
#pragma once

#include <stdint.h>

#if defined(__AVX512F__) && defined(__AVX512VL__) && defined(__AVX512BW__) && defined(__AVX512DQ__)
#define NPUFUSE_AVX512
#define NPUFUSE_AVX
#define NATIVE_BYTES 64
#define VECTOR_REG "v"
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define NPUFUSE_AVX
#define NATIVE_BYTES 32
#define VECTOR_REG "x"
#elif defined(__x86_64__)
#define NPUFUSE_SSE2
#define NATIVE_BYTES 16
#define VECTOR_REG "x"
#elif defined(__aarch64__) && defined(__AARCH64EL__)
#define NPUFUSE_NEON
#define NATIVE_BYTES 16
#define VECTOR_REG "w"
#else
#error "npufuse's CPU kernels need x86-64 or aarch64"
#endif

// GCC scalarises compares and selects on vectors wider than the hardware's, so 64-bit values halve the lane count.
#ifdef NPUFUSE_64_BIT
#define LANES (NATIVE_BYTES / 8)
#else
#define LANES (NATIVE_BYTES / 4)
#endif

#if LANES == 16
#define EACH_LANE(f) \
    f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif LANES == 8
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#elif LANES == 4
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#else
#define EACH_LANE(f) f(0), f(1)
#endif

#define VECTOR_FN static inline __attribute__((always_inline, unused))
#define USUALLY(condition) __builtin_expect(!!(condition), 1)
#define RARELY(condition) __builtin_expect(!!(condition), 0)

typedef uint8_t s_bool, s_u8;
typedef int8_t s_i8;
typedef int16_t s_i16;
typedef int32_t s_i32;
typedef int64_t s_i64;
typedef uint16_t s_f16, s_bf16;
typedef float s_f32;
typedef double s_f64;

// A whole register with LANES elements of that many bits at its low end, as they lie in memory.
typedef uint8_t packed8 __attribute__((vector_size(16)));
typedef uint16_t packed16 __attribute__((vector_size(LANES < 8 ? 16 : 2 * LANES)));
typedef uint32_t packed32 __attribute__((vector_size(LANES < 4 ? 16 : 4 * LANES)));
typedef uint32_t four_words __attribute__((vector_size(16)));
typedef uint64_t two_quads __attribute__((vector_size(16)));

typedef float v_f32 __attribute__((vector_size(4 * LANES)));
typedef int32_t v_i32 __attribute__((vector_size(4 * LANES)));
typedef uint32_t v_u32 __attribute__((vector_size(4 * LANES)));
typedef v_i32 v_bool;             // 0 or -1.
typedef v_i32 v_u8, v_i8, v_i16;  // Already extended.
typedef v_i32 v_bf16;             // The bits of the equal float, so that widening is free.
typedef packed16 v_f16;           // As the hardware's conversions take it.

#ifdef NPUFUSE_64_BIT
typedef double v_f64 __attribute__((vector_size(8 * LANES)));
typedef int64_t v_i64 __attribute__((vector_size(8 * LANES)));
typedef uint64_t v_u64 __attribute__((vector_size(8 * LANES)));
typedef v_u64 packed64;
#endif

// Assembly operands are whole registers, and two 32-bit lanes fill only half of one.
#if LANES == 2
#define PACK32(v) ((packed32)(two_quads){(uint64_t)(v), 0})
#define UNPACK32(T, r) ((T)((two_quads)(r))[0])
#else
#define PACK32(v) ((packed32)(v))
#define UNPACK32(T, r) ((T)(r))
#endif
#define PACK64(v) ((packed64)(v))
#define UNPACK64(T, r) ((T)(r))

// The result, of type T, is %0. In the UPDATE forms it starts as `a`.
#define ASM1(T, text, a) ({ T out_; __asm__(text : "=" VECTOR_REG(out_) : VECTOR_REG(a)); out_; })
#define ASM2(T, text, a, b) ({ T out_; __asm__(text : "=" VECTOR_REG(out_) : VECTOR_REG(a), VECTOR_REG(b)); out_; })
#define UPDATE1(T, text, a, b) ({ T io_ = (T)(a); __asm__(text : "+" VECTOR_REG(io_) : VECTOR_REG(b)); io_; })
#define UPDATE2(T, text, a, b, c) \
    ({ T io_ = (T)(a); __asm__(text : "+" VECTOR_REG(io_) : VECTOR_REG(b), VECTOR_REG(c)); io_; })

// One instruction on lanes of B bits, by its x86 and its NEON name.
#if defined(NPUFUSE_NEON)
#define SHAPE32 ".4s"
#define SHAPE64 ".2d"
#define UNARY(T, B, x86, neon, a) UNPACK##B(T, ASM1(packed##B, neon " %0" SHAPE##B ", %1" SHAPE##B, PACK##B(a)))
#define BINARY(T, B, x86, neon, a, b) \
    UNPACK##B(T, ASM2(packed##B, neon " %0" SHAPE##B ", %1" SHAPE##B ", %2" SHAPE##B, PACK##B(a), PACK##B(b)))
#elif defined(NPUFUSE_AVX)
#define UNARY(T, B, x86, neon, a) UNPACK##B(T, ASM1(packed##B, "v" x86 " %1, %0", PACK##B(a)))
#define BINARY(T, B, x86, neon, a, b) UNPACK##B(T, ASM2(packed##B, "v" x86 " %2, %1, %0", PACK##B(a), PACK##B(b)))
#else
#define UNARY(T, B, x86, neon, a) UNPACK##B(T, ASM1(packed##B, x86 " %1, %0", PACK##B(a)))
#define BINARY(T, B, x86, neon, a, b) UNPACK##B(T, UPDATE1(packed##B, x86 " %1, %0", PACK##B(a), PACK##B(b)))
#endif

// Between packed elements and 32-bit lanes. `narrow8` needs lanes within uint8_t, and `narrow16` within int16_t.
#if defined(NPUFUSE_AVX)
VECTOR_FN v_i32 widen_u8(packed8 r) { return ASM1(v_i32, "vpmovzxbd %1, %0", r); }
VECTOR_FN v_i32 widen_i8(packed8 r) { return ASM1(v_i32, "vpmovsxbd %1, %0", r); }
VECTOR_FN v_i32 widen_i16(packed16 r) { return ASM1(v_i32, "vpmovsxwd %1, %0", r); }
#if defined(NPUFUSE_AVX512)
// One permute of 16-bit words does the work of a conversion and a shift. It names `packed16` at the width of `v_i32`.
#if LANES == 16
#define AS_WIDE(operand) "%g" #operand
#else
#define AS_WIDE(operand) "%t" #operand
#endif
#define WORD_FOR_HIGH_HALF(i) (i << 16)
#define HIGH_HALF(i) (2 * i + 1)
VECTOR_FN v_i32 widen_high(packed16 r) {
    v_i32 wide;
    __asm__("vpermw " AS_WIDE(2) ", %1, %0%{%3%}%{z%}"
            : "=v"(wide)
            : "v"((v_i32){EACH_LANE(WORD_FOR_HIGH_HALF)}), "v"(r), "Yk"(0xaaaaaaaau));
    return wide;
}
VECTOR_FN packed16 narrow_high(v_i32 v) {
    const packed16 words = {EACH_LANE(HIGH_HALF)};
    return ASM2(packed16, "vpermw %2, " AS_WIDE(1) ", " AS_WIDE(0), words, v);
}
VECTOR_FN packed16 narrow16(v_i32 v) { return ASM1(packed16, "vpmovdw %1, %0", v); }
VECTOR_FN packed8 narrow8(v_i32 v) { return ASM1(packed8, "vpmovdb %1, %0", v); }
#else
VECTOR_FN v_i32 widen_high(packed16 r) { return (v_i32)(ASM1(v_u32, "vpmovzxwd %1, %0", r) << 16); }
VECTOR_FN packed16 narrow16(v_i32 v) {
#if LANES == 8
    return ASM2(packed16, "vpackssdw %2, %x1, %0", v, ASM1(packed16, "vextracti128 $1, %1, %0", v));
#else
    return ASM1(packed16, "vpackssdw %1, %1, %0", v);
#endif
}
VECTOR_FN packed8 narrow8(v_i32 v) { return ASM1(packed8, "vpackuswb %1, %1, %0", narrow16(v)); }
#endif
#elif defined(NPUFUSE_SSE2)
VECTOR_FN v_i32 widen_high(packed16 r) {
    return UNPACK32(v_i32, UPDATE1(packed32, "punpcklwd %1, %0", (packed32){0}, r));
}
VECTOR_FN v_i32 widen_i16(packed16 r) { return widen_high(r) >> 16; }
VECTOR_FN v_i32 widen_i8(packed8 r) { return widen_high(UPDATE1(packed16, "punpcklbw %1, %0", r, r)) >> 24; }
VECTOR_FN v_i32 widen_u8(packed8 r) { return widen_i8(r) & 0xff; }
VECTOR_FN packed16 narrow16(v_i32 v) { return UPDATE1(packed16, "packssdw %1, %0", PACK32(v), PACK32(v)); }
VECTOR_FN packed8 narrow8(v_i32 v) {
    packed16 halves = narrow16(v);
    return UPDATE1(packed8, "packuswb %1, %0", halves, halves);
}
#else
VECTOR_FN v_i32 widen_high(packed16 r) { return UNPACK32(v_i32, ASM1(packed32, "shll %0.4s, %1.4h, #16", r)); }
VECTOR_FN v_i32 widen_i16(packed16 r) { return UNPACK32(v_i32, ASM1(packed32, "sxtl %0.4s, %1.4h", r)); }
VECTOR_FN v_i32 widen_i8(packed8 r) { return widen_i16(ASM1(packed16, "sxtl %0.8h, %1.8b", r)); }
VECTOR_FN v_i32 widen_u8(packed8 r) { return widen_i16(ASM1(packed16, "uxtl %0.8h, %1.8b", r)); }
VECTOR_FN packed16 narrow16(v_i32 v) { return ASM1(packed16, "xtn %0.4h, %1.4s", PACK32(v)); }
VECTOR_FN packed8 narrow8(v_i32 v) { return ASM1(packed8, "xtn %0.8b, %1.8h", narrow16(v)); }
#endif

#ifndef NPUFUSE_AVX512
VECTOR_FN packed16 narrow_high(v_i32 v) { return narrow16(v >> 16); }
#endif

VECTOR_FN int any_lane(v_bool mask) {
#if defined(NPUFUSE_NEON)
    return ASM1(packed32, "umaxv %s0, %1.4s", PACK32(mask))[0] != 0;
#else
    uint32_t bits;
#if defined(NPUFUSE_AVX512)
    uint16_t lanes;
    __asm__("vpmovd2m %1, %0" : "=k"(lanes) : "v"(mask));
    bits = lanes;
#elif defined(NPUFUSE_AVX)
    __asm__("vmovmskps %1, %0" : "=r"(bits) : "x"(mask));
#else
    __asm__("movmskps %1, %0" : "=r"(bits) : "x"(PACK32(mask)));
#endif
    return bits != 0;
#endif
}

// Not assembly on x86, where the compiler has to choose which operand the instruction overwrites.
#if defined(NPUFUSE_SSE2)
#define FUSED(T, B, x86, a, b, c) return a * b + c;
#elif defined(__clang__)
#define FUSED(T, B, x86, a, b, c) _Pragma("clang fp contract(on)") return a * b + c;
#elif defined(NPUFUSE_NEON)
#define FUSED(T, B, x86, a, b, c)                                                                            \
    return UNPACK##B(T, UPDATE2(packed##B, "fmla %0" SHAPE##B ", %1" SHAPE##B ", %2" SHAPE##B, PACK##B(c), \
                                PACK##B(a), PACK##B(b)));
#else
#define FUSED(T, B, x86, a, b, c) return x86;
#endif

VECTOR_FN v_f32 fma_f32(v_f32 a, v_f32 b, v_f32 c) {
#if LANES == 16
    FUSED(v_f32, 32, __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4), a, b, c)
#elif LANES == 8
    FUSED(v_f32, 32, __builtin_ia32_vfmaddps256(a, b, c), a, b, c)
#else
    FUSED(v_f32, 32, __builtin_ia32_vfmaddps(a, b, c), a, b, c)
#endif
}

#ifdef NPUFUSE_64_BIT
VECTOR_FN v_f64 fma_f64(v_f64 a, v_f64 b, v_f64 c) {
#if LANES == 8
    FUSED(v_f64, 64, __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4), a, b, c)
#else
    FUSED(v_f64, 64, __builtin_ia32_vfmaddpd256(a, b, c), a, b, c)
#endif
}
#endif
